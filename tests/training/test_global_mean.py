"""Where the global mean cannot be taken. test_module.py tests its gradients."""

from types import SimpleNamespace
from unittest import mock

import pytest
from lightning.pytorch.strategies import DeepSpeedStrategy

from lit_chunkce import global_mean_scales
from lit_chunkce.lightning.global_mean import GlobalMean


@pytest.mark.parametrize(
    ("automatic", "ranks", "strategy", "message"),
    [
        (False, 1, None, "needs automatic optimization"),
        (True, 2, None, "needs torch.distributed"),
        (True, 1, mock.Mock(DeepSpeedStrategy), "under DeepSpeed"),
    ],
)
def test_a_trainer_that_cannot_is_refused(automatic, ranks, strategy, message):
    trainer = SimpleNamespace(world_size=ranks, strategy=strategy, accumulate_grad_batches=2)
    with pytest.raises(ValueError, match=message):
        GlobalMean.check(trainer, SimpleNamespace(automatic_optimization=automatic))


def test_no_batches_are_refused():
    with pytest.raises(ValueError, match="batches is empty"):
        global_mean_scales([])
