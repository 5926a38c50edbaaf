"""The command line: the Trainer's subcommands on LightningCLI, and those in ``commands``."""

import importlib
import logging
import signal
import sys
import warnings
from importlib import metadata
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_chunkce.callbacks.checkpoint import RecentCheckpoint
from lit_chunkce.commands import COMMANDS
from lit_chunkce.commands.config import ConfigCLI, named_configs

_HELP = ("-h", "--help")
_NOISE = (
    r"The dirpath has changed from",  # each run, resumed or not, gets a folder of its own
    r".*does not have many workers",  # our loaders only copy rows from a memory map
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",  # Lightning's own use of torch
)


class _Parser(LightningArgumentParser):
    def add_subcommands(self, *args: Any, **kwargs: Any) -> Any:
        self.subcommands = super().add_subcommands(*args, **kwargs)  # LightningCLI does not keep it
        return self.subcommands


class _CLI(ConfigCLI):
    def setup_parser(self, *args: Any, **kwargs: Any) -> None:
        super().setup_parser(*args, **kwargs)
        assert isinstance(self.parser, _Parser)
        for name, description in COMMANDS.items():  # only to list them: main() hands them their arguments
            self.parser.subcommands.add_subcommand(name, LightningArgumentParser(), help=description)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        if self.config.subcommand in COMMANDS:
            parser.error(f"Type {self.config.subcommand} first, and its options after it.")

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
    arguments = sys.argv[1:]
    if arguments and arguments[0] in COMMANDS:
        importlib.import_module(f"lit_chunkce.commands.{arguments[0]}").main(arguments[1:])
        return
    _CLI(
        arguments,
        parser_class=_Parser,
        save_config_kwargs={"overwrite": True},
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
