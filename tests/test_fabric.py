import copy

import pytest
import torch
from lightning import Fabric
from torch.testing import assert_close

from lit_chunkce import ChunkedLMHook, global_mean_scales
from tests import toys
from tests.toys import Nano, Plain, causal_loss, make_batch


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true", "16-true"])
@pytest.mark.parametrize("model_class", [Plain, Nano])
def test_any_precision(precision, model_class):
    fabric, model, batch = Fabric(accelerator="cpu", precision=precision), model_class(), make_batch(12)
    expected = causal_loss(Plain.forward(model, batch["input_ids"]), batch["labels"])
    ChunkedLMHook(label_argument="targets" if model_class is Nano else None).attach(fabric)
    model = fabric.setup_module(model)
    out = model(batch["input_ids"], labels=batch["labels"], token_weights=torch.full((2, 10), 1001.0))
    fabric.backward(out.loss)
    assert out.loss.item() == pytest.approx(expected.item(), rel=2**-7 if "16" in precision else 1e-6)
    assert out.total_weight == 12 * 1001
    assert out.stats.mask.sum() == 12
    assert model.lm_head.weight.grad.any()


def test_true_bfloat16_leaves_rotary_frequencies_whole():
    fabric, model = Fabric(accelerator="cpu", precision="bf16-true"), toys.tiny_llama()
    frequencies = model.model.rotary_emb.inv_freq.clone()
    ChunkedLMHook().attach(fabric)
    fabric.setup_module(model)
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert_close(model.model.rotary_emb.inv_freq, frequencies, rtol=0, atol=0)


def test_callbacks_and_the_global_mean():
    calls = []

    class Callback:
        def on_before_backward(self, loss):
            calls.append(("before", model.lm_head.weight.grad is not None))

        def on_after_backward(self):
            calls.append(("after", model.lm_head.weight.grad is not None))

    fabric, model, batches = Fabric(accelerator="cpu", callbacks=[Callback()]), Plain(), [make_batch(1), make_batch(9)]
    plain = toys.train_plainly(copy.deepcopy(model), [batches])
    ChunkedLMHook().attach(fabric)
    model, optimizer = fabric.setup(model, toys.sgd(model.parameters()))
    for batch, scale in zip(batches, global_mean_scales(batches), strict=True):
        fabric.backward(model(batch["input_ids"], labels=batch["labels"]).loss * scale)
    optimizer.step()
    assert_close(list(model.parameters()), list(plain.parameters()))
    assert calls == [("before", False), ("after", True), ("before", True), ("after", True)]


def test_a_teacher_is_left_alone_and_a_late_hook_is_refused():
    fabric, teacher = Fabric(accelerator="cpu"), Plain()
    ChunkedLMHook().attach(fabric).skip(teacher)
    with pytest.raises(RuntimeError, match="already"):
        ChunkedLMHook().attach(fabric)
    fabric.setup(teacher)
    assert "forward" not in vars(teacher)
    with pytest.raises(RuntimeError, match=r"before fabric\.setup"):
        ChunkedLMHook().attach(fabric)
