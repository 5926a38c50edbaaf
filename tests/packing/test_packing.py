"""A packed row against its documents alone, through the unchunked model."""

import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lit_chunkce as lc
from benchmarks import packed_architectures
from benchmarks.measure import peak_bytes
from lit_chunkce.documents import Documents
from lit_chunkce.packing.plan import Observer, Plan
from lit_chunkce.packing.running import Step
from lit_chunkce.packing.split import Groups
from tests import toys
from tests.backbone.models import ROWS, VOCAB, LitGPT, Sizes, documents, logits_of, loss_alone, packed, tiny
from tests.toys import gradients

APART = "a row of its own"
CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def packed_loss(model, batch, **options):
    return lc.ChunkedLMModule(model, **options).chunked_loss(batch).loss


def check_against_alone(model, rows=ROWS, width=26, plain=None, **options):
    """Returns how often the user was told that the documents run apart."""
    batch, plain = packed(rows, width), plain or copy.deepcopy(model)
    expected = gradients(plain, loss_alone(plain, documents(batch, rows)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(gradients(model, packed_loss(model, batch, **options)), expected, **CLOSE)
    return sum(APART in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}), ("llama", {"attention": "eager"}), ("mistral", {}), ("gemma2", {}), ("gpt_oss", {}),
        ("gpt2", {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}),
        ("llama4_text", {"attn_temperature_tuning": False}),
    ],
)  # fmt: skip
def test_windows_softcap_sinks_and_chunks_keep_their_meaning(model_type, options):
    assert check_against_alone(tiny(model_type, **options)) == 0


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gpt_oss", "llama4_text"])
def test_documents_longer_than_a_tile(model_type):
    check_against_alone(tiny(model_type), [[300, 7]], 310)


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_text", "qwen3_next", "bloom"])
def test_convolutions_recurrences_and_alibi_run_apart_and_say_so_once(model_type):
    assert check_against_alone(tiny(model_type)) == 1


def test_a_leak_is_found_behind_weights_that_are_still_zero():
    model = tiny("lfm2")
    weight = model.model.layers[0].conv.out_proj.weight
    nn.init.zeros_(weight)
    with pytest.warns(UserWarning, match=APART):
        packed_loss(model, packed())
    nn.init.normal_(weight)
    check_against_alone(model)


def test_a_look_at_the_previous_id_is_found():
    class Bigrams(toys.Plain):
        def hidden(self, idx):
            return self.embedding((idx + F.pad(idx, (1, -1))) % self.embedding.num_embeddings)

    assert check_against_alone(Bigrams(head=nn.Linear(8, VOCAB))) == 1


def test_no_label_crosses_from_one_document_to_the_next():
    model, batch = tiny("llama"), packed([[9, 3, 14]])
    expected = loss_alone(model, [(ids[:, :-1], ids[:, 1:]) for ids, _ in documents(batch, [[9, 3, 14]])])
    del batch["shift_labels"]
    assert_close(packed_loss(model, batch), expected)
    assert_close(packed_loss(model, batch | {"labels": batch["input_ids"]}), expected)


def test_a_scale_by_the_place_in_the_row_is_found_before_it_has_an_effect():
    model = tiny("llama4_text", floor_scale=24, no_rope_layers=[1, 0], attn_scale=2.0)
    assert check_against_alone(model, [[20, 15]], 35) == 1


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
@pytest.mark.parametrize("checkpointing", ["transformers", "reentrant", "chunk_backbone"])
def test_backward_recomputes_the_same_attention(model_type, checkpointing):
    model = tiny(model_type)
    plain = copy.deepcopy(model)
    if checkpointing != "chunk_backbone":
        model.activation_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    check_against_alone(model, plain=plain, chunk_backbone=checkpointing == "chunk_backbone" and {"chunk_size": 8})


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2", "gpt2"])
@pytest.mark.parametrize("rows", [[[100, 600, 37]], [[741]]])
def test_no_sequence_by_sequence_array(model_type, rows):
    model, batch = tiny(model_type), packed(rows, 741)
    with Sizes() as sizes:
        packed_loss(model, batch).backward()
    assert [shape for shape in sizes.shapes if sum(size >= 600 for size in shape) > 1] == []


