"""The command line: the Trainer's subcommands on LightningCLI, and ours beside them."""

import importlib
import logging
import os
import shlex
import sys
import warnings
from dataclasses import asdict
from importlib import metadata
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import lit_chunkce
from lit_chunkce._compat.hyperparameters import IgnoreSavedArguments
from lit_chunkce.cli.config import ConfigCLI, Parser, model_arguments, named_configs, split_checkpoint
from lit_chunkce.cli.errors import print_error
from lit_chunkce.cli.predict import WritePredictions
from lit_chunkce.cli.runs import SaveRunConfig
from lit_chunkce.lightning.module import ChunkedLMModule
from lit_chunkce.lightning.resuming.stopping import RecentCheckpoint
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.pretrained.checkpoint import read_checkpoint
from lit_chunkce.pretrained.load import load_pretrained
from lit_chunkce.pretrained.save import SavePretrained

# Each is a module beside this one, with ``main(arguments: list[str])``.
COMMANDS = {
    "preview": "Shows which tokens of your data are scored.",
    "plan": "Estimates what fits in a given memory.",
    "check": "Compares a step's loss and gradients with plain PyTorch's.",
    "export": "Turns a checkpoint into a folder that from_pretrained opens.",
}
_HELP = ("-h", "--help")
_NOISE = (
    r"The dirpath has changed from",  # each run, resumed or not, gets a folder of its own
    r".*does not have many workers",  # our loaders only copy rows from a memory map
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",  # Lightning's own use of torch
)
_MINUTES_BETWEEN_CHECKPOINTS = 30
_LOSS_DEFAULTS = asdict(LossOptions())


class _Parser(Parser):
    subcommands: Any = None

    def add_subcommands(self, *args: Any, **kwargs: Any) -> Any:
        self.subcommands = super().add_subcommands(*args, **kwargs)  # LightningCLI does not keep it
        return self.subcommands

    def dump(self, namespace: Namespace, *args: Any, **kwargs: Any) -> str:
        """Spell the loss options out. They are typed keywords, whose defaults jsonargparse cannot see."""
        namespace = namespace.clone()
        subcommand = namespace.get("subcommand")
        settings = namespace[subcommand] if subcommand else namespace
        model = settings.get("model") if "config_version" in settings else None  # parts of a config come here too
        if model is not None and model.class_path.startswith("lit_chunkce.") and not kwargs.get("skip_default"):
            for name, default in _LOSS_DEFAULTS.items():
                model.init_args[name] = model.init_args.get(name, default)
        return str(super().dump(namespace, *args, **kwargs))

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """``--model`` and ``--data`` take any class, so jsonargparse lists no options for them. Add the usual ones."""
        if self.subcommands is not None:
            return super().format_help(*args, **kwargs)
        usual = ArgumentParser(usage="the options of the default classes", add_help=False)
        usual.add_class_arguments(ChunkedLMModule, "model", skip={"model", *_LOSS_DEFAULTS}, fail_untyped=False)
        usual.add_class_arguments(LossOptions, "model", as_group=False)
        usual.add_function_arguments(load_pretrained, "model.model")
        usual.add_class_arguments(lit_chunkce.TextDataModule, "data", fail_untyped=False)
        return super().format_help(*args, **kwargs) + "\n" + usual.format_help().partition("\n\n")[2]


class _CLI(IgnoreSavedArguments, ConfigCLI):
    def setup_parser(self, *args: Any, **kwargs: Any) -> None:
        super().setup_parser(*args, **kwargs)
        assert isinstance(self.parser, _Parser)
        for name, description in COMMANDS.items():  # only to list them: main() hands them their arguments
            self.parser.subcommands.add_subcommand(name, LightningArgumentParser(), help=description)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        subcommand, settings = self.config.subcommand, self.settings
        if subcommand in COMMANDS:
            parser.error(f"Type {subcommand} first, and its options after it.")
        has_no_model = settings.model.class_path.endswith(".ChunkedLMModule") and settings.model.init_args.model is None
        if has_no_model and os.path.exists(settings.ckpt_path or "") and subcommand in self.arguments:
            # The checkpoint's settings go before the typed ones, which so decide.
            place = self.arguments.index(subcommand) + 1
            self.arguments[place:place] = model_arguments(read_checkpoint(settings.ckpt_path))
            super().parse_arguments(parser, args)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self.config_init[self.config.subcommand].trainer
        if isinstance(settings.callbacks, list):
            # The configs name a bar, and a SavePretrained that a later one for the same folder replaces.
            savers = {one.directory: one for one in settings.callbacks if isinstance(one, SavePretrained)}.values()
            unwanted = (SavePretrained, ProgressBar) if settings.enable_progress_bar is False else SavePretrained
            kwargs["callbacks"] = [one for one in settings.callbacks if one in savers or not isinstance(one, unwanted)]
        self.save_config_kwargs["is_last"] = self.is_last
        if settings.precision is None and self.precision() != "32-true":
            kwargs["precision"] = self.precision()
        return super().instantiate_trainer(**kwargs)

    def before_fit(self) -> None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        callbacks.sort(key=lambda callback: not isinstance(callback, SaveRunConfig))  # it refuses before any export
        stopper = next((callback for callback in callbacks if isinstance(callback, RecentCheckpoint)), None)
        if stopper is None and getattr(self.model, "exact_resume", True):
            callbacks.insert(0, stopper := RecentCheckpoint(minutes=_MINUTES_BETWEEN_CHECKPOINTS))
        if stopper is not None:
            name = os.path.basename(sys.argv[0])
            program = [sys.executable, "-m", "lit_chunkce"] if name == "__main__.py" else [name]
            stopper.command = shlex.join([*program, *split_checkpoint(sys.argv[1:])[0]])

    def before_predict(self) -> None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, BasePredictionWriter) for callback in callbacks):
            callbacks.append(WritePredictions())
        arguments = self.config_init["predict"]
        arguments.return_predictions = bool(arguments.return_predictions)  # by default Lightning keeps them all


def main() -> None:
    """Run the command in ``sys.argv``."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = print_error
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(lambda line: "Tip:" not in str(line.msg))
    arguments = sys.argv[1:]
    if arguments and arguments[0] in COMMANDS:
        importlib.import_module(f"lit_chunkce.cli.{arguments[0]}").main(arguments[1:])
        return
    _CLI(
        arguments,
        parser_class=_Parser,
        save_config_callback=SaveRunConfig,
        parser_kwargs={"description": f"Train without logits. Configs by name: {', '.join(named_configs())}."},
    )


def lightning_main() -> Any:
    """``lightning``. The lightning-sdk package owns that name too, and gets every subcommand that is not ours."""
    first = sys.argv[1] if len(sys.argv) > 1 else _HELP[0]
    ours = (*LightningCLI.subcommands(), *COMMANDS, *_HELP)
    if first not in ours and not first.startswith(("-c", "--config", "--print_config")):
        for distribution in metadata.distributions(name="lightning-sdk"):
            for entry in distribution.entry_points.select(group="console_scripts", name="lightning"):
                return entry.load()()
    return main()
