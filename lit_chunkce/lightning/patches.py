"""Changes to a Trainer that last for one run, and are undone however the run ends."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, LightningModule, Trainer

# Not an attribute of the Trainer, which must stay picklable: a loader's workers may get it with the data module.
_UNDO: WeakKeyDictionary[Trainer, ExitStack] = WeakKeyDictionary()


class PatchingCallback(Callback):
    """A callback that may call ``wrap`` and ``when_run_ends``. Subclasses call its ``setup`` and ``teardown``.

    All such callbacks share one list of changes, so that they are undone in reverse order.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if _patching_callbacks(trainer)[0] is self:
            _undo(trainer)
            # The strategy hears of an exception after the callbacks, which may still save a checkpoint.
            wrap(trainer, trainer.strategy, "on_exception", partial(_undo_after, trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if _patching_callbacks(trainer)[-1] is self:
            _undo(trainer)


def wrap(trainer: Trainer, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Until the run ends, ``owner.name(*args)`` calls ``wrapper(original, *args)``."""
    original = getattr(owner, name)
    when_run_ends(
        trainer, partial(setattr, owner, name, original) if name in vars(owner) else partial(delattr, owner, name)
    )
    setattr(owner, name, partial(wrapper, original))


def when_run_ends(trainer: Trainer, undo: Callable[[], object]) -> None:
    _UNDO.setdefault(trainer, ExitStack()).callback(undo)


def _patching_callbacks(trainer: Trainer) -> list[Callback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, PatchingCallback)]  # type: ignore[attr-defined]


def _undo(trainer: Trainer) -> None:
    _UNDO.pop(trainer, ExitStack()).close()


def _undo_after(trainer: Trainer, on_exception: Callable[[BaseException], None], exception: BaseException) -> None:
    try:
        on_exception(exception)
    finally:
        _undo(trainer)
