"""On resume the settings of this run decide, and the checkpoint gives only what training has learned.

A saved optimizer or scheduler holds both. To tell them apart, each checkpoint also records them as they were made,
before any step. What differs from that record on resume has been changed by the user. Such an option is set again
after Lightning has loaded the states, and a changed schedule is stepped from its start to where the run is.
"""

import copy
import re
import warnings
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from lit_chunkce._stored.checkpoints import SETTINGS_KEY, optimizer_settings
from lit_chunkce.lightning.optimizer import CompensatedAdamW, set_option

_PLATEAU_SETTINGS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lrs", "eps")

Record = dict[str, Any]  # plain values, and text for the rest


class _InitialSettings:
    """An optimizer and its scheduler, with their settings before any step or load."""

    def __init__(self, trainer: Trainer, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        schedulers = {
            index: config.scheduler
            for index, config in enumerate(trainer.lr_scheduler_configs)
            if isinstance(config.scheduler, LRScheduler) and config.scheduler.optimizer is optimizer
        }
        self.scheduler_index = min(schedulers, default=0)
        self.scheduler: LRScheduler | None = schedulers.get(self.scheduler_index)
        self.groups = [_settings(group) for group in optimizer.param_groups]
        self.record: Record = {
            # These two take each other's state.
            "optimizer": "AdamW" if type(optimizer) is CompensatedAdamW else type(optimizer).__name__,
            "groups": self.groups,
            "scheduler": type(self.scheduler).__name__,
            "schedule": re.sub(" at 0x[0-9a-fA-F]+", "", repr(self.scheduler and self.scheduler.state_dict())),
        }


@dataclass
class _Change:
    made: _InitialSettings
    old_groups: list[dict[str, Any]]
    steps: int | None  # for the scheduler to make up for; None if it keeps its state


class CurrentSettings(Callback):
    """Keeps a checkpoint from overriding the learning rate, its schedule, the optimizer's options and the patience."""

    def __init__(self) -> None:
        self._made: list[_InitialSettings] = []
        self._checkpoint: dict[str, Any] | None = None
        self._changes: list[_Change] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._made, self._checkpoint, self._changes = [], None, []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._made = [_InitialSettings(trainer, optimizer) for optimizer in trainer.optimizers]
        self._compare()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[SETTINGS_KEY] = [made.record for made in self._made]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        for stopper in trainer.early_stopping_callbacks:
            if state := checkpoint["callbacks"].get(stopper.state_key):
                state["patience"] = stopper.patience
        self._checkpoint = checkpoint
        if self._made:  # sharded strategies load after on_fit_start, and the others before the optimizers are made
            self._compare()

    def _compare(self) -> None:
        """Before Lightning loads the states. Those that no longer fit are replaced in the checkpoint."""
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None:
            return
        records = optimizer_settings(checkpoint, [made.record for made in self._made])
        for index, (made, old) in enumerate(zip(self._made, records, strict=False)):
            if old == made.record:
                continue
            if old["optimizer"] != made.record["optimizer"] and "optimizer_states" in checkpoint:
                rank_zero_warn(f"The checkpoint's optimizer is {old['optimizer']}, so this one starts without a state.")
                checkpoint["optimizer_states"][index] = made.optimizer.state_dict()
                old = old | {"groups": made.groups}
            steps = _renew_scheduler_state(checkpoint, made, old["scheduler"] == made.record["scheduler"])
            self._changes.append(_Change(made, old["groups"], steps))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._changes:
            _apply(self._changes.pop())
        if trainer.ckpt_path is None:
            return
        if any(stopper.wait_count >= max(stopper.patience, 1) for stopper in trainer.early_stopping_callbacks):
            rank_zero_info("Early stopping had ended this run. Raise its patience to train further.")
            trainer.should_stop = True
        for config in trainer.lr_scheduler_configs:
            # Its function is in no record, and depends on max_steps and the warm-up of this run.
            if type(scheduler := config.scheduler) is LambdaLR:
                rates = zip(scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
                for group, peak, factor in rates:
                    set_option(group, "lr", peak * factor(scheduler.last_epoch))


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """The group's numbers, flags and names."""

    def is_plain(value: Any) -> bool:
        if type(value) in (tuple, list):
            return all(map(is_plain, value))
        return value is None or type(value) in (bool, int, float, str)

    values = {name: value for name, value in group.items() if name not in ("params", "param_names")}
    values |= {name: float(values[name]) for name in ("lr", "initial_lr") if isinstance(values.get(name), Tensor)}
    return {name: copy.deepcopy(value) for name, value in values.items() if is_plain(value)}


def _renew_scheduler_state(checkpoint: dict[str, Any], made: _InitialSettings, same_class: bool) -> int | None:
    """Put the new scheduler's state in the saved one's place. Returns the steps that it must then make up for."""
    if made.scheduler is None:
        return None
    states, index, new = checkpoint["lr_schedulers"], made.scheduler_index, made.scheduler.state_dict()
    saved = states[index] if index < len(states) else {}
    is_plateau = isinstance(made.scheduler, ReduceLROnPlateau)
    if is_plateau and same_class:
        saved.update({name: new[name] for name in _PLATEAU_SETTINGS})
        return None
    states[index : index + 1] = [new]
    return 0 if is_plateau else int(saved.get("last_epoch", checkpoint["global_step"]))


def _apply(change: _Change) -> None:
    made = change.made
    for group, new, old in zip(made.optimizer.param_groups, made.groups, change.old_groups, strict=False):
        rate = new.get("lr")
        if change.steps is None and rate and old.get("lr"):  # a rate that a plateau lowered stays lowered by as much
            rate *= float(group["lr"]) / old["lr"]
        # Only what was changed: some optimizers also keep counters in their groups.
        for name in [name for name, value in new.items() if name not in old or old[name] != value]:
            set_option(group, name, new[name])
        if rate is not None:
            set_option(group, "lr", rate)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
        for _ in range(change.steps or 0):
            assert made.scheduler is not None
            made.scheduler.step()
