"""The command line: ``lightning fit``, ``validate``, ``test`` and ``predict``, on LightningCLI."""

import logging
import os
import signal
import sys
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_chunkce.callbacks.checkpoint import RecentCheckpoint
from lit_chunkce.formats import CONFIG_VERSION, check_version
from lit_chunkce.module import ChunkedLMModule

_HELP = ("-h", "--help")
_NOISE = (
    r"The dirpath has changed from",  # each run, resumed or not, gets a folder of its own
    r".*does not have many workers",  # our loaders only copy rows from a memory map
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",  # Lightning's own use of torch
)


class _CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--config_version", type=int, default=CONFIG_VERSION, help="The format of this config.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # DDP starts the command again from sys.argv, so that stays as it was typed.
        try:
            arguments = _with_config_paths(sys.argv[1:])
        except FileNotFoundError as error:
            parser.error(str(error))
        self.config = parser.parse_args(arguments)
        try:
            check_version("config_version", self.config[self.config.subcommand].config_version, CONFIG_VERSION)
        except ValueError as error:
            parser.error(str(error))

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            # jsonargparse wraps a constructor's error in a page about the argument's type.
            cause: BaseException = error
            while str(cause).startswith("Does not validate against") and cause.__cause__ is not None:
                cause = cause.__cause__
            raise cause from cause.__cause__

    def before_fit(self) -> None:
        if (saver := self.trainer.checkpoint_callback) is not None:
            self.trainer.callbacks.append(RecentCheckpoint(getattr(saver, "dirpath", None)))  # type: ignore[attr-defined]

    def _run_subcommand(self, subcommand: str) -> None:
        try:
            super()._run_subcommand(subcommand)
        except SIGTERMException:  # Lightning would exit with 0, as if the run had finished
            print("Stopped by SIGTERM.", file=sys.stderr)
            sys.exit(128 + signal.SIGTERM)

    def _parse_ckpt_path(self) -> None:
        """Lightning lets a checkpoint's settings override those that were typed. Here they only fill in for none."""
        model = self.config[self.config.subcommand].model
        if model.class_path.endswith(".ChunkedLMModule") and model.init_args.model is None:
            super()._parse_ckpt_path()


def main() -> None:
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(lambda line: "Tip:" not in str(line.msg))
    sys.path.append(os.getcwd())  # so that class_path can name the user's own modules
    _CLI(
        ChunkedLMModule,
        LightningDataModule,
        subclass_mode_model=True,
        subclass_mode_data=True,
        seed_everything_default=0,
        save_config_kwargs={"overwrite": True},
        parser_kwargs={"description": f"Train without logits. Configs by name: {', '.join(_named_configs())}."},
    )


def lightning_main() -> Any:
    """``lightning``. The lightning-sdk package owns that name too, and gets every subcommand that is not ours."""
    first = sys.argv[1] if len(sys.argv) > 1 else _HELP[0]
    ours = first in (*LightningCLI.subcommands(), *_HELP) or first.startswith(("-c", "--config", "--print_config"))
    if not ours:
        for distribution in metadata.distributions(name="lightning-sdk"):
            for entry in distribution.entry_points.select(group="console_scripts", name="lightning"):
                return entry.load()()
    return main()


def _named_configs() -> dict[str, Path]:
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # wheel or checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _with_config_paths(arguments: list[str]) -> list[str]:
    """Replace the name of a shipped config with its path, unless a file has that name."""
    configs = _named_configs()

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