def test_several_documents_and_a_little_padding_take_the_memory_of_one():
    module = lc.ChunkedLMModule(tiny("llama"))
    several, one = packed([[700, 1000, 345]], 2048), {"input_ids": torch.randint(VOCAB, (1, 2048))}
    module.chunked_loss(packed())
    peaks = [peak_bytes(lambda batch=batch: module.chunked_loss(batch).loss.backward()) for batch in (several, one)]
    assert peaks[0] < 1.1 * peaks[1]


def test_long_padded_rows_need_no_mask_either():
    model, ids = tiny("llama", num_hidden_layers=1), torch.randint(VOCAB, (2, 2048))
    mask = torch.ones_like(ids)
    mask[0, :9] = mask[1, 2000:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[0, 9] = -100
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    expected = gradients(model, model(**batch).loss)
    with Sizes() as sizes:
        assert_close(gradients(model, packed_loss(model, batch)), expected, **CLOSE)
    assert [shape for shape in sizes.shapes if sum(size >= 2000 for size in shape) > 1] == []


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_next"])
@pytest.mark.parametrize("with_mask", [False, True])
def test_padding_changes_nothing_the_routers_loss_included(model_type, with_mask):
    model = tiny(model_type, output_router_logits=True, router_aux_loss_coef=1.0)
    batch, rows = packed([[4, 6]], 200), [[4, 6]]
    if with_mask:
        batch["attention_mask"] = (batch["shift_labels"] != -100).long()
    pairs = documents(batch, rows)
    routers = [torch.cat(layer) for layer in zip(*(model(ids).router_logits for ids, _ in pairs), strict=True)]
    balance = __import__(type(model).__module__, fromlist=["_"]).load_balancing_loss_func(tuple(routers), 4, 2)
    expected = gradients(model, loss_alone(model, pairs) + balance)
    assert_close(gradients(model, packed_loss(model, batch)), expected, **CLOSE)
    batch["shift_labels"].fill_(-100)
    assert packed_loss(model, batch).isfinite()


def varlen_reference(q, k, v, offsets, window=-1, scale=None):
    """What a variable-length kernel computes, with a mask: so another document's NaN would cross."""
    number = torch.bucketize(torch.arange(len(q)), offsets, right=True)
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    visible = (number[:, None] == number) & (distance >= 0) & ((distance <= window) | (window < 0))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize(("model_type", "version"), [("llama", 2), ("mistral", 2), ("llama", 3), ("mistral", 4)])
def test_flash_attention_gets_its_lengths_at_batch_size_two(model_type, version, monkeypatch):
    from transformers import modeling_flash_attention_utils as flash

    seen = []

    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size=(-1, -1)
    ):
        seen.append((cu_seqlens_q.tolist(), max_seqlen_q))
        return varlen_reference(q, k, v, cu_seqlens_q, window_size[0], softmax_scale)

    def dense(q, k, v, softmax_scale, causal, window_size=(-1, -1)):
        offsets = torch.arange(len(q) + 1) * q.shape[1]
        return varlen_reference(*(x.flatten(0, 1) for x in (q, k, v)), offsets, window_size[0], softmax_scale).view_as(
            q
        )

    kernels = ((dense, varlen, None, None, None), (flash._lazy_define_process_function(varlen), dict))
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: kernels)
    model = tiny(model_type)
    plain = copy.deepcopy(model)
    model.config._attn_implementation = f"flash_attention_{version}"
    assert check_against_alone(model, plain=plain) == 0
    assert seen[-1] == ([0, 9, 12, 26, 31, 42, 52], 14)


def test_flex_attention_gets_a_block_mask_of_the_documents(monkeypatch):
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    model = tiny("mistral")
    plain = copy.deepcopy(model)
    monkeypatch.setitem(masks._global_mapping, "flex_attention", masks["eager"])  # flex has no backward on the CPU
    monkeypatch.setitem(functions._global_mapping, "flex_attention", functions["sdpa"])
    model.config._attn_implementation = "flex_attention"
    assert check_against_alone(model, plain=plain) == 0


class Nano(LitGPT):
    def forward(self, idx, targets=None):
        logits = self.lm_head(self.hidden(idx) if targets is not None else self.hidden(idx)[:, -1:])
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Flat(LitGPT):
    def forward(self, idx):
        return self.lm_head(self.hidden(idx).flatten(0, 1))


