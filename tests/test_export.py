"""What goes into a fine-tune and what comes out: load_pretrained, LoRA checkpoints and SavePretrained."""

import json
import os
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch.testing import assert_close

from lit_chunkce import GPT, ChunkedLMModule, RunSummary, SavePretrained, load_pretrained
from lit_chunkce.pretrained.export import write_pretrained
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
    model = load_pretrained("base", lora_rank=2, modules_to_save=["norm"])
    model.get_input_embeddings().weight.data[0] = 0
    trained = fit(model)
    path = "checkpoints/epoch=0-step=2.ckpt"
    frozen = [key for key in torch.load(path)["state_dict"] if "lora_" not in key and "modules_to_save" not in key]
    assert [key.split(".")[-2] for key in frozen] == ["embed_tokens", "lm_head"]  # one tensor under two names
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
    fit(model, SavePretrained("merged"), SavePretrained("../adapter", merge_lora=False, overwrite=True))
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
    data = LightningDataModule.from_datasets(torch.utils.data.StackDataset(input_ids=IDS))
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
        (load_pretrained("base"), SavePretrained("whole"), "it holds another model.*overwrite=true"),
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
        fit(load_pretrained("base"), SavePretrained("base", overwrite=True))
    assert {file.name: file.read_bytes() for file in Path("base").iterdir()} == before


def test_a_second_run_keeps_the_first_ones_model_unless_told_to_replace_it():
    first, second = (fit(load_pretrained("base", lora_rank=rank), SavePretrained()).model for rank in (0, 2))
    assert_same_function("pretrained", first)
    assert_same_function("pretrained-v1", second)
    tiny_llama().save_pretrained("sharded", max_shard_size=2000)
    for name in ("chat_template.jinja", "notes.txt"):
        Path("sharded", name).write_text("of the earlier model")
    assert_same_function(fit(load_pretrained("base"), SavePretrained("sharded", overwrite=True)).model, "sharded")
    assert set(os.listdir("sharded")) == {*os.listdir("pretrained"), "notes.txt"}


def test_weights_that_are_not_finite_are_not_exported():
    model = load_pretrained("base", lora_rank=2)
    next(weight for name, weight in model.named_parameters() if "lora_A" in name).data[0, 0] = torch.inf
    for merge_lora in (True, False):
        with pytest.raises(ValueError, match=r"q_proj.* is not finite"):
            write_pretrained(model, Path("out"), {"id": ""}, merge_lora, in_place=False)
    assert os.listdir() == ["base"]


def test_lora_on_a_base_that_lacks_its_head():
    edit_config("base", tie_word_embeddings=False)
    with pytest.raises(ValueError, match=r"lacks lm_head.weight.*modules_to_save=\['lm_head'\]"):
        load_pretrained("base", lora_rank=2)
    model = load_pretrained("base", lora_rank=2, modules_to_save=["lm_head"])
    assert_same_function(fit(model, SavePretrained("merged")).model, "merged")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_rope_scaling_as_model_cards_give_it_reaches_the_adapters_too(key):
    edit_config("base", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    expected = transformers.AutoModelForCausalLM.from_pretrained("base", rope_parameters=YARN | {"rope_theta": 50.0})
    assert not torch.allclose(logits(expected), logits("base"), atol=0.01)
    model = load_pretrained("base", lora_rank=2, model_options={key: {"type": "yarn", "factor": 4.0} | YARN})
    assert_same_function(model, expected)
    fit(model, SavePretrained("merged"), SavePretrained("adapter", merge_lora=False))
    assert_same_function("merged", model)
    assert_same_function(load_pretrained("adapter"), model)


def test_rope_scaling_is_for_the_layers_that_see_the_whole_context():
    transformers.Gemma3TextConfig(num_hidden_layers=6).save_pretrained("gemma")
    with torch.device("meta"):
        rope = load_pretrained("gemma", model_options={"rope_scaling": YARN}).config.rope_parameters
    assert rope["full_attention"] == YARN | {"rope_theta": 1e6}
    assert rope["sliding_attention"] == {"rope_type": "default", "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"lora_alpha": 7}, "lora_alpha was 4 and is 7"),
        ({"lora_rank": 3}, "r was 2 and is 3"),
        ({"lora_options": {"use_rslora": True}}, "use_rslora was False and is True"),
        ({"model_options": {"rope_scaling": YARN}}, "rope_type was 'default' and is 'yarn'"),
        ({"model_options": {"rms_norm_eps": 0.1}}, "rms_norm_eps was 1e-06 and is 0.1"),
    ],
)
def test_a_checkpoint_is_not_loaded_with_other_settings(other, named):
    trained, path = fit(load_pretrained("base", lora_rank=2)), "checkpoints/epoch=0-step=2.ckpt"
    with pytest.raises(ValueError, match=named):
        ChunkedLMModule.load_from_checkpoint(path, model=load_pretrained("base", **{"lora_rank": 2} | other))
    with pytest.raises(ValueError, match=named):
        fit(load_pretrained("base", **{"lora_rank": 2} | other), checkpoint=path, max_epochs=2)
    shutil.move("base", "moved")
    same = load_pretrained("moved", lora_rank=2, lora_dropout=0.1, attn_implementation="eager")
    assert_same_function(ChunkedLMModule.load_from_checkpoint(path, model=same).model, trained.model)


