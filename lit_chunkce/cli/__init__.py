"""The command line: the Trainer's subcommands, and ours."""

from lit_chunkce.cli.entry import lightning_main, main

__all__ = ["lightning_main", "main"]
