"""The ``--config`` and the overrides that every subcommand shares.

``ConfigCLI`` is LightningCLI with this package's defaults and its named configs. ``fit`` and its siblings run on it.
``CommandConfig`` parses the same arguments for the other commands, and builds a part only when it is asked for.
"""

import inspect
import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml
from jsonargparse import SUPPRESS, Namespace
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_chunkce._stored.configs import is_of_a_run
from lit_chunkce._stored.formats import CONFIG_VERSION, check_version
from lit_chunkce.cli.errors import constructor_errors, parser_message
from lit_chunkce.cli.runs import choose_checkpoint
from lit_chunkce.cli.vocabulary import size_vocabulary
from lit_chunkce.lightning.module import ChunkedLMModule
from lit_chunkce.lightning.resuming.model_settings import plain
from lit_chunkce.lightning.resuming.saved_classes import saved_model

# A run's saved config.yaml also holds the arguments of the Trainer method that it ran.
_METHOD_ARGUMENTS = {
    "ckpt_path": str | None, "weights_only": bool | None, "verbose": bool | None, "return_predictions": bool | None,
}  # fmt: skip


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # The parsers of nested classes are of this class too. Their errors are caught, and wrapped in the outer one's.
        super().error(parser_message(message) if self.exit_on_error else message, ex)


class ConfigCLI(LightningCLI):
    """LightningCLI for a ``ChunkedLMModule`` and any data module. ``options`` are LightningCLI's."""

    command = ""  # the subcommand, where it is not one of the Trainer's

    def __init__(self, arguments: list[str], **options: Any) -> None:
        self.arguments = list(arguments)
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # so that class_path can name the user's own modules
        super().__init__(
            ChunkedLMModule, LightningDataModule, subclass_mode_model=True, subclass_mode_data=True,
            seed_everything_default=0, **{"parser_class": Parser, **options},
        )  # fmt: skip

    @property
    def settings(self) -> Namespace:
        """What was parsed: ``settings.model``, ``settings.data``, ``settings.trainer``, and each flag by its name."""
        subcommand = self.config.get("subcommand")
        return self.config[subcommand] if subcommand else self.config  # type: ignore[no-any-return]

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--config_version", type=int, default=CONFIG_VERSION, help="The format of this config.")
        parser.add_argument(
            "--checkpoint_folder",
            type=str | None,
            help="Where the fit that saved this config has its checkpoints. Do not set it.",
        )
        parser.add_argument(
            "--auto_precision", type=bool, default=False,
            help="Unless trainer.precision is set: bf16-mixed on a GPU that has bfloat16, and float32 elsewhere.",
        )  # fmt: skip

    def precision(self) -> str:
        """The precision that a run with these settings has on this machine."""
        trainer = self.settings.trainer
        if trainer.precision is not None:
            return str(trainer.precision)
        if not self.settings.auto_precision or "Precision" in str(trainer.plugins):  # a plugin sets it itself
            return "32-true"
        has_bfloat16 = self._uses_cuda() and torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if has_bfloat16 else "32-true"

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # DDP starts the command again from sys.argv, so that stays as it was typed.
        try:
            others, typed = split_checkpoint(_with_config_paths(self.arguments))
        except FileNotFoundError as error:
            parser.error(str(error))
        self.config = parser.parse_args([*others, *typed])  # or a saved config's ckpt_path would replace a typed one
        try:
            check_version("config_version", self.settings.get("config_version", CONFIG_VERSION), CONFIG_VERSION)
        except ValueError as error:
            parser.error(str(error))
        try:
            size_vocabulary(self.settings)  # before a checkpoint is chosen, since its model must be this one
        except (ValueError, OSError, ImportError) as error:
            parser.exit(2, f"error: {error}\n")
        self._keep_rate_of_optimizer()
        self._pass_settings_to_optimizer(parser)
        self.is_last = self.settings.get("ckpt_path") == "last"
        if (command := self.config.get("subcommand") or self.command) and "trainer" in self.settings:
            self.settings.ckpt_path = choose_checkpoint(self.settings, command, bool(typed))

    def _keep_rate_of_optimizer(self) -> None:
        """An optimizer's own ``lr`` wins over a ``learning_rate`` that only a shipped config or a saved run sets."""
        module = self.settings.get("model.init_args")
        spec = None if module is None else module.get("optimizer")
        if not isinstance(spec, Namespace) or self._is_users("learning_rate"):
            return
        default = inspect.signature(pkgutil.resolve_name(spec.class_path)).parameters.get("lr")
        if default is not None and spec.get("init_args.lr", default.default) != default.default:
            module.learning_rate = None

    def _pass_settings_to_optimizer(self, parser: LightningArgumentParser) -> None:
        """Lightning's own ``--optimizer`` replaces ``configure_optimizers``, which would drop the module's settings."""
        if not isinstance(spec := self.settings.get("optimizer"), Namespace):
            return
        arguments = inspect.signature(pkgutil.resolve_name(spec.class_path)).parameters
        for option, name in {"learning_rate": "lr", "weight_decay": "weight_decay", "betas": "betas"}.items():
            value, own = self.settings.get(f"model.init_args.{option}"), spec.get(f"init_args.{name}")
            if plain(value) in (None, plain(own)) or not self._is_users(option):
                continue
            if name not in arguments or plain(own) not in (None, plain(arguments[name].default)):
                parser.error(f"model.{option} is {value}, and optimizer.{name} is {own}. Give it in one place only.")
            spec[f"init_args.{name}"] = value

    def _is_users(self, option: str) -> bool:
        """Whether an option of the module was typed, or is in a config that is neither shipped nor saved by a run."""
        files = [Path(str(given)).resolve() for given in self.settings.get("config") or ()]
        configs = [(file, yaml.safe_load(file.read_bytes())) for file in files if file.is_file()]
        shipped = [path.resolve() for path in named_configs().values()]
        own = [config for file, config in configs if config and file not in shipped and not is_of_a_run(config)]
        is_typed = re.search(rf"--model\b((?! --).)*\b{option}\b", " ".join(self.arguments), re.DOTALL)
        return bool(is_typed) or any(option in str(config.get("model", config)) for config in own)

    def loading_device(self) -> AbstractContextManager[object]:
        """A context in which a 4-bit model is quantized on this process's card."""
        trainer, is_4bit = self.settings.trainer, self.settings.get("model.init_args.model.init_args.load_in_4bit")
        if not (is_4bit and self._uses_cuda()):
            return nullcontext()
        cards = CUDAAccelerator.parse_devices(-1 if trainer.devices == "auto" else trainer.devices) or [0]
        rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
        return torch.device("cuda", cards[rank % len(cards)])

    def _uses_cuda(self) -> bool:
        accelerator = self.settings.trainer.accelerator
        may_use_cuda = accelerator in ("auto", "gpu", "cuda") or "CUDAAccelerator" in str(accelerator)
        return may_use_cuda and CUDAAccelerator.is_available()

    def instantiate_classes(self) -> None:
        with constructor_errors(), self.loading_device():
            super().instantiate_classes()


