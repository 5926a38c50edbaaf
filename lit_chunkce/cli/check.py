"""``lightning check``: ``check_module`` on the model, the data and the precision that ``fit`` would have."""

import itertools
import logging
import sys
import traceback
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lit_chunkce.check.api import check_module
from lit_chunkce.check.report import CheckReport
from lit_chunkce.check.rows import is_packed
from lit_chunkce.cli.config import CommandConfig

_MISMATCH, _NOT_COMPARED = 1, 2
_BATCHES_TO_SEARCH = 100


def main(arguments: list[str]) -> None:
    description = "Compares a step's loss and gradients with plain PyTorch's. Exits with 1 if they differ, and with 2 "
    config = CommandConfig("check", description + "if something could not be compared.", arguments, _add_flags)
    try:
        report = _check(config)
    except Exception as error:  # Python would exit with 1, which stands for a mismatch
        if not isinstance(error, (ValueError, OSError, ImportError)) or sys.flags.dev_mode:
            traceback.print_exc()
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_NOT_COMPARED)
    print(report)
    if not report.passed:
        sys.exit(_NOT_COMPARED if report.feature is None else _MISMATCH)


def _add_flags(parser: LightningArgumentParser) -> None:
    parser.add_argument(
        "--max_tokens", type=int | None, help="The most tokens in one call of the plain model. By default what fits."
    )


def _check(config: CommandConfig) -> CheckReport:
    """A fit of no steps, on one device, sets everything up as the real one does, and writes no run."""
    with config.loading_device():
        module, data = config.build_module(), config.build_data()
    settings = config.settings
    callback, devices = _CheckAtStart(settings.max_tokens), settings.trainer.devices
    trainer = Trainer(
        accelerator=settings.trainer.accelerator if isinstance(settings.trainer.accelerator, str) else "auto",
        devices=devices[:1] if isinstance(devices, list) else 1, precision=config.precision(),  # type: ignore[arg-type]
        max_steps=0, limit_val_batches=0, callbacks=[callback], logger=False, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(
        lambda line: "max_steps=0" not in str(line.msg)
    )
    trainer.fit(module, datamodule=data, ckpt_path=settings.ckpt_path, weights_only=settings.weights_only)
    strategy = settings.trainer.strategy
    if "SequenceParallel" in getattr(strategy, "class_path", "") and strategy.init_args.size > 1:
        reason = "sequence parallelism, since the check runs on one device. Give --trainer.strategy auto for the rest."
        return replace(callback.report, unchecked=(*callback.report.unchecked, reason))
    return callback.report


class _CheckAtStart(Callback):
    report: CheckReport

    def __init__(self, max_tokens: int | None) -> None:
        self.max_tokens = max_tokens

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data: Any = trainer.datamodule  # type: ignore[attr-defined]
        batches = itertools.islice(data.train_dataloader(), _BATCHES_TO_SEARCH)
        if (first := next(batches, None)) is None:
            raise ValueError("The training data has no batch.")
        # A batch of long documents, one in each row, would leave the packing untried.
        batch = next(filter(is_packed, itertools.chain([first], batches)), first)
        batch = data.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        batch = trainer.strategy.batch_to_device(batch)
        self.report = check_module(pl_module, batch, max_tokens=self.max_tokens)
