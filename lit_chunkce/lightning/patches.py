"""The one way to change a Trainer: for one run, and undone however the run ends."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, LightningModule, Trainer

# Not an attribute of the Trainer, which must stay picklable: a loader's workers may get it with the data module.
_UNDO: WeakKeyDictionary[Trainer, ExitStack] = WeakKeyDictionary()


class PatchingCallback(Callback):
    """A callback that may call ``wrap`` and ``when_run_ends``. The last one's teardown undoes what all have done."""

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if [callback for callback in callbacks if isinstance(callback, PatchingCallback)][-1] is self:
            end_run(trainer)


def wrap(trainer: Trainer, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Until the run ends, ``owner.name(*args)`` calls ``wrapper(original, *args)``. For where Lightning has no hook."""
    undo, original = _undo_stack(trainer), getattr(owner, name)
    undo.callback(partial(setattr, owner, name, original) if name in vars(owner) else partial(delattr, owner, name))
    setattr(owner, name, partial(wrapper, original))


def when_run_ends(trainer: Trainer, undo: Callable[[], object]) -> None:
    _undo_stack(trainer).callback(undo)


def end_run(trainer: Trainer) -> None:
    """Undo the changes, the last one first."""
    _UNDO.pop(trainer, ExitStack()).close()


def do_nothing(*_: Any, **__: Any) -> None:
    """A wrapper that turns a method off."""


def _undo_stack(trainer: Trainer) -> ExitStack:
    if trainer not in _UNDO:
        _UNDO[trainer] = ExitStack()
        # After an exception there is no teardown. The strategy hears of it last, when callbacks have saved their files.
        wrap(trainer, trainer.strategy, "on_exception", partial(_end_after, trainer))
    return _UNDO[trainer]


def _end_after(trainer: Trainer, on_exception: Callable[[BaseException], None], exception: BaseException) -> None:
    try:
        on_exception(exception)
    finally:
        end_run(trainer)
