"""The checks on the weights, and Kahan summation, on a GPU."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lit_chunkce import ChunkedLMModule
from lit_chunkce.lightning.optimizer import CompensatedAdamW
from tests.gpu.waits import count_waits
from tests.toys import Plain, loader, make_batch, trainer
from tests.training.test_weights import spoil

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("beta", [0.95, 0.999])
def test_the_compensated_step_agrees_with_the_cpu_and_does_not_wait(beta):
    gradients, found = torch.randn(20, 8, 8).bfloat16(), []
    for device in ("cpu", "cuda"):
        weights = [
            torch.ones(8, 8, device=device, dtype=dtype).requires_grad_() for dtype in (torch.bfloat16, torch.float32)
        ]
        optimizer, moved = CompensatedAdamW(weights, betas=(0.9, beta)), gradients.to(device)
        with count_waits() as waits:
            for gradient in moved:
                for weight in weights:
                    weight.grad = gradient.to(weight.dtype)
                optimizer.step()
        assert not waits
        found.append([weight.detach().cpu() for weight in weights])
    torch.testing.assert_close(*found)


def test_an_infinite_gradient_is_found_at_the_logged_step_with_no_other_wait():
    model, counts = Plain().bfloat16(), []
    model.register_buffer("table", torch.ones(70_000))
    with count_waits() as waits:
        note = LambdaCallback(on_train_batch_start=lambda *_: counts.append(len(waits)))
        runner = trainer(accelerator="cuda", devices=1, callbacks=[note, spoil(5)], log_every_n_steps=4)
        batches = [{"input_ids": make_batch()["input_ids"].pin_memory()}] * 10
        with pytest.raises(FloatingPointError, match="after step 8"):
            runner.fit(ChunkedLMModule(model), loader(batches))
    assert [counts[step + 1] - counts[step] for step in (2, 3, 4)] == [0, 1, 0], waits[counts[2] : counts[5]]
