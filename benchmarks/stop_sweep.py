"""Stop a tiny run at every hook, resume it, and compare it with the unbroken run.

    python -m benchmarks.stop_sweep [--every N]

Each hook is tried in three ways: a checkpoint that a callback saves there, SIGTERM, and Ctrl+C. The tests run a sample.
"""

import argparse
import itertools
import logging
import os
import signal
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn

from lit_chunkce import ChunkedLMModule, TextDataModule

LETTERS = "abcdefghijklmnop"
HOOKS = (
    "on_fit_start", "on_sanity_check_start", "on_sanity_check_end", "on_train_start", "on_train_epoch_start",
    "on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward",
    "on_before_optimizer_step", "on_train_batch_end", "on_validation_start", "on_validation_epoch_start",
    "on_validation_batch_start", "on_validation_batch_end", "on_validation_epoch_end", "on_validation_end",
    "on_train_epoch_end", "on_train_end", "on_fit_end",
)  # fmt: skip
# An epoch has 8 batches. The last setting also validates inside accumulation windows.
BY_EPOCH = {"max_epochs": 2}
SETTINGS = {
    "by epoch": BY_EPOCH,
    "by epoch, accumulating 4": BY_EPOCH | {"accumulate_grad_batches": 4},
    "by step": {"max_steps": 14, "val_check_interval": 4, "check_val_every_n_epoch": None},
    "by step, accumulating 3": {
        "max_steps": 5, "val_check_interval": 4, "check_val_every_n_epoch": None, "accumulate_grad_batches": 3,
    },
}  # fmt: skip

Action = Callable[[lightning.Trainer, "Probe"], None]


class Probe(lightning.Callback):
    """Notes what the run sees, and calls ``action`` in every hook."""

    def __init__(self, action: Action | None) -> None:
        self.action = action
        self.hooks: list[tuple[str, int]] = []  # each with the number of batches begun
        self.batches: list[Any] = []
        self.validations: list[tuple[int, float]] = []

    def note(self, hook: str, trainer: lightning.Trainer, module: Any, *args: Any, **_: Any) -> None:
        if hook == "on_train_batch_start":
            self.batches.append((trainer.current_epoch, args[1], trainer.global_step, args[0]["input_ids"].tolist()))
        if hook == "on_validation_end" and not trainer.sanity_checking:
            self.validations.append((trainer.global_step, float(trainer.callback_metrics["val/loss"])))
        self.hooks.append((hook, len(self.batches)))
        if self.action is not None:
            self.action(trainer, self)


for _hook in HOOKS:
    setattr(Probe, _hook, lambda self, *args, _hook=_hook, **kwargs: self.note(_hook, *args, **kwargs))


@dataclass
class Run:
    probe: Probe
    weights: dict[str, Tensor] = field(repr=False)
    status: Any


