"""A user's own model from ``from_pretrained``, under a Trainer and under Fabric, against plain PyTorch on the CPU."""

import gc

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lit_chunkce as lc
from tests import toys

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.gpu
LENGTHS = [9, 14, 1, 8]


@pytest.fixture
def load(monkeypatch):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    toys.tiny_llama(**sizes).save_pretrained("base")
    gc.collect()  # or an earlier test's model would count in a step's baseline, and be freed during it
    # On a GPU, transformers would fetch kernels from the hub at each change of mode.
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("A run went to the network."))
    return lambda: transformers.AutoModelForCausalLM.from_pretrained("base")


def packed(seed):
    ids = torch.randint(toys.VOCAB, (1, sum(LENGTHS)), generator=torch.Generator().manual_seed(seed))
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    return {"input_ids": ids, "position_ids": positions, "type_ids": torch.tensor([seed % 2])}


def each_document_alone(model, batch):
    """The logits and the labels of all targets."""
    documents = batch["input_ids"].split(LENGTHS, 1)
    return torch.cat([model(ids).logits[0, :-1] for ids in documents]), torch.cat([ids[0, 1:] for ids in documents])


def trained_plainly(model, batches):
    optimizer = toys.sgd(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(*each_document_alone(model, batch)).backward()
        optimizer.step()
    return model


def assert_moved_alike(model, plain, start, tolerance):
    ours, theirs, before = (
        torch.cat([p.detach().cpu().flatten() for p in m.parameters()]) for m in (model, plain, start)
    )
    assert (ours - theirs).norm() <= tolerance * (theirs - before).norm()


@pytest.mark.parametrize("chunk_backbone", [False, {"chunk_size": 8}, {"offload": True}], ids=str)
def test_a_trainer_with_validation_metrics_and_the_monitor(load, chunk_backbone):
    batches, chunked = [packed(seed) for seed in range(2)], []
    plain, monitor = trained_plainly(load(), batches), lc.BackwardMemoryMonitor(every_n_steps=1)
    metrics = [lc.Entropy(), lc.TokenAccuracy(top_k=3), lc.ByPosition(lc.TokenCount(), [4])]
    module = lc.ChunkedLMModule(load(), chunk_backbone=chunk_backbone, metrics=metrics, types=["a", "b"], **toys.SGD)

    class Watch(lightning.Callback):
        def on_train_batch_end(self, *_):
            chunked.append(lc.backbone_info(module.model) if chunk_backbone else None)

    trainer = toys.trainer(accelerator="cuda", devices=1, val_check_interval=1, callbacks=[monitor, Watch()])
    trainer.fit(module, toys.loader(batches), toys.loader(batches[:1]))
    assert_moved_alike(module.model, plain, load(), 1e-4)
    assert chunked[0] == chunked[1]  # a validation lies between them
    assert [record["backward_peak_mib"] > record["baseline_mib"] > 0 for record in monitor.history] == [True] * 2

    logits, labels = each_document_alone(plain, batches[0])
    expected = {
        "loss": F.cross_entropy(logits, labels),
        "loss/a": F.cross_entropy(logits, labels),
        "accuracy": (logits.argmax(1) == labels).float().mean(),
        "top_3_accuracy": (logits.topk(3).indices == labels[:, None]).any(1).float().mean(),
        "entropy": torch.distributions.Categorical(logits=logits).entropy().mean(),
    }
    assert_close(
        {name: trainer.callback_metrics[f"val/{name}"].cpu() for name in expected}, expected, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 0.1), ("16-mixed", 0.02)])
def test_the_fabric_hook(load, precision, tolerance):
    batch, monitor, metric = packed(0), lc.BackwardMemoryMonitor(), lc.MeanLoss().cuda()
    plugins = None
    if precision == "16-mixed":  # the default scale would overflow, and the one step be skipped
        plugins = lightning.fabric.plugins.MixedPrecision(precision, "cuda", torch.amp.GradScaler(init_scale=256))
    options = {"plugins": plugins} if plugins else {"precision": precision}
    fabric, own = lightning.Fabric(accelerator="cuda", devices=1, callbacks=[monitor], **options), load()
    lc.ChunkedLMHook().attach(fabric)
    model, optimizer = fabric.setup(own, toys.sgd(own.parameters()))
    ids, positions = fabric.to_device([batch["input_ids"], batch["position_ids"]])
    model.train()
    out = model(ids, position_ids=positions, labels=ids)
    fabric.backward(out.loss)
    optimizer.step()
    model.eval()
    metric.update(out.stats)

    expected = F.cross_entropy(*each_document_alone(load(), batch)).item()
    assert [out.loss.item(), metric.compute().item()] == pytest.approx([expected] * 2, rel=tolerance / 10)
    assert_moved_alike(own, trained_plainly(load(), [batch]), load(), tolerance)
    assert monitor.history[0]["backward_peak_mib"] > monitor.history[0]["baseline_mib"] > 0
