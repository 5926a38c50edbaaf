"""Lightning's own handling of signals, which ``RecentCheckpoint`` replaces."""

import signal
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lit_chunkce._compat import private

_FEATURE = "Stopping on a signal"

Method = tuple[Any, str]  # an object, and the name of its method


def signal_methods(trainer: Trainer) -> dict[str, Method]:
    """The methods to wrap, by their job. Raises a RuntimeError if this Lightning lacks one."""
    paths = {
        "install handlers": "_signal_connector.register_signal_handlers",
        "requeue": "_signal_connector._slurm_sigusr_handler_fn",
        "after batch": "fit_loop.epoch_loop.on_advance_end",
    }
    if hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"):
        paths["broadcast"] = "fit_loop.epoch_loop._broadcast_sigterm_tensor"
    for path in (*paths.values(), "_signal_connector._original_handlers", "_accelerator_connector.cluster_environment"):
        private(trainer, path, _FEATURE)
    split = {job: path.rpartition(".") for job, path in paths.items()}
    return {job: (private(trainer, owner, _FEATURE), name) for job, (owner, _, name) in split.items()}


def keep_own_handlers(trainer: Trainer, install_handlers: Callable[[], None]) -> None:
    """Let Lightning install its handlers, except for SIGTERM, and let it restore neither that nor SIGINT.

    Its SIGTERM handler broadcasts, which hangs unless every rank runs it at the same place.
    """
    ours = signal.getsignal(signal.SIGTERM)
    install_handlers()
    signal.signal(signal.SIGTERM, ours)
    for number in (signal.SIGTERM, signal.SIGINT):
        trainer._signal_connector._original_handlers.pop(number, None)


def requeues(trainer: Trainer) -> bool:
    """Whether Lightning answers SLURM's requeue signal."""
    return bool(getattr(trainer._accelerator_connector.cluster_environment, "auto_requeue", False))


def requeue(trainer: Trainer, number: int) -> None:
    """Save as Lightning does on SLURM's requeue signal, and ask SLURM to run the job again."""
    handler: Callable[..., None] = type(trainer._signal_connector)._slurm_sigusr_handler_fn
    handler(trainer._signal_connector, number, None)


def note_sigterm(trainer: Trainer) -> None:
    """Make ``trainer.received_sigterm`` true, for the ``on_exception`` hooks."""
    trainer._signal_connector.received_sigterm = True


def release_ranks(trainer: Trainer) -> None:
    """Lightning kills rank 0 when a rank that it started ends with a status other than 0. Let them end in peace."""
    getattr(trainer.strategy.launcher, "procs", []).clear()
