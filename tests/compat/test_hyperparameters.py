import pytest
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.core.mixins import hparams_mixin

from lit_chunkce import ChunkedLMModule
from tests.toys import Plain


def test_plain_arguments_are_kept():
    module = ChunkedLMModule(Plain(), learning_rate=0.5)
    assert module.hparams.learning_rate == module.hparams_initial.learning_rate == 0.5
    assert "model" not in module.hparams


def test_without_a_name_the_module_is_made_and_says_what_is_lost(monkeypatch):
    monkeypatch.delattr(hparams_mixin, "_given_hyperparameters")
    with pytest.warns(UserWarning, match="arguments in its checkpoints needs .*_given_hyperparameters"):
        assert ChunkedLMModule(Plain(), learning_rate=0.5).learning_rate == 0.5


def test_loading_into_an_instance_is_refused():
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        ChunkedLMModule(Plain()).load_from_checkpoint("any.ckpt")


def test_the_command_line_has_the_method_that_is_overridden():
    assert callable(LightningCLI._parse_ckpt_path)
