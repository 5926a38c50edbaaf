"""The examples that need files or a pretrained model run in test_cli.py."""

import math

import pytest

from examples import dpo, existing_trainer, masked_lm, memory_picture, retrieval, subclass


def test_subclass():
    assert subclass.main()["val/bits_per_byte"] < 4


def test_existing_trainer():
    logged = existing_trainer.main()
    assert logged["val/accuracy/letters"] == 1 > logged["val/accuracy/digits"]  # "1" has two successors
    assert math.log2(logged["val/perplexity"]) == pytest.approx(logged["val/bits_per_byte"].item(), rel=1e-4)


def test_memory_picture(tmp_path):
    plain, chunked = memory_picture.main(tmp_path / "memory.png", tokens=1024, vocab_size=8192, steps=1).values()
    assert plain[0]["backward_spike_mib"] >= 32 > 2 * chunked[0]["backward_spike_mib"]  # the logits are 32 MiB
    assert chunked[0]["baseline_mib"] <= plain[0]["baseline_mib"] + 0.1
    assert (tmp_path / "memory.png").stat().st_size > 5000


def test_dpo():
    losses = dpo.main()
    assert losses[0] == pytest.approx(math.log(2))
    assert losses[-1] < 0.5


def test_masked_lm():
    logged = masked_lm.main()
    assert logged["train/masked_loss"] < 2
    assert logged["train/order_loss"] < 0.5


def test_retrieval():
    assert retrieval.main()["train/top_5_accuracy"] > 0.9
