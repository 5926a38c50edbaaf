"""What goes into a fine-tune and what comes out: load_pretrained, LoRA checkpoints and SavePretrained."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

from lit_chunkce import GPT, ChunkedLMModule, RunSummary, SavePretrained, load_pretrained
from tests.toys import Plain, loader, make_batch, tiny_llama, trainer

IDS = make_batch(seed=0)["input_ids"]


@pytest.fixture(autouse=True)
def _base(_seed_and_folder):
    tiny_llama(tie_word_embeddings=True).save_pretrained("base")


def fit(model, *callbacks, checkpoint=None, module=ChunkedLMModule, **options):
    made = module(model, learning_rate=0.02, schedule="constant")
    runner = trainer(callbacks=list(callbacks), enable_checkpointing=True, **options)
    runner.fit(made, loader([make_batch(seed=1)] * 2), loader([make_batch(seed=1)]), ckpt_path=checkpoint)
    return made


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def logits(model):
    model = transformers.AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str) else model
    with torch.no_grad():
        output = model.eval()(IDS)
    return getattr(output, "logits", output)


def assert_same_function(first, second):
    assert_close(logits(first), logits(second), rtol=1e-4, atol=1e-4)  # merging reorders float32 sums


def test_a_lora_checkpoint_leaves_the_base_out_and_resumes_exactly():
    def run(**options):
        torch.manual_seed(0)
        return fit(load_pretrained("base", lora_rank=2), **options)

    unbroken, path = run(max_epochs=2), "checkpoints/epoch=0-step=2.ckpt"
    run(max_epochs=1)
    assert all("lora_" in key for key in torch.load(path, weights_only=True)["state_dict"])
    assert_close(run(max_epochs=2, checkpoint=path).state_dict(), unbroken.state_dict(), rtol=0, atol=0)

    with pytest.raises(ValueError, match="holds LoRA adapters for 'base', and this model has none"):
        fit(load_pretrained("base"), max_epochs=2, checkpoint=path)

    other = transformers.AutoModelForCausalLM.from_pretrained("base")
    other.model.norm.weight.data[3] += 1e-6
    other.save_pretrained("other")
    with pytest.raises(ValueError, match=r"base, 'base', and this model's base is a different one: 1 of .*norm"):
        ChunkedLMModule.load_from_checkpoint(path, model=load_pretrained("other", lora_rank=2))


def test_what_cannot_be_loaded_again_is_stored():
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))  # the head is now random
    model = load_pretrained("base", lora_rank=2, modules_to_save=["norm"])
    model.get_input_embeddings().weight.data[0] = 0
    trained = fit(model)
    path = "checkpoints/epoch=0-step=2.ckpt"
    frozen = [key for key in torch.load(path)["state_dict"] if "lora_" not in key and "modules_to_save" not in key]
    assert [key.split(".")[-2] for key in frozen] == ["embed_tokens", "lm_head"]
    loaded = ChunkedLMModule.load_from_checkpoint(
        path, model=load_pretrained("base", lora_rank=2, modules_to_save=["norm"])
    )
    assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_lora_checkpoint_with_its_base_still_opens():
    whole = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), peft.LoraConfig(r=2))
    trained, path = fit(whole), "checkpoints/epoch=0-step=2.ckpt"
    assert torch.load(path)["state_dict"].keys() == trained.state_dict().keys()
    model = load_pretrained("base", lora_rank=2, lora_alpha=8, lora_targets=["q_proj", "v_proj"])
    assert_same_function(ChunkedLMModule.load_from_checkpoint(path, model=model).model, whole)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_training_goes_on_from_our_adapter_folder(lora_rank, monkeypatch, tmp_path):
    first = fit(load_pretrained("base", lora_rank=2), SavePretrained("adapter", merge_lora=False)).model
    assert not list(Path("adapter").glob("model*"))
    monkeypatch.chdir("checkpoints")
    model = load_pretrained("../adapter", lora_rank=lora_rank)
    assert_same_function(model, first)
    assert all(("lora_" in name) == parameter.requires_grad for name, parameter in model.named_parameters())
    fit(model, SavePretrained("merged"), SavePretrained("../adapter", merge_lora=False))
    assert not torch.allclose(logits(model), logits(first), atol=0.01)
    assert_same_function("merged", model)
    assert_same_function("../adapter", model)
    with pytest.raises(ValueError, match="adapter of rank 2, which lora_rank=4 cannot change"):
        load_pretrained("../adapter", lora_rank=4)


@pytest.mark.parametrize("trained", [["lm_head"], ["embed_tokens"]])
def test_a_layer_that_trains_apart_from_its_tied_twin_is_saved_apart(trained):
    model = fit(load_pretrained("base", lora_rank=2, modules_to_save=trained), SavePretrained("merged")).model
    assert_same_function("merged", model)


@pytest.mark.filterwarnings("error::FutureWarning:lit_chunkce")
def test_options_reach_transformers_and_peft(monkeypatch):
    load, seen = transformers.AutoModelForCausalLM.from_pretrained, {}
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda name, **options: seen.update(options) or load(name, **options),
    )
    model = load_pretrained(
        "base", lora_rank=2, revision="v2", attn_implementation="eager", gradient_checkpointing=True,
        model_options={"attention_dropout": 0.25}, lora_options={"use_rslora": True},
    )  # fmt: skip
    assert seen["revision"] == model.active_peft_config.revision == model.tokenizer_options["revision"] == "v2"
    assert (model.config._attn_implementation, model.config.attention_dropout) == ("eager", 0.25)
    assert model.active_peft_config.use_rslora
    assert model.is_activation_checkpointing
    with pytest.raises(OSError, match="no/such/folder"):
        load_pretrained("./no/such/folder")
    with pytest.raises(ValueError, match="Give lora_rank too"):
        load_pretrained("base", modules_to_save=["lm_head"])


def test_no_kernel_comes_from_the_hub_unless_asked():
    edit_config("base", attn_implementation="kernels-community/flash-attn2")
    model = load_pretrained("base")
    assert (model.use_kernels, model.config._attn_implementation) == (False, "sdpa")
    assert not any("forward" in vars(layer) for layer in model.eval().train().modules())


def test_a_4_bit_layer_computes_in_the_precision_of_the_run():
    pytest.importorskip("bitsandbytes")
    tiny_llama(hidden_size=64, intermediate_size=64).save_pretrained("wide")
    model = load_pretrained("wide", lora_rank=2, load_in_4bit=True)
    for precision, dtype in {"bf16-mixed": torch.bfloat16, "32-true": torch.float32}.items():
        fit(model, precision=precision, limit_val_batches=0)
        assert {layer.compute_dtype for layer in model.modules() if hasattr(layer, "quant_state")} == {dtype}


def test_on_the_meta_device_the_config_is_enough():
    Path("base/model.safetensors").unlink()
    with torch.device("meta"):
        model = load_pretrained("base", lora_rank=2, dtype="bfloat16", attn_implementation="eager")
    assert all(parameter.is_meta for parameter in model.parameters())
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")


def test_qlora_trains_resumes_and_merges():
    pytest.importorskip("bitsandbytes")
    tiny_llama(hidden_size=64, intermediate_size=64).save_pretrained("wide")
    fit(load_pretrained("wide", lora_rank=2, load_in_4bit=True))
    path = "checkpoints/epoch=0-step=2.ckpt"
    assert all("lora_" in key for key in torch.load(path)["state_dict"])
    model = load_pretrained("wide", lora_rank=2, load_in_4bit=True)
    fit(model, SavePretrained("merged"), checkpoint=path, max_epochs=2)
    assert model.is_loaded_in_4bit
    assert_same_function("merged", model.train())


@pytest.mark.parametrize(
    ("package", "options"), [("transformers", {}), ("peft", {"lora_rank": 2}), ("bitsandbytes", {"load_in_4bit": True})]
)
def test_a_missing_package_is_named(monkeypatch, package, options):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"pip install {package}$"):
        load_pretrained("base", **options)


class BestAtFirst(ChunkedLMModule):
    def on_validation_epoch_end(self):
        self.log("score", float(self.global_step))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_best_or_the_last_weights_also_after_a_resume(lora_rank, capsys):
    def run(folder, **options):
        torch.manual_seed(0)
        savers = [SavePretrained("last"), SavePretrained("best", weights="best")]
        model = load_pretrained("base", lora_rank=lora_rank)
        return fit(
            model, RunSummary(), *savers, ModelCheckpoint(folder, monitor="score"), module=BestAtFirst, **options
        )

    at_first = run("first", max_epochs=1)
    shutil.rmtree("best")
    capsys.readouterr()
    at_last = run("second", max_epochs=3, checkpoint="first/epoch=0-step=2.ckpt")
    assert_same_function("best", at_first.model)
    assert_same_function("last", at_last.model)
    assert not torch.allclose(logits("best"), logits("last"), atol=0.01)
    printed = capsys.readouterr().out
    assert (
        "first/epoch=0-step=2.ckpt\n  It has the best score, 2. The last weights, which the table describes, have 6."
        in printed
    )
    assert "Model: last\n  It holds the last weights, of step 6. " in printed
    assert "Model: best\n  It holds the best weights, of step 2 (score 2)." in printed


@pytest.mark.parametrize("tied", [True, False])
def test_the_built_in_gpt_is_saved_as_a_transformers_model(tied):
    model = GPT(37, 16, 2, 2, tied)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    assert_same_function(fit(model, SavePretrained("saved")).model, "saved")


@pytest.mark.parametrize("merge_lora", [True, False])
def test_the_saved_model_stops_where_the_data_does(merge_lora):
    data = LightningDataModule.from_datasets(torch.utils.data.TensorDataset(IDS, IDS))
    data.stop_token_ids, model = [30, 2], load_pretrained("base", lora_rank=2)
    trainer(callbacks=[SavePretrained("saved", merge_lora)], limit_val_batches=0).fit(ChunkedLMModule(model), data)
    assert load_pretrained("saved").generation_config.eos_token_id == [30, 2]
    assert model.generation_config.eos_token_id == 2


def test_what_cannot_be_saved_is_refused_before_training():
    Path("file").touch()
    shutil.copytree("base", "whole")
    load_pretrained("base", lora_rank=2).save_pretrained("adapter")
    for model, saver, message in [
        (Plain(), SavePretrained(), "is a Hugging Face model"),
        (load_pretrained("base"), SavePretrained("file"), "is a file"),
        (load_pretrained("base"), SavePretrained("adapter"), "it holds an adapter"),
        (load_pretrained("base", lora_rank=2), SavePretrained("base"), "it holds the base"),
        (load_pretrained("base", lora_rank=2), SavePretrained("whole", merge_lora=False), "it holds a whole model"),
        (load_pretrained("base"), SavePretrained(weights="best"), "needs a ModelCheckpoint with a monitor"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(model, saver)
    with pytest.raises(ValueError, match="weights"):
        SavePretrained(weights="first")


def test_a_failed_save_leaves_the_folder_as_it_was(monkeypatch):
    before = {file.name: file.read_bytes() for file in Path("base").iterdir()}
    monkeypatch.setattr("lit_chunkce.pretrained.export.flush_to_disk", lambda file: Path("/dev/full").write_bytes(b"x"))
    with pytest.raises(OSError, match="No space"):
        fit(load_pretrained("base"), SavePretrained("base"))
    assert {file.name: file.read_bytes() for file in Path("base").iterdir()} == before


def test_the_summary_prints_names_as_text(capsys):
    types = ["wiki[en] [/x]", "all", "two\nlines\x1b[0m"]
    batch = make_batch(rows=3) | {"type_ids": torch.arange(3)}
    trainer(callbacks=[RunSummary()]).fit(ChunkedLMModule(Plain(), types=types), loader([batch]), loader([batch]))
    rows = [line[:-36].rstrip() for line in capsys.readouterr().out.splitlines()[2:6]]
    assert sorted(rows) == sorted(["wiki[en] [/x]", "'all'", r"'two\nlines\x1b[0m'", "all"])