class Model(nn.Module):
    """It has dropout, and statistics that each forward changes."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(len(LETTERS) + 1, 8), nn.BatchNorm1d(8)
        self.dropout, self.lm_head = nn.Dropout(0.3), nn.Linear(8, len(LETTERS) + 1)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.lm_head(self.dropout(self.norm(self.embedding(input_ids).mT).mT))


def letters(folder: Path, ranks: int = 1, **options: Any) -> TextDataModule:
    """Eight batches for each rank, with different numbers of targets."""
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(["</s>", *LETTERS])}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["</s>"])
    records = [{"text": (LETTERS * 2)[start : start + 2 + start % 4]} for start in range(8 * ranks)]
    return TextDataModule(
        {"letters": records}, val_sources={"letters": records[: 2 * ranks]}, tokenizer=tokenizer, packing=False,
        seq_len=8, cache_dir=folder / "cache", allow_overlap=True, **options,
    )  # fmt: skip


def fit(
    folder: Path,
    options: dict[str, Any],
    action: Action | None = None,
    checkpoint: Path | None = None,
    data: Callable[[Path], Any] | None = None,
    module: Callable[[], ChunkedLMModule] = lambda: ChunkedLMModule(Model(), learning_rate=0.05, warmup_steps=2),
) -> Run:
    """``data`` gives a data module, or a training and a validation loader."""
    lightning.seed_everything(0, verbose=False)
    made, probe, status = module(), Probe(action), 0
    loaders = letters(folder, options.get("devices", 1)) if data is None else data(folder)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 1}
    callbacks = [probe, ModelCheckpoint(folder, save_top_k=0)]
    trainer = lightning.Trainer(callbacks=callbacks, **{"accelerator": "cpu"} | quiet | options)
    try:
        trainer.fit(
            made, *(loaders if isinstance(loaders, tuple) else [loaders]), ckpt_path=checkpoint, weights_only=True
        )
    except SystemExit as stop:
        status = stop.code
    return Run(probe, made.state_dict(), status)


def at_hook(index: int, act: Callable[[], object]) -> Action:
    return lambda trainer, probe: act() if len(probe.hooks) == index + 1 else None


def check_same_end(resumed: Run, unbroken: Run, validations_before: list[Any]) -> None:
    assert resumed.status == 0
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
    assert resumed.probe.batches == unbroken.probe.batches[len(unbroken.probe.batches) - len(resumed.probe.batches) :]
    assert validations_before + resumed.probe.validations == unbroken.probe.validations


def sweep_checkpoints(folder: Path, options: dict[str, Any], chosen: slice, **how: Any) -> int:
    """Save in the chosen hooks of one run, and resume from each. Returns how many."""
    before = {}

    def save(trainer: lightning.Trainer, probe: Probe) -> None:
        if (index := len(probe.hooks) - 1) in range(10_000)[chosen]:
            trainer.save_checkpoint(folder / f"{index}.ckpt", weights_only=False)
            before[index] = list(probe.validations)

    unbroken = fit(folder, options, **how)
    check_same_end(fit(folder, options, save, **how), unbroken, [])  # saving changes nothing
    for index, validations in before.items():
        try:
            check_same_end(fit(folder, options, checkpoint=folder / f"{index}.ckpt", **how), unbroken, validations)
        except AssertionError as error:
            raise AssertionError(f"saved in {unbroken.probe.hooks[index]}") from error
    return len(before)


def check_signal(folder: Path, options: dict[str, Any], unbroken: Run, index: int, number: int, **how: Any) -> None:
    """Signal this process in one hook. The stopped and the resumed run together see each batch once."""
    stopped = fit(folder, options, at_hook(index, lambda: os.kill(os.getpid(), number)), **how)
    assert stopped.status == 128 + number
    assert len(stopped.probe.batches) <= unbroken.probe.hooks[index][1] + options.get("accumulate_grad_batches", 1)
    resumed = fit(folder, options, checkpoint=folder / "recent.ckpt", **how)
    check_same_end(resumed, unbroken, stopped.probe.validations)
    assert stopped.probe.batches + resumed.probe.batches == unbroken.probe.batches
    (folder / "recent.ckpt").unlink()


def sweep_signals(folder: Path, options: dict[str, Any], chosen: slice, number: int) -> int:
    unbroken = fit(folder, options)
    indices = range(len(unbroken.probe.hooks))[chosen]
    for index in indices:
        try:
            check_signal(folder, options, unbroken, index, number)
        except AssertionError as error:
            raise AssertionError(f"signalled in {unbroken.probe.hooks[index]}") from error
    return len(indices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="Try only every Nth hook.")
    chosen = slice(None, None, parser.parse_args().every)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "This checkpoint will not resume exactly")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for (name, options), way in itertools.product(SETTINGS.items(), ("checkpoint", signal.SIGTERM, signal.SIGINT)):
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(way, str):
                count = sweep_checkpoints(Path(folder), options, chosen)
            else:
                count = sweep_signals(Path(folder), options, chosen, way)
        print(f"{name}, {getattr(way, 'name', way)}: all {count} stops resumed to the same weights", flush=True)


if __name__ == "__main__":
    main()
