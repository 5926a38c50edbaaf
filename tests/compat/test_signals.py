"""Lightning's private signal handling. tests/training/test_stopping.py tests what these names do."""

import pytest

from lit_chunkce import ChunkedLMModule
from lit_chunkce._compat.signals import signal_methods
from tests.toys import Plain, loader, make_batch, trainer


def test_the_installed_lightning_has_every_name():
    assert all(callable(getattr(*method)) for method in signal_methods(trainer()).values())


def test_without_a_name_training_works_and_says_what_does_not(monkeypatch):
    runner = trainer()
    monkeypatch.delattr(type(runner._signal_connector), "_slurm_sigusr_handler_fn")
    with pytest.warns(UserWarning, match="Stopping on a signal needs .*_slurm_sigusr_handler_fn"):
        runner.fit(ChunkedLMModule(Plain()), loader([make_batch()]))
    assert runner.global_step == 1
