"""``load_pretrained(name, context_length=, rope=)``, against models that plain transformers makes."""
# ruff: noqa: F811  (the fixtures are imported)

import json
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from lit_chunkce import ChunkedLMModule, SavePretrained, TextDataModule, load_pretrained
from tests.commands import TEXTS, _cache, in_process, pretrained  # noqa: F401
from tests.toys import loader, trainer

IDS = torch.randint(37, (1, 64), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": 37, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "max_position_embeddings": 16, "initializer_range": 0.3, "pad_token_id": None,
    "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
PLAIN = {"rope_type": "default", "rope_theta": 50.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 4.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
plain_load = transformers.AutoModelForCausalLM.from_pretrained


def save(kind="llama", rope=PLAIN, **options):
    given = {"rope_parameters": json.loads(json.dumps(rope))} if rope else {}
    config = transformers.AutoConfig.for_model(kind, **SIZES | given | options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def fit(model, *callbacks, checkpoint=None, batch=None, **options):
    runner = trainer(callbacks=list(callbacks), enable_checkpointing=True, **options)
    module = ChunkedLMModule(model, learning_rate=0.02, schedule="constant")
    runner.fit(module, loader([batch or {"input_ids": IDS}]), ckpt_path=checkpoint)


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        (None, YARN),
        ("yarn", YARN),
        ("linear", LINEAR),
        ("llama3", LLAMA3),
        ("none", PLAIN),
        ({"rope_theta": 900.0}, PLAIN | {"rope_theta": 900.0}),
        ({"beta_fast": 2.0}, YARN | {"beta_fast": 2.0}),
        ({"type": "linear", "factor": 8.0}, LINEAR | {"factor": 8.0}),
        ({"original_max_position_embeddings": 8}, YARN | {"original_max_position_embeddings": 8, "factor": 8.0}),
    ],
)
def test_the_scaling_is_that_of_transformers(rope, expected):
    save()
    model = load_pretrained("base", context_length=64, rope=rope)
    assert (model.config.rope_parameters, model.config.max_position_embeddings) == (expected, 64)
    assert torch.equal(logits(model), logits(plain_load("base", rope_parameters=dict(expected))))
    assert torch.equal(logits(model), logits(plain_load("base"))) == (rope == "none")


def test_a_factor_alone_gives_the_length_and_enough_context_changes_nothing():
    save()
    assert load_pretrained("base", rope={"rope_type": "yarn", "factor": 4.0}).config.max_position_embeddings == 64
    config = load_pretrained("base", context_length=8).config
    assert (config.rope_parameters, config.max_position_embeddings) == (PLAIN, 16)


@pytest.mark.parametrize(
    ("rope", "stated", "own"), [(LLAMA3, 256, 256), (YARN, 64, 64), (YARN, 16, 64), (LINEAR, 64, 64)]
)
def test_a_scaled_model_is_stretched_from_its_own_frequencies(rope, stated, own):
    save(rope=rope | {"rope_theta": 1e4}, max_position_embeddings=stated)
    before = plain_load("base").model.rotary_emb.inv_freq
    slowing = before / load_pretrained("base", context_length=2 * own).model.rotary_emb.inv_freq
    assert slowing[-1] == pytest.approx(2)
    assert ((slowing > 1 - 1e-6) & (slowing < 2 + 1e-6)).all()
    with pytest.raises(ValueError, match=f"trained with {rope['rope_type']} scaling.*Leave `rope` out"):
        load_pretrained("base", context_length=2 * own, rope="llama3" if rope is YARN else "yarn")


@pytest.mark.parametrize(("full", "expected"), [(PLAIN, YARN), (LINEAR, LINEAR | {"factor": 16.0})])
def test_sliding_layers_stay_as_they_are(full, expected):
    save("gemma3_text", {"full_attention": full, "sliding_attention": PLAIN}, **GEMMA)
    expected = {"full_attention": expected, "sliding_attention": PLAIN}
    model = load_pretrained("base", context_length=64)
    assert model.config.rope_parameters == expected
    assert torch.equal(logits(model), logits(plain_load("base", rope_parameters=expected)))
    by_kind = load_pretrained("base", context_length=64, rope={"sliding_attention": "linear"}).config.rope_parameters
    assert by_kind == {"full_attention": full, "sliding_attention": LINEAR}


@pytest.mark.parametrize(("kind", "more"), [("gpt_neox", {"partial_rotary_factor": 0.5}), ("mixtral", {})])
def test_partial_rotation_and_a_config_without_a_head_size(kind, more):
    save(kind, PLAIN | more)
    expected = plain_load("base", rope_parameters=YARN | more, **{} if more else {"head_dim": 16})
    assert torch.equal(logits(load_pretrained("base", context_length=64)), logits(expected))


def test_the_text_part_of_a_larger_model():
    text = SIZES | GEMMA | {"rope_parameters": {"full_attention": dict(PLAIN), "sliding_attention": dict(PLAIN)}}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 16})
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained("base")
    model = load_pretrained("base", context_length=64, lora_rank=2, lora_targets=["up_proj"])
    assert model.config.text_config.rope_parameters["full_attention"] == YARN
    fit(model, SavePretrained("merged"), SavePretrained("adapter", merge_lora=False))
    for opened in (plain_load("merged"), plain_load("adapter"), load_pretrained("adapter")):
        assert opened.config.text_config.max_position_embeddings == 64
        assert_close(logits(opened), logits(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "stored", "given", "message"),
    [
        ("gpt2", {"rope": None}, {}, "learned positions"),
        ("falcon", {"alibi": True}, {}, "no RoPE"),
        ("phi3", {}, {}, "phi3 does not take"),
        ("llama", {"rope": LINEAR | {"rope_type": "dynamic"}}, {"context_length": 128}, "cannot be stretched"),
        ("llama", {}, {"context_length": 0}, "context_length must be"),
        ("llama", {}, {"rope": "ntk"}, "rope must be one of"),
        ("llama", {}, {"rope": "linear", "context_length": None}, "Give context_length too"),
        ("llama", {}, {"rope": {"rope_type": "linear", "beta_fast": 2}}, "'beta_fast', which linear"),
        ("llama", {}, {"rope": {"factor": 0.5}}, "factor"),
        ("llama", {}, {"model_options": {"rope_scaling": LINEAR}}, "only one of the two"),
    ],
)
def test_refusals(kind, stored, given, message):
    save(kind, **stored)
    with pytest.raises(ValueError, match=message):
        load_pretrained("base", **{"context_length": 64} | given)