class CommandConfig(ConfigCLI):
    """Parses a command's arguments, and seeds the run as ``fit`` would. Nothing is built until you ask.

    Args:
        command: The subcommand's name, for the help.
        description: What it does, for the help.
        arguments: What was typed after the subcommand.
        add_flags: Adds the command's own flags to the parser. They come back in ``settings``.
    """

    def __init__(
        self,
        command: str,
        description: str,
        arguments: list[str],
        add_flags: Callable[[LightningArgumentParser], object] | None = None,
    ) -> None:
        self.command, self._add_flags = command, add_flags
        about = {"prog": f"lightning {command}", "description": description}
        super().__init__(arguments, run=False, parser_kwargs=about, load_from_checkpoint_support=False)

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._add_flags is not None:  # first, so that they open the help
            self._add_flags(parser)
        super().add_default_arguments_to_parser(parser)
        taken = parser.get_defaults(skip_validation=True)
        for name, kind in _METHOD_ARGUMENTS.items():
            if name not in taken:
                parser.add_argument(f"--{name}", type=kind, help=SUPPRESS)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.add_lightning_class_args(ChunkedLMModule, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)

    def instantiate_classes(self) -> None:
        """Left to the ``build_`` methods."""

    def build_module(self) -> LightningModule:
        """The config's module, with its model loaded."""
        return self._build("model")  # type: ignore[no-any-return]

    def build_data(self) -> LightningDataModule:
        """The config's data module, not yet set up and with no Trainer."""
        return self._build("data")  # type: ignore[no-any-return]

    def _build(self, key: str) -> Any:
        if self.settings.get(key) is None:
            self.parser.error(f"This command needs `{key}`. Give it a --config that has one.")
        with constructor_errors():
            part = Namespace({key: self.settings[key]})  # type: ignore[no-untyped-call]
            return self.parser.instantiate_classes(part, instantiate_groups=False)[key]


def named_configs() -> dict[str, Path]:
    """The configs that ship with the package, by name."""
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # wheel or checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def model_arguments(checkpoint: dict[str, Any]) -> list[str]:
    """The arguments that make a checkpoint's model, if it names one."""
    if (model := saved_model(checkpoint)) is None:
        return []
    options = [value for key, value in model["init_args"].items() if key not in ("name", "lora_targets")]
    if any(map(_may_name_a_class, options)):
        raise ValueError("The options of this checkpoint's model may name a class. Give the model with --config.")
    return ["--model=lit_chunkce.ChunkedLMModule", f"--model.model={json.dumps(model)}"]


def _may_name_a_class(value: Any) -> bool:
    """jsonargparse also reads a string as YAML, or as the name of a YAML file."""
    if isinstance(value, (dict, list)):
        return any(map(_may_name_a_class, [*value, *value.values()] if isinstance(value, dict) else value))
    return isinstance(value, str) and (value == "class_path" or ":" in value or os.path.isfile(value))


def _with_config_paths(arguments: list[str]) -> list[str]:
    """Replace the name of a shipped config with its path, unless a file has that name."""
    configs = named_configs()

    def resolve(value: str) -> str:
        name = value.removeprefix("configs/").removesuffix(".yaml")
        if name in configs and not Path(value).is_file():
            return str(configs[name])
        if name.isidentifier() and not Path(value).exists():
            raise FileNotFoundError(f"The config {value!r} is no file, and none of {', '.join(configs)}.")
        return value

    resolved = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("--config="):
            resolved.append("--config=" + resolve(argument.removeprefix("--config=")))
        else:
            resolved.append(resolve(argument) if previous in ("-c", "--config") else argument)
    return resolved


def split_checkpoint(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The other arguments, and those that give --ckpt_path."""
    parts: tuple[list[str], list[str]] = ([], [])
    for before, value in zip(["", *arguments], arguments, strict=False):
        parts["--ckpt_path" in (before, value.partition("=")[0])].append(value)
    return parts
