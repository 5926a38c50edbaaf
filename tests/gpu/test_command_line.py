"""What the command line chooses by the machine's cards."""

import pytest
import torch

from tests.standin_cuda import machine

pytestmark = [pytest.mark.gpu, pytest.mark.standin]


def parsed(*typed):
    from lit_chunkce.cli.config import CommandConfig  # the other GPU tests run without jsonargparse

    return CommandConfig("plan", "", ["--config", "finetune", *typed])


def test_the_precision_follows_the_card(monkeypatch):
    config = parsed()
    assert config.precision() == "bf16-mixed"
    monkeypatch.setattr(machine, "capability", (7, 5))
    assert config.precision() == "32-true"
    config.settings.trainer.precision = "16-mixed"
    assert config.precision() == "16-mixed"


def test_a_4_bit_model_is_loaded_on_the_runs_card(two_gpus):
    with parsed("--model.model.load_in_4bit=true", "--trainer.devices=[1]").loading_device():
        assert torch.get_default_device() == torch.device("cuda:1")
