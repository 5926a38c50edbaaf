import copy
import gc

import lightning
import pytest
import torch

import lit_chunkce as lc
from tests import toys


class Reads(lc.ChunkedLMModule):
    def training_step(self, batch):
        self.had_gradients = self.model.norm.weight.grad is not None
        return super().training_step(batch)


def fit(module, *callbacks, **options):
    batches = [torch.randint(2048, (1, 512), generator=torch.Generator().manual_seed(seed)) for seed in range(5)]
    gc.collect()  # or an earlier test's tensors may go between two steps
    monitor = lc.BackwardMemoryMonitor(5)
    toys.trainer(callbacks=[monitor, *callbacks], **options).fit(module, toys.loader(batches))
    return monitor.history[-1]["forward_peak_mib"] - monitor.history[0]["baseline_mib"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_same_weights_with_a_lower_peak(accumulate):
    model = lc.GPT(2048, 64, 1)
    early, late = lc.ChunkedLMModule(model), Reads(copy.deepcopy(model))
    peaks = [fit(module, accumulate_grad_batches=accumulate) for module in (early, late)]
    torch.testing.assert_close(early.state_dict(), late.state_dict(), rtol=0, atol=0)
    assert late.had_gradients
    if accumulate == 1:
        assert peaks[1] - peaks[0] == pytest.approx(sum(p.nbytes for p in model.parameters()) / 2**20, rel=0.05)


def test_a_callback_that_might_read_them_keeps_them():
    class Reader(lightning.Callback):
        def on_before_zero_grad(self, trainer, module, optimizer):
            seen.append(module.model.norm.weight.grad is not None)

    seen = []
    fit(lc.ChunkedLMModule(lc.GPT(2048, 8, 1)), Reader())
    assert seen == [False] + [True] * 4
