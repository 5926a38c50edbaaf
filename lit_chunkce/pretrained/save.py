"""Save a model for ``from_pretrained`` when its training ends."""

import copy
import itertools
from pathlib import Path
from typing import Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from lit_chunkce._validation import check_choice
from lit_chunkce.lightning.callbacks.summary import print_text
from lit_chunkce.lightning.resuming.identity import run_id, training_record
from lit_chunkce.lightning.resuming.stopping import best_checkpoint, monitoring_saver
from lit_chunkce.lightning.run_folder import run_folder
from lit_chunkce.lightning.strategies import SequenceParallelStrategy
from lit_chunkce.model.wrappers import is_under_fsdp, unwrap
from lit_chunkce.ops.sharding import is_dtensor
from lit_chunkce.pretrained.checkpoint import load_weights, read_checkpoint
from lit_chunkce.pretrained.export import check_export, holds_another_model, write_pretrained
from lit_chunkce.sequence.shard import gathered


class SavePretrained(Callback):
    """When training ends, writes a folder that ``from_pretrained`` opens, with the data module's tokenizer.

    Args:
        directory: By default ``pretrained`` in the run's folder, or ``pretrained-v1`` if another run has that.
        merge_lora: Fold LoRA adapters into the saved weights. False saves the adapters alone.
        weights: "last", or "best" for the checkpoint that a ModelCheckpoint with a monitor has picked.
        overwrite: Replace a model that another run has left in ``directory``.

    Example:
        >>> from lightning.pytorch.callbacks import ModelCheckpoint
        >>> callbacks = [ModelCheckpoint(monitor="val/loss"), SavePretrained("tuned", weights="best")]
    """

    weights, overwrite = "last", False  # for pickles from before these arguments

    def __init__(
        self,
        directory: str | Path | None = None,
        merge_lora: bool = True,
        weights: Literal["last", "best"] = "last",
        overwrite: bool = False,
    ) -> None:
        check_choice("weights", weights, ("last", "best"))
        self.directory, self.merge_lora, self.weights, self.overwrite = directory, merge_lora, weights, overwrite

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_sharded = is_under_fsdp(pl_module) or any(map(is_dtensor, pl_module.parameters()))
        if is_sharded and not isinstance(trainer.strategy, SequenceParallelStrategy):
            raise ValueError("SavePretrained cannot save a sharded model. Run `lightning export` on a checkpoint.")
        if self.weights == "best" and monitoring_saver(trainer) is None:
            raise ValueError('SavePretrained(weights="best") needs a ModelCheckpoint with a monitor, such as val/loss.')
        refusal = None
        if trainer.is_global_zero:  # which alone knows the run's folder and id
            try:
                folder = self._folder(trainer)
                check_export(pl_module, folder, self.merge_lora, run_id(pl_module), self.overwrite, "SavePretrained")
            except ValueError as error:
                refusal = str(error)
        if refusal := trainer.strategy.broadcast(refusal):
            raise ValueError(refusal)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_copy = isinstance(trainer.strategy, SequenceParallelStrategy)
        model = unwrap(pl_module.get_submodule("model"))
        model = gathered(model, trainer.is_global_zero) if is_copy else model
        if not trainer.is_global_zero:
            return
        best = best_checkpoint(trainer)
        which = f"the last weights, of step {trainer.global_step}"
        if use_best := self.weights == "best" and best is not None:
            assert best is not None
            checkpoint = read_checkpoint(best.path)
            model = model if is_copy else copy.deepcopy(model)  # the module keeps its own weights
            load_weights(nn.ModuleDict({"model": model}), checkpoint)
            which = f"the best weights, of step {checkpoint['global_step']} ({best.monitor} {best.score:.4g})"
        elif self.weights == "best":
            which += ", since no checkpoint has a score"
        elif best is not None:
            which += '. SavePretrained(weights="best") or `lightning export` gives those of the best checkpoint'
        folder, training = self._folder(trainer), training_record(pl_module, getattr(trainer, "datamodule", None))
        more = write_pretrained(model, folder, training, self.merge_lora, in_place=use_best or is_copy)
        print_text(f"Model: {folder}\n  It holds {which}.{more}")

    def _folder(self, trainer: Trainer) -> Path:
        if self.directory:
            return Path(self.directory).expanduser()
        run, names = run_id(trainer.lightning_module), (f"pretrained-v{number}" for number in itertools.count(1))
        folders = (run_folder(trainer) / name for name in itertools.chain(["pretrained"], names))
        return next(folder for folder in folders if self.overwrite or not holds_another_model(folder, run))