@pytest.mark.parametrize(("kind", "options"), [(LitGPT, {}), (Nano, {"label_argument": "targets"}), (Flat, {})])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_plain_models_that_know_no_positions(kind, options, is_chunked):
    model, plain = kind(), LitGPT()
    plain.load_state_dict(model.state_dict())
    model = lc.chunk_head(model, **options) if is_chunked else model
    assert check_against_alone(model, [[40, 2, 3, 15], [3, 2, 40]], 60, plain=plain, **options) == 1


def test_the_built_in_gpt_keeps_its_rows():
    assert check_against_alone(lc.GPT(VOCAB, 16)) == 0


def test_the_gpt_is_one_graph_without_positions():
    model, ids = lc.GPT(VOCAB, 16, layers=1), packed()["input_ids"]
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(ids), model(ids, torch.arange(26)[None]))


@pytest.mark.parametrize("make", [lambda: tiny("llama"), lambda: tiny("lfm2"), LitGPT])
def test_log_probabilities_logits_and_a_teacher(make):
    module, teacher, batch = lc.ChunkedLMModule(make()), make(), packed()
    pairs, counts = documents(batch), batch["shift_labels"] != -100
    logits, taught = (torch.cat([logits_of(model, ids)[0] for ids, _ in pairs]) for model in (module.model, teacher))
    assert_close(torch.cat(list(module.logit_chunks(batch, 8)), 1)[counts], logits, **CLOSE)
    assert_close(
        module.token_logprobs(batch)[counts], -F.cross_entropy(logits, batch["shift_labels"][counts], reduction="none")
    )
    divergence = F.kl_div(logits.log_softmax(1), taught.softmax(1), reduction="batchmean")
    assert_close(module.chunked_loss(batch, teacher=teacher).loss, divergence)


def test_dropout_that_ignores_eval_mode_is_no_leak(recwarn):
    model = lc.GPT(VOCAB, 16)
    model.norm.register_forward_hook(lambda _, __, output: F.dropout(output, 0.5))
    torch.manual_seed(1)
    found = packed_loss(model, packed())
    torch.manual_seed(1)
    batch = packed()
    logits = model(batch["input_ids"], batch["position_ids"])
    assert_close(found, F.cross_entropy(logits.transpose(1, 2), batch["shift_labels"]))
    assert [warning for warning in recwarn if APART in str(warning.message)] == []


def test_a_model_with_noise_runs_apart():
    model = LitGPT()
    plain = copy.deepcopy(model)
    noise = model.transformer.wte.register_forward_hook(lambda _, __, output: output + torch.randn_like(output))
    with noise, pytest.warns(UserWarning, match=APART):
        packed_loss(model, packed())
    check_against_alone(model, plain=plain)


class OwnMask(toys.Plain):
    """Right as it is, but only its author can know that."""

    def forward(self, idx, position_ids=None, targets=None):
        number = torch.zeros_like(idx) if position_ids is None else (position_ids == 0).cumsum(1)
        hidden = (number[:, :, None] == number[:, None]).tril().float() @ self.hidden(idx)
        logits = self.lm_head(hidden * hidden.topk(1).values)
        return logits if targets is None else (logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten()))


@pytest.mark.parametrize(("isolation", "splits"), [("auto", 1), ("model", 0)])
def test_a_model_with_a_mask_of_its_own_keeps_its_rows_if_its_author_says_so(isolation, splits):
    model = OwnMask(head=nn.Linear(8, VOCAB))
    model.embedding = nn.Embedding(VOCAB, 8)
    assert check_against_alone(model, label_argument="targets", document_isolation=isolation) == splits


def test_hidden_states_of_a_subclass():
    class Mine(lc.ChunkedLMModule):
        def __init__(self):
            super().__init__(head="net.lm_head")
            self.net, self.shapes = LitGPT(), []

        def hidden_states(self, batch):
            self.shapes.append(batch["input_ids"].shape)
            return self.net.hidden(batch["input_ids"])

    module, batch = Mine(), packed() | {"type_ids": torch.tensor([0, 1])}
    expected = gradients(module.net, loss_alone(module.net, documents(batch)))
    with pytest.warns(UserWarning, match=APART):
        assert_close(gradients(module.net, module.chunked_loss(batch).loss), expected, **CLOSE)
    assert module.shapes == [(5, 14)]


