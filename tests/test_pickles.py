"""What each release pickled must load, and compute the same. New pickles name no path but the loader's."""

import dataclasses
import io
import os
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning import Fabric
from torch.testing import assert_close

import lit_chunkce as lc
from lit_chunkce._stored import pickles
from tests import toys

STORED = Path(__file__).with_name("stored")
FOLDERS = sorted(STORED.glob("pickles-*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(params=["as stored", "saved again"])
def objects(request, folder):
    found = torch.load(folder / "objects.pt", weights_only=False)
    return found if request.param == "as stored" else pickle.loads(pickle.dumps(found))


@pytest.fixture
def expected(folder):
    return torch.load(folder / "expected.pt")


def names_in(value):
    """The globals of this package that a pickle of ``value`` needs."""
    found = {argument for code, argument, _ in pickletools.genops(pickle.dumps(value, 2)) if code.name == "GLOBAL"}
    return {name.replace(" ", ".") for name in found if name.startswith("lit_chunkce")}


def test_a_chunked_model(objects, expected):
    model, ids = objects["model"], expected["batch"]["input_ids"]
    assert lc.head_info(model).name == "lm_head"
    out = model(ids, labels=ids)
    out.loss.backward()
    assert_close((out.loss, model.embedding.weight.grad), (expected["loss"], expected["gradient"]))
    assert_close(dataclasses.astuple(out.stats), dataclasses.astuple(objects["stats"]))
    assert_close(objects["output"].loss, expected["loss"])
    if "backbone_info" in objects:
        stored = objects["backbone_info"]  # it also lists the norms that run inside a chunked part
        outermost = tuple(name for name in stored.chunked if not name.endswith("mlp_norm"))
        assert lc.backbone_info(model) == dataclasses.replace(stored, chunked=outermost)
        assert lc.head_info(model) == objects["head_info"]
    assert_close(model(ids), lc.unchunk_backbone(lc.unchunk_head(model))(ids))
    assert all(vars(part).keys() <= vars(lc.GPT(16, 4, 1, 1).blocks[0]).keys() for part in (model, *model.blocks))


def test_a_module_trains_on_with_its_callbacks(objects, expected):
    module, monitor, loader = objects["module"], objects["monitor"], toys.loader([expected["batch"]] * 3)
    assert_close(module.chunked_loss(expected["batch"]).loss, expected["module_loss"])
    assert len(monitor.history) == 1
    trainer = toys.trainer(callbacks=[objects[name] for name in ("monitor", "progress", "summary") if name in objects])
    trainer.fit(module, loader, loader)
    found = {name: trainer.callback_metrics[name].item() for name in expected["logged"]}
    assert found == pytest.approx(expected["logged"], rel=1e-4)
    assert len(monitor.history) == 2


def test_metrics_keep_their_state_and_go_on(objects, expected):
    metrics = objects["metrics"]
    assert_close({name: metric.compute() for name, metric in metrics.items()}, expected["metrics"])
    fields = {name: value for name, value in expected["batch"].items() if name not in ("input_ids", "position_ids")}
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


def test_the_rest_of_release_2():
    folder = STORED / "pickles-0.2.0"
    objects, expected = torch.load(folder / "objects.pt", weights_only=False), torch.load(folder / "expected.pt")
    assert lc.head_info(objects["model"]).last_pass == lc.head_info(objects["module"]).last_pass == "fast"
    assert_close(objects["unused_module"].chunked_loss(expected["batch"]).loss, expected["unused_module_loss"])
    defaults = vars(lc.SavePretrained())
    assert {name: getattr(objects["saver"], name) for name in defaults} == defaults
    assert dataclasses.asdict(objects["estimate"])["peak_phase"] == "forward"
    with pytest.raises(ValueError, match="not chunked"):  # its module had found the head, and installed nothing
        lc.head_info(objects["module"].model)


def test_a_fresh_process_imports_the_package_through_a_pickle():
    code = """if True:
        import sys, torch
        for folder in sys.argv[1:]:
            model = torch.load(f"{folder}/objects.pt", weights_only=False)["model"]
            expected = torch.load(f"{folder}/expected.pt")
            ids = expected["batch"]["input_ids"]
            torch.testing.assert_close(model(ids, labels=ids).loss, expected["loss"])
    """
    environment = os.environ | {"PYTHONPATH": str(Path(lc.__file__).parent.parent)}
    subprocess.run([sys.executable, "-c", code, *FOLDERS], check=True, env=environment, timeout=300)


def test_a_pickle_names_only_the_loader_and_public_names(objects, expected):
    batch = expected["batch"]
    callbacks = [objects[name] for name in ("monitor", "progress", "summary", "logger") if name in objects]
    toys.trainer(callbacks=callbacks).fit(objects["module"], toys.loader([batch]), toys.loader([batch]))
    subclass, nano = toys.Subclassed(), lc.chunk_head(toys.Nano(), label_argument="targets")
    subclass.chunked_loss(batch)
    with torch.no_grad():
        others = [subclass, nano(batch["input_ids"], targets=batch["input_ids"].roll(-1, 1)), nano]
    others += [lc.check_module(subclass, batch), lc.chunk_backbone(toys.tiny_llama())]
    private = names_in([objects, others]) - {f"lit_chunkce.{name}" for name in lc.__all__}
    assert private == {"lit_chunkce._stored.pickles.load"}
    for callback in callbacks:
        assert b"head_dim" not in pickle.dumps(callback)


def test_a_pickle_drops_what_was_learned():
    module, ids = (
        lc.ChunkedLMModule(lc.chunk_head(lc.GPT(16, 4, 1, 1), "lm_head"), chunk_backbone=True),
        torch.arange(8)[None],
    )
    size = len(pickle.dumps(module))
    loss = module.chunked_loss(ids).loss
    assert len(pickle.dumps(module)) == size
    loaded = pickle.loads(pickle.dumps(module))
    assert lc.head_info(loaded.model).last_pass is None
    assert_close(loaded.chunked_loss(ids).loss, loss)


def test_a_newer_format_is_refused(monkeypatch):
    for value in (lc.LossOptions(), toys.Subclassed()):
        with monkeypatch.context() as patch:
            patch.setattr(pickles, "PICKLE_VERSION", 99)
            torch.save(value, file := io.BytesIO())
        with pytest.raises(ValueError, match="upgrade the package"):
            torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("path", ["module.ChunkedLMModule", "models.pretrained.load_pretrained", "models.gpt.GPT"])
def test_an_old_class_path_in_a_config_or_a_checkpoint(path):
    module, _, name = f"lit_chunkce.{path}".rpartition(".")
    assert getattr(__import__(module, fromlist=[name]), name) is getattr(lc, name)
