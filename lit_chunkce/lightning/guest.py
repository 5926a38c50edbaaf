"""How a module with the mixin joins its Trainer: its callbacks are there while a run lasts, and leave with it."""

from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_chunkce.head.find import Ties, find_ties
from lit_chunkce.lightning.callbacks.step_tracker import StepTracker
from lit_chunkce.lightning.callbacks.weights import WeightGuard, check_finite
from lit_chunkce.lightning.patches import end_run, when_run_ends
from lit_chunkce.lightning.resuming.identity import KeepIdentity
from lit_chunkce.lightning.resuming.resume import ExactResume
from lit_chunkce.model.hub_kernels import drop_hub_kernels

_Base = LightningModule if TYPE_CHECKING else object


class _Callbacks(list[Callback]):
    """A module's callbacks for its Trainer. A copy or a pickle of the module has no Trainer, and gets none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class TrainerGuest(_Base):  # type: ignore[valid-type, misc]
    """The part of the mixin that adds callbacks. A module inside another LightningModule adds none."""

    exact_resume = True
    _ties: Ties | None = None
    _callbacks = _Callbacks()

    @LightningModule.trainer.setter  # type: ignore[attr-defined, untyped-decorator]
    def trainer(self, trainer: Trainer | None) -> None:
        """The Trainer sets this as each run starts. Unlike ``configure_callbacks``, no subclass overrides it."""
        if trainer is not self._trainer:
            self.__dict__.pop("_callbacks", None)
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            self._ties = self._ties or find_ties(self)  # before any strategy shards the model
        if isinstance(trainer, Trainer) and trainer.lightning_module is self and not trainer.state.stopped:
            self._join(trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Stands in for the callbacks, which miss a checkpoint of the weights alone and one saved after the run."""
        if (trainer := self._trainer) is not None and "callbacks" not in checkpoint:
            check_finite(trainer)
        elif trainer is not None:
            for callback in self._callbacks:
                if callback not in trainer.callbacks:
                    callback.on_save_checkpoint(trainer, self, checkpoint)
        super().on_save_checkpoint(checkpoint)

    # No callback runs between configure_model and the first eval(), which would fetch kernels on a GPU.

    def on_validation_model_eval(self) -> None:
        drop_hub_kernels(self)
        super().on_validation_model_eval()

    def on_test_model_eval(self) -> None:
        drop_hub_kernels(self)
        super().on_test_model_eval()

    def on_predict_model_eval(self) -> None:
        drop_hub_kernels(self)
        super().on_predict_model_eval()

    def _callback_types(self) -> list[type[Callback]]:
        return [WeightGuard, StepTracker, *([KeepIdentity, ExactResume] if self.exact_resume else [])]

    def _join(self, trainer: Any) -> None:
        end_run(trainer)  # an error in another callback's on_exception keeps a run from ending
        given, earlier = set(map(type, trainer.callbacks)), {type(callback): callback for callback in self._callbacks}
        self._callbacks = _Callbacks(
            earlier.get(kind) or kind() for kind in self._callback_types() if kind not in given
        )
        trainer.callbacks = [*self._callbacks, *trainer.callbacks]
        when_run_ends(trainer, partial(_leave, trainer, self._callbacks))


def _leave(trainer: Any, own: list[Callback]) -> None:
    # A new list, since Lightning is still going through the old one.
    trainer.callbacks = [callback for callback in trainer.callbacks if callback not in own]
