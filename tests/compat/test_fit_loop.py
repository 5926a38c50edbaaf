"""Lightning's private loop. tests/training/test_resume.py tests what these names do."""

import pytest
from lightning.fabric.utilities import data

from lit_chunkce import ChunkedLMModule
from lit_chunkce._compat.fit_loop import check_fit_loop, ends_optimizer_step, is_persistent, steps_done
from tests.toys import Plain, loader, make_batch, trainer


def test_the_installed_lightning_has_every_name():
    runner = trainer()
    check_fit_loop(runner)
    assert (steps_done(runner), ends_optimizer_step(runner)) == (0, True)


def test_buffers_outside_the_state_dict_are_told_apart():
    model = Plain()
    for name in ("kept", "made"):
        model.register_buffer(name, model.mix.bias.detach(), persistent=name == "kept")
    assert [is_persistent(model, name) for name in ("kept", "made")] == [True, False]


def test_without_a_name_training_works_and_says_what_does_not(monkeypatch):
    monkeypatch.delattr(data, "_set_sampler_epoch")
    runner = trainer(enable_checkpointing=True)
    with pytest.warns(UserWarning, match="Exact resuming needs .*_set_sampler_epoch"):
        runner.fit(ChunkedLMModule(Plain()), loader([make_batch()]))
    assert runner.global_step == 1
