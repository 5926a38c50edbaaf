"""Objects that release 0.1.0 pickled name its private paths and attributes. They must load, and compute the same."""

import dataclasses
from pathlib import Path

import pytest
import torch
from lightning import Fabric
from torch.testing import assert_close

import lit_chunkce as lc
from tests import toys

FOLDER = Path(__file__).with_name("stored") / "pickles-0.1.0"


@pytest.fixture
def objects():
    return torch.load(FOLDER / "objects.pt", weights_only=False)


@pytest.fixture
def expected():
    return torch.load(FOLDER / "expected.pt")


def test_a_chunked_model(objects, expected):
    model, ids = objects["model"], expected["batch"]["input_ids"]
    assert (lc.head_info(model).name, lc.head_info(model).last_pass) == ("lm_head", "fast")
    out = model(ids, labels=ids)
    out.loss.backward()
    assert_close((out.loss, model.embedding.weight.grad), (expected["loss"], expected["gradient"]))
    assert_close(dataclasses.astuple(out.stats), dataclasses.astuple(objects["stats"]))
    assert_close(objects["output"].loss, expected["loss"])
    assert_close(model(ids), lc.unchunk_head(model)(ids))


def test_a_module_trains_on_with_its_callbacks(objects, expected):
    module, monitor, loader = objects["module"], objects["monitor"], toys.loader([expected["batch"]] * 3)
    assert lc.head_info(module).last_pass == "fast"
    assert_close(module.chunked_loss(expected["batch"]).loss, expected["module_loss"])
    assert len(monitor.history) == 1
    trainer = toys.trainer(callbacks=[monitor])
    trainer.fit(module, loader, loader)
    found = {name: trainer.callback_metrics[name].item() for name in expected["logged"]}
    assert found == pytest.approx(expected["logged"], rel=1e-4)
    assert len(monitor.history) == 2


def test_metrics_keep_their_state_and_go_on(objects, expected):
    metrics = objects["metrics"]
    assert_close({name: metric.compute() for name, metric in metrics.items()}, expected["metrics"])
    fields = {name: value for name, value in expected["batch"].items() if name != "input_ids"}
    for metric in metrics.values():
        metric.update(objects["stats"], **fields)
    doubled = expected["metrics"] | {"tokens": 2 * expected["metrics"]["tokens"]}
    assert_close({name: metric.compute() for name, metric in metrics.items()}, doubled)


def test_options_the_logger_and_the_hook(objects, expected):
    assert objects["options"] == lc.LossOptions(z_loss=0.5, memory_budget="1MiB")
    ids, fabric = expected["batch"]["input_ids"], Fabric(accelerator="cpu", devices=1)
    objects["hook"].attach(fabric)
    model = fabric.setup(lc.GPT(16, 4, 1, 1))
    logits = model(ids)[:, :-1]
    plain = toys.causal_loss(model(ids), ids) + 0.5 * logits.logsumexp(-1).square().mean()
    assert_close(model(ids, labels=ids).loss, plain)
    module = lc.ChunkedLMModule(objects["model"])
    logged = toys.trainer(callbacks=[objects["logger"]]).validate(module, toys.loader([ids]), verbose=False)
    assert logged[0]["val/accuracy"] == pytest.approx(expected["metrics"]["accuracy"].item())