@pytest.mark.parametrize("make", [lambda: tiny("llama"), lambda: tiny("lfm2"), LitGPT])
def test_documents_can_be_allowed_to_see_each_other(make):
    model, batch = make(), packed()
    given = {"position_ids": batch["position_ids"], "attention_mask": torch.ones_like(batch["input_ids"])}
    logits = model(batch["input_ids"]) if isinstance(model, LitGPT) else model(batch["input_ids"], **given).logits
    expected = F.cross_entropy(logits.mT, batch["shift_labels"])
    assert_close(packed_loss(model, batch, attend_across_documents=True), expected)


@pytest.mark.parametrize("make", [lambda: tiny("llama"), lambda: tiny("lfm2"), LitGPT])
def test_own_loop_under_fabric(make):
    import lightning

    model, ids = make(), torch.randint(VOCAB, (1, 12))
    expected = gradients(model, loss_alone(model, [(part[:, :-1], part[:, 1:]) for part in ids.split([5, 7], 1)]))
    fabric = lightning.Fabric(accelerator="cpu")
    lc.ChunkedLMHook(chunk_backbone={"chunk_size": 4}).attach(fabric)
    wrapped = fabric.setup(model)
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.tensor([[*range(5), *range(7)]])}
    batch["type_ids"] = torch.tensor([0])
    with lc.separate_documents(wrapped, batch) as inputs:
        loss = wrapped(**inputs).loss
    model.zero_grad()
    fabric.backward(loss)
    assert_close({"loss": loss} | {name: p.grad for name, p in model.named_parameters()}, expected, **CLOSE)
    assert lc.backbone_info(wrapped).chunked