@pytest.mark.parametrize("rope", ["yarn", "none"])
def test_checkpoints_exports_and_adapters_keep_the_context(rope):
    save()
    model = load_pretrained("base", context_length=64, rope=rope, lora_rank=2)
    fit(model, SavePretrained("merged"), SavePretrained("adapter", merge_lora=False))
    options = json.loads(Path("adapter/lit_chunkce.json").read_text())["model_options"]
    for opened in (
        plain_load("merged"),
        load_pretrained("merged", context_length=64, rope=rope),  # is not scaled twice
        plain_load("adapter"),
        peft.AutoPeftModelForCausalLM.from_pretrained("adapter"),
        load_pretrained("adapter", context_length=64),
        peft.PeftModel.from_pretrained(plain_load("base", **options), "adapter"),
    ):
        assert opened.config.max_position_embeddings == 64
        assert_close(logits(opened), logits(model), rtol=1e-4, atol=1e-4)
    Path("adapter").rename("moved")
    assert_close(logits(load_pretrained("moved")), logits(model), rtol=1e-4, atol=1e-4)
    with pytest.raises(OSError, match="adapter/linked_base"):  # and never on the unscaled base
        plain_load("moved", local_files_only=True)
    further = load_pretrained("moved", context_length=128).config.rope_parameters
    assert further["factor"] == (8 if rope == "yarn" else 2)
    with pytest.raises(ValueError, match=r"This checkpoint is of another model: .*rope"):
        fit(load_pretrained("base", context_length=128, lora_rank=2), checkpoint="checkpoints/epoch=0-step=1.ckpt")


def test_the_config_from_the_data_to_an_export(in_process, pretrained):
    stored = json.loads(Path("tiny/config.json").read_text())
    Path("tiny/config.json").write_text(json.dumps(stored | {"max_position_embeddings": 16}))
    flags = ["--model.model.context_length=64", "--data.seq_len=64", "--trainer.max_steps=2"]
    in_process("fit", "--config=extend", *pretrained, *flags, "--model.model.rope={beta_fast: 2}")
    (checkpoint,) = Path("runs/extend/version_0/checkpoints").glob("*.ckpt")
    in_process("export", "--ckpt_path", checkpoint, "--directory=exported")
    for folder in ("runs/extend/version_0/pretrained", "exported"):
        assert plain_load(folder).config.rope_parameters == YARN | {"rope_theta": 1e4, "beta_fast": 2}
        assert transformers.AutoTokenizer.from_pretrained(folder).model_max_length == 64
    assert torch.equal(logits(ChunkedLMModule.load_from_checkpoint(checkpoint).model), logits(plain_load("exported")))


def test_only_a_document_beyond_the_context_gets_the_warning(pretrained):
    save(vocab_size=300)

    def lay_out(texts, **options):
        data = TextDataModule({"a": [{"text": text} for text in texts]}, tokenizer="tiny", seq_len=64, val_fraction=0)
        trainer(max_steps=1).fit(ChunkedLMModule(load_pretrained("base", **options)), data)

    with pytest.warns(UserWarning, match=r"longer than the 16 tokens.*context_length"):
        lay_out(TEXTS)
    with pytest.warns(UserWarning, match=r"longer than the 16 tokens.*context_length"):
        fit(plain_load("base"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*context_length")
        lay_out(["short", "texts"])
        lay_out(TEXTS, context_length=64)
        fit(plain_load("base"), batch={"input_ids": IDS, "position_ids": torch.arange(64)[None] % 16})