def test_models_whose_weights_have_the_same_shapes_are_told_apart():
    def own(alpha):
        base = transformers.AutoModelForCausalLM.from_pretrained("base")
        return peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=alpha))

    tiny_llama(tie_word_embeddings=True).save_pretrained("other")
    for trained, other, named in [
        (GPT(37, 16, heads=2), GPT(37, 16, heads=4), "heads was 2 and is 4"),
        (own(8), own(16), "lora_alpha was 8 and is 16"),
        (load_pretrained("base"), load_pretrained("other"), "the base was .*base' and is .*other'"),
    ]:
        fit(trained, ModelCheckpoint("saved", "one", enable_version_counter=False))
        with pytest.raises(ValueError, match=named):
            ChunkedLMModule.load_from_checkpoint("saved/one.ckpt", model=other)


@pytest.mark.parametrize(
    "options", [{"init_lora_weights": "pissa_niter_4"}, {"init_lora_weights": "olora", "use_rslora": True}]
)
def test_adapters_that_change_their_base(options):
    def made(seed):
        torch.manual_seed(seed)
        return load_pretrained("base", lora_rank=2, lora_options=options)

    unbroken, path = fit(made(0), max_epochs=2).model, "checkpoints/epoch=0-step=2.ckpt"
    fit(made(0))
    savers = [SavePretrained("merged"), SavePretrained("adapter", merge_lora=False)]
    for found in (fit(made(1), *savers, checkpoint=path, max_epochs=2).model, "merged", "adapter"):
        assert_same_function(found, unbroken)
    assert_same_function(load_pretrained("adapter"), unbroken)


@pytest.mark.parametrize("tied", [True, False])
def test_a_lora_learns_a_stop_token_whose_row_was_never_trained(tied):
    base = tiny_llama(tie_word_embeddings=tied)
    base.lm_head.weight.data[30:] = base.lm_head.weight.data[30:].mean(0)  # as for tokens that pretraining never saw
    base.save_pretrained("base")
    rows = torch.tensor([[5, 6, 7, 30, 8], [9, 4, 7, 30, 8]])
    data = LightningDataModule.from_datasets(torch.utils.data.StackDataset(input_ids=rows), batch_size=2)
    data.stop_token_ids, model = [30], load_pretrained("base", lora_rank=2)
    savers = [SavePretrained("merged"), SavePretrained("adapter", merge_lora=False), ModelCheckpoint("saved", "one")]
    runner = trainer(callbacks=savers, limit_val_batches=0, max_epochs=30, enable_checkpointing=True)
    runner.fit(ChunkedLMModule(model, learning_rate=0.03, schedule="constant"), data)
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert merged(rows).logits.softmax(-1)[:, 2, 30].min() > 0.95  # seven equal rows would allow 1/7
    assert (merged.lm_head.weight != base.lm_head.weight).any(1).nonzero().flatten().tolist() == [30]
    loaded = ChunkedLMModule.load_from_checkpoint("saved/one.ckpt", model=load_pretrained("base", lora_rank=2)).model
    for found in (merged, "adapter", load_pretrained("adapter"), loaded):
        assert_same_function(found, model)
    assert all("lora_" in key for key in load_file("adapter/adapter_model.safetensors"))


def test_an_export_has_all_of_a_base_that_is_more_than_a_language_model():
    text = {
        "vocab_size": 37, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 8, "layer_types": ["full_attention"], "initializer_range": 0.3,
    }  # fmt: skip
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    kind = transformers.Qwen3_5ForConditionalGeneration
    published = kind(transformers.Qwen3_5Config(text_config=text, vision_config=vision))
    published.save_pretrained("qwen", state_dict=published.state_dict() | {"mtp.fc.weight": torch.randn(16, 32)})
    Path("qwen/preprocessor_config.json").write_text('{"patch_size": 16}')
    model = load_pretrained("qwen", lora_rank=2, model_options={"rope_scaling": YARN})
    assert model.config.rope_parameters["rope_type"] == "yarn"
    fit(model, SavePretrained("merged"), SavePretrained("adapter", merge_lora=False))

    before, after = load_file("qwen/model.safetensors"), load_file("merged/model.safetensors")
    assert after.keys() == before.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key for key in before if "language_model" in key and key.endswith("_proj.weight")}
    assert Path("merged/preprocessor_config.json").read_text() == '{"patch_size": 16}'
    scaled = kind.from_pretrained("qwen", text_config={"rope_parameters": model.config.rope_parameters})
    adapted = peft.PeftModel.from_pretrained(scaled, "adapter")
    for found in (
        kind.from_pretrained("merged"),
        "merged",
        adapted,
        kind.from_pretrained("adapter"),
        load_pretrained("adapter"),
    ):
        assert_same_function(found, model)


def test_old_files_masks_and_unprefixed_names_stay_out_of_an_export():
    config = transformers.GPT2Config(vocab_size=37, n_positions=16, n_embd=8, n_layer=1, n_head=1)
    inner = transformers.GPT2Model(config)
    inner.save_pretrained("gpt", state_dict=inner.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 16, 16)})
    assert_same_function(fit(load_pretrained("gpt"), SavePretrained("saved")).model, "saved")
    assert all(key.startswith("transformer.") for key in load_file("saved/model.safetensors"))


def test_the_summary_prints_names_as_text(capsys):
    types = ["wiki[en] [/x]", "all", "two\nlines\x1b[0m"]
    batch = make_batch(rows=3) | {"type_ids": torch.arange(3)}
    trainer(callbacks=[RunSummary()]).fit(ChunkedLMModule(Plain(), types=types), loader([batch]), loader([batch]))
    rows = [line[:-36].rstrip() for line in capsys.readouterr().out.splitlines()[2:6]]
    assert sorted(rows) == sorted(["wiki[en] [/x]", "'all'", r"'two\nlines\x1b[0m'", "all"])