def test_a_mask_that_numbers_the_documents():
    model, batch = tiny("llama"), packed()
    expected = loss_alone(model, documents(batch))
    batch["attention_mask"] = (batch.pop("position_ids") == 0).cumsum(1) * (batch["shift_labels"] != -100)
    assert_close(packed_loss(model, batch), expected)


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_lora_and_autocast(model_type):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, batch = peft.get_peft_model(tiny(model_type), config), packed()
    check_against_alone(model)
    expected = loss_alone(model, documents(batch))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(packed_loss(copy.deepcopy(model), batch), expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_compiled(model_type):
    model, batch = tiny(model_type, num_hidden_layers=1), packed()
    expected = gradients(model, loss_alone(model, documents(batch)))
    compiled = torch.compile(model, backend="eager")
    packed_loss(compiled, {"input_ids": batch["input_ids"]})  # traced before it has met a packed row
    assert_close(gradients(model, packed_loss(compiled, batch)), expected, **CLOSE)


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_the_model_is_left_as_it_was(model_type):
    model, ids = tiny(model_type), torch.randint(3, VOCAB, (1, 5))
    config, generated = model.config.to_dict(), model.generate(ids, max_new_tokens=3)
    loss = packed_loss(model, packed())
    state = torch.get_rng_state()
    packed_loss(copy.deepcopy(model), packed())
    assert torch.equal(state, torch.get_rng_state())
    assert (model.config.to_dict(), model.config._attn_implementation, model.training) == (config, "sdpa", True)
    assert torch.equal(model.generate(ids, max_new_tokens=3), generated)
    loss.backward()


def test_the_analysis_leaves_an_observer_sound():
    class Observed(nn.Linear):
        def forward(self, x):
            self.largest.copy_(self.largest.maximum(x.detach().max()))
            return super().forward(x)

    model = LitGPT(lambda width: Observed(width, width))
    for block in model.transformer.h:
        block.mlp.largest = nn.Buffer(torch.zeros(()))
    packed_loss(model, packed())
    assert all(0 < buffer < 100 for buffer in model.buffers())


def test_threads_each_get_their_own_documents():
    module, results = lc.ChunkedLMModule(tiny("llama")), {}
    layouts = [[[4, 22]], [[13, 13]], [[26]], [[1, 2, 3, 20]]]
    expected = {i: loss_alone(module.model, documents(packed(rows), rows)) for i, rows in enumerate(layouts)}

    def work(index):
        results[index] = torch.stack([module.chunked_loss(packed(layouts[index])).loss for _ in range(5)]).mean()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close(results, expected)


def test_a_whole_run_on_packed_files_equals_one_on_padded_rows(tmp_path):
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([""], vocab_size=257, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save("tokenizer.json")
    records, model, trained = (
        [{"text": text} for text in ("one fish", "two", "red fish, blue")],
        tiny("lfm2", vocab_size=257),
        [],
    )
    for packing in (True, False):
        data = lc.TextDataModule(
            {"a": records}, tokenizer="tokenizer.json", seq_len=64, batch_size=3, packing=packing, val_fraction=0,
            cache_dir=tmp_path,
        )  # fmt: skip
        trained.append(lc.ChunkedLMModule(copy.deepcopy(model), **toys.SGD))
        toys.trainer(max_epochs=2, limit_val_batches=0).fit(trained[-1], data)
    assert_close(*(module.state_dict() for module in trained), **CLOSE)


@pytest.mark.parametrize(
    ("model_type", "class_name", "verdict"),
    [("deepseek_v3", "DeepseekV3ForCausalLM", "in place"), ("bert", "BertForMaskedLM", "in place"),
     ("roberta", "RobertaForCausalLM", "apart"), ("bart", "BartForConditionalGeneration", "refused"),
     ("cpmant", "CpmAntForCausalLM", "apart"), ("kolibri1_1", "Kolibri1_1ForCausalLM", "apart")],
)  # fmt: skip
def test_a_sample_of_the_sweep(model_type, class_name, verdict):
    assert packed_architectures.check(model_type, class_name, chunked=True)[0] == verdict


def test_groups_pad_little_and_are_few():
    lengths = torch.randint(1, 100, (300,)).square().tolist()
    plan, layout = Plan(sharing="padded"), Documents.of_lengths([lengths], sum(lengths), torch.device("cpu"))
    groups = Groups(nn.Identity(), plan, Step(plan, layout, None, is_trial=False), Observer())
    assert sum(rows * length for rows, length in map(groups.shape, range(len(groups)))) < 1.2 * sum(lengths)
    assert len(groups) < 30


def test_refusals():
    class Regularized(Nano):
        def hidden(self, idx):
            hidden = super().hidden(idx)
            self.penalty = hidden.square().mean()
            return hidden

    class AcrossRows(LitGPT):
        def hidden(self, idx):
            return super().hidden(idx).cumsum(0)

    class FixedLength(LitGPT):
        def hidden(self, idx):
            return super().hidden(idx.view(-1, 26))

    class WithImage(LitGPT):
        def forward(self, idx, image=None):
            return super().forward(idx)

    with pytest.raises(lc.UnsupportedModelError, match=r"a loss of its own.*attend_across_documents"):
        packed_loss(Regularized(), packed(), label_argument="targets")
    assert check_against_alone(AcrossRows(), [[5, 5, 5, 11]]) == 1
    with pytest.raises(lc.UnsupportedModelError, match="does not run on a short document"):
        packed_loss(FixedLength(), packed())
    assert packed_loss(FixedLength(), packed([[26]])).isfinite()
    with pytest.raises(lc.UnsupportedModelError, match=r"'image' of shape \(3, 4, 4\)"):
        packed_loss(WithImage(), packed() | {"image": torch.zeros(3, 4, 4)})
    with pytest.raises(ValueError, match="only between documents"):
        packed_loss(tiny("llama"), packed() | {"attention_mask": (torch.arange(26) != 4).expand(2, -1)})
    with pytest.raises(TypeError, match="must be a mapping"):
        lc.separate_documents(LitGPT(), torch.zeros(1, 4))
    with pytest.raises(lc.UnsupportedModelError, match="needs chunk_head"), lc.separate_documents(LitGPT(), packed()):
        pass
    model = lc.chunk_head(LitGPT())
    with (
        pytest.raises(lc.UnsupportedModelError, match="with its labels"),
        lc.separate_documents(model, packed()) as inputs,
    ):
        model(inputs["idx"])
    for model_type, message in (("llama", "did not ask transformers"), ("bloom", "did not (ask|call)")):
        with pytest.raises(RuntimeError, match=message), lc.separate_documents(tiny(model_type), packed()):
            pass
