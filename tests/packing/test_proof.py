"""Models that would pass a trial on a few tokens, against their documents alone."""

import copy
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lit_chunkce as lc
from tests import zoo
from tests.backbone.models import ROWS, VOCAB, LitGPT, documents, loss_alone, packed, tiny
from tests.packing.test_packing import APART, CLOSE, check_against_alone, packed_loss
from tests.toys import gradients

pytestmark = pytest.mark.filterwarnings(f"ignore:.*{APART}")
LONG_ROWS = [[80, 70], [70, 20, 20]]
# These have no one right result for a document, or are tested below.
SKIPPED = [name for name, kind in zoo.MIXING.items() if kind in ("random", "state")] + ["loss_through_backward"]


def calls_of(model, part, batch, **options):
    """The shapes of what ``part`` gets in a step after the first."""
    shapes = []
    packed_loss(model, batch, **options)
    with part.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape))):
        packed_loss(model, batch, **options)
    return shapes


@pytest.mark.parametrize("name", [name for name in zoo.MIXING if name not in SKIPPED])
def test_a_part_that_mixes_tokens_only_later_gets_each_document_alone(name):
    model = zoo.Model(name, "documents")
    with pytest.warns(UserWarning, match=APART):
        packed_loss(model, packed())
    check_against_alone(zoo.wake(model), LONG_ROWS, zoo.LONG)


@pytest.mark.parametrize("name", ["nothing", "experts_in_a_loop", "own_derivative", "guarded_length"])
def test_a_token_wise_part_keeps_its_rows_and_later_steps_make_one_call(name):
    model = zoo.wake(zoo.Model(name, "documents"))
    assert check_against_alone(model, LONG_ROWS, zoo.LONG) == 0
    assert calls_of(model, model.embed, packed()) == [(2, 26)]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("table_of_places", [(3, 9)]), ("scaled_by_length", [(1, 9), (2, 8)]), ("batch_norm", [(1, 9), (1, 8), (1, 8)])],
)
def test_documents_share_a_call_only_as_far_as_that_is_proved(name, shapes):
    model = zoo.Model(name, "documents")
    assert calls_of(model, model.embed, packed([[8, 9, 8]])) == shapes


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_next", "mamba2"])
def test_transformers_own_recurrences_are_padded_together(model_type):
    model = tiny(model_type, **({"num_heads": 4, "n_groups": 1, "chunk_size": 8} if model_type == "mamba2" else {}))
    assert calls_of(model, model.get_input_embeddings(), packed()) == [(5, 14)]


@pytest.mark.parametrize("highest", range(1, 11))
def test_small_token_ids_are_not_taken_for_positions(highest):
    model, batch = lc.GPT(VOCAB, 16, layers=1), packed()
    batch["input_ids"] %= highest + 1
    expected = loss_alone(model, documents(batch))
    assert_close(packed_loss(model, batch), expected)


def test_split_always_gives_each_document_a_row():
    model = tiny("llama")
    assert check_against_alone(model, document_isolation="split") == 0
    assert calls_of(model, model.model.embed_tokens, packed(), document_isolation="split") == [(5, 14)]


def test_a_bidirectional_model_whose_projections_start_at_zero_sees_no_padding():
    from x_transformers import Encoder, TransformerWrapper

    layers = Encoder(dim=16, depth=1, heads=2, attn_dim_head=8, zero_init_branch_output=True)
    model = TransformerWrapper(num_tokens=VOCAB, max_seq_len=32, attn_layers=layers)
    assert check_against_alone(model, causal=False) == 1


class WithRouter(LitGPT):
    """Its loss over all tokens exists only in train mode, and takes the way that ``route`` names."""

    def __init__(self, route, losses=None):
        super().__init__()
        self.route, self.losses = route, losses

    def forward(self, idx, labels=None):
        hidden = self.hidden(idx)
        balance = hidden.mean((0, 1)).square().sum() if self.training else hidden.new_zeros(())
        if self.route == "attribute":
            self.balance = balance
        elif self.route == "scores":
            self.scores = hidden.softmax(-1) if self.training else None
        elif self.route == "list":
            self.losses.append(balance)
        logits = self.lm_head(hidden)
        if self.route == "loss" and labels is not None:
            return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()) + balance}
        return {"logits": logits, "aux_loss": balance} if self.route == "output" else logits


@pytest.mark.parametrize("route", ["attribute", "scores", "list", "loss", "output"])
def test_a_loss_that_several_calls_would_split_is_refused(route):
    model = WithRouter(route, [])
    with pytest.raises(lc.UnsupportedModelError, match=r"(loss of its own|last call).*document_isolation='model'"):
        packed_loss(model, packed())
    assert (model.losses, hasattr(model, "balance")) == ([], False)


def test_a_loss_that_enters_through_backward_is_refused_and_one_of_training_only_lets_evaluation_run():
    with pytest.raises(lc.UnsupportedModelError, match="loss of its own"):
        packed_loss(zoo.Model("loss_through_backward", "documents"), packed())
    assert check_against_alone(WithRouter("attribute").eval()) == 1


@pytest.mark.parametrize("is_mean", [True, False])
def test_extra_losses_of_hidden_states_cover_all_tokens_or_are_refused(is_mean):
    def penalty(hidden):
        return 0.5 * hidden.square().mean() if is_mean else hidden.mean((0, 1)).square().sum()

    class Mine(lc.ChunkedLMModule):
        def __init__(self, **options):
            super().__init__(head="net.lm_head", **options)
            self.net = LitGPT()

        def hidden_states(self, batch):
            hidden = self.net.hidden(batch["input_ids"])
            return hidden, {"router": penalty(hidden)}

    batch, module = packed(), Mine(document_isolation="auto" if is_mean else "split")
    hidden = [module.net.hidden(ids) for ids, _ in documents(batch)]
    extra = penalty(torch.cat(hidden, 1)) if is_mean else sum(penalty(x) * x.shape[1] / 42 for x in hidden)
    expected = gradients(module.net, loss_alone(module.net, documents(batch)) + extra)
    assert_close(gradients(module.net, module.chunked_loss(batch).loss), expected, **CLOSE)
    if not is_mean:
        with pytest.raises(lc.UnsupportedModelError, match="no mean over the tokens"):
            Mine().chunked_loss(batch)


class TwoAhead(zoo.Model):
    """A second head predicts the token after next."""

    def __init__(self, attend):
        super().__init__("nothing", attend)
        self.project, self.second = nn.Linear(zoo.WIDTH, zoo.WIDTH), nn.Linear(zoo.WIDTH, VOCAB)

    def forward(self, input_ids, position_ids, labels):
        hidden = self.blocks[0](self.embed(input_ids) + self.positions(position_ids), position_ids)
        loss = F.cross_entropy(self.lm_head(hidden)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        later = self.second(self.project(hidden[:, :-2]))
        return {"loss": loss + 0.5 * F.cross_entropy(later.flatten(0, 1), labels[:, 2:].flatten())}


@pytest.mark.parametrize("attend", ["documents", "mask"])
@pytest.mark.parametrize("head", ["lm_head", ["lm_head", "second"]])
def test_a_second_head_has_no_target_in_another_document(attend, head):
    model, batch = TwoAhead(attend), packed()
    ids = [ids for ids, _ in documents(batch)]
    batch["labels"] = batch["input_ids"].masked_fill(batch.pop("shift_labels") == -100, -100)
    places = [torch.arange(x.shape[1])[None] for x in ids]
    hidden = [model.blocks[0](model.embed(x) + model.positions(p), p)[0] for x, p in zip(ids, places, strict=True)]
    first = F.cross_entropy(model.lm_head(torch.cat([x[:-1] for x in hidden])), torch.cat([x[0, 1:] for x in ids]))
    later = model.second(model.project(torch.cat([x[:-2] for x in hidden])))
    expected = gradients(model, first + 0.5 * F.cross_entropy(later, torch.cat([x[0, 2:] for x in ids])))
    assert_close(gradients(model, packed_loss(model, batch, head=head)), expected, **CLOSE)


@pytest.mark.parametrize("source", ["labels", "input_ids"])
@pytest.mark.parametrize("way", ["cross_entropy", "gather", "chunked", "tags"])
def test_an_extra_loss_on_later_tokens_stays_inside_documents_or_is_refused(source, way):
    class Mine(lc.ChunkedLMModule):
        def __init__(self):
            super().__init__(head="net.lm_head")
            self.net, self.second = zoo.Model("nothing", "documents"), nn.Linear(zoo.WIDTH, VOCAB)

        def hidden(self, ids, positions):
            return self.net.blocks[0](self.net.embed(ids) + self.net.positions(positions), positions)

        def hidden_states(self, batch):
            hidden = self.hidden(batch["input_ids"], batch["position_ids"])
            if way == "tags":  # each token's own, so none is to be cut
                return hidden, F.cross_entropy(self.second(hidden).mT, batch[source] % 5)
            early, targets = hidden[:, :-2], batch[source][:, 2:]
            if way == "gather":
                return hidden, -self.second(early).log_softmax(-1).gather(-1, targets[..., None]).mean()
            if way == "chunked":
                return hidden, lc.linear_cross_entropy(early, self.second.weight, targets)
            return hidden, F.cross_entropy(self.second(early).flatten(0, 1), targets.flatten())

    module, ids, lengths = Mine(), torch.randint(VOCAB, (1, 26)), [9, 5, 12]
    places = [torch.arange(length)[None] for length in lengths]
    batch = {"input_ids": ids, "labels": ids.clone(), "position_ids": torch.cat(places, 1)}
    if way in ("gather", "chunked"):
        with pytest.raises(lc.UnsupportedModelError, match="targets beyond the next token"):
            module.chunked_loss(batch)
        return
    pieces = ids[0].split(lengths)
    hidden = [module.hidden(x[None], p)[0] for x, p in zip(pieces, places, strict=True)]

    def loss(head, ahead):
        return F.cross_entropy(head(torch.cat([x[:-ahead] for x in hidden])), torch.cat([x[ahead:] for x in pieces]))

    extra = F.cross_entropy(module.second(torch.cat(hidden)), ids[0] % 5) if way == "tags" else loss(module.second, 2)
    expected = gradients(module, loss(module.net.lm_head, 1) + extra)
    assert_close(gradients(module, module.chunked_loss(batch).loss), expected, **CLOSE)


def test_a_field_named_like_the_forwards_first_parameter_is_not_passed():
    model, batch = LitGPT(), packed()
    assert_close(packed_loss(model, batch | {"idx": torch.tensor([7, 8])}), packed_loss(model, batch))


def test_big_bird_stays_block_sparse():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BigBirdConfig(vocab_size=VOCAB, block_size=2, num_random_blocks=1, sep_token_id=2, **sizes)
    model, rows = transformers.BigBirdForMaskedLM(config).eval(), [[20, 16]]
    check_against_alone(model, rows, 36, causal=False)
    assert model.bert.attention_type == "block_sparse"


def test_activated_lora_starts_in_each_document():
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False, alora_invocation_tokens=[1, 2]
    )
    model, batch = peft.get_peft_model(tiny("llama"), config), packed()
    for start in (3, 15):
        batch["input_ids"][0, start : start + 2] = torch.tensor([1, 2])
    logits = torch.cat([model(input_ids=ids).logits[0] for ids, _ in documents(batch)])
    expected = gradients(model, F.cross_entropy(logits, batch["shift_labels"][batch["shift_labels"] != -100]))
    assert_close(gradients(model, packed_loss(model, batch)), expected, **CLOSE)


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_prompt_tuning_is_refused(kind):
    import peft

    model = peft.get_peft_model(tiny("llama"), getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(lc.UnsupportedModelError, match="packing=False"):
        packed_loss(model, packed())


def test_a_model_that_needs_a_multiple_of_16_tokens_is_refused_unless_its_author_vouches():
    class InBlocks(lc.GPT):
        def forward(self, input_ids, position_ids=None):
            return super().forward(input_ids.unflatten(1, (-1, 16)).flatten(1), position_ids)

    model, plain, rows = InBlocks(VOCAB, 16), lc.GPT(VOCAB, 16), [[20, 12]]
    plain.load_state_dict(model.state_dict())
    with pytest.raises(lc.UnsupportedModelError, match=r"short document.*document_isolation='model'"):
        packed_loss(model, packed(rows, 32))
    assert check_against_alone(model, rows, 32, plain, document_isolation="model") == 0


def test_long_rope_gives_a_short_document_its_own_frequencies_in_place():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 100.0}
    model = tiny("phi3", max_position_embeddings=64, original_max_position_embeddings=10, rope_parameters=rope)
    assert check_against_alone(model) == 0


def test_positions_with_three_axes_stay_as_given():
    from benchmarks.architectures import build

    model, batch = build("qwen2_vl", "Qwen2VLForConditionalGeneration", False), packed()
    axes = batch["position_ids"].repeat(3, 1, 1)
    axes[:, 0, 14:18] = torch.tensor([[2, 2, 2, 2], [2, 2, 3, 3], [2, 3, 2, 3]])  # as for an image of 2 by 2
    places = [
        place for row, own in zip(ROWS, axes.unbind(1), strict=True) for place in own[:, : sum(row)].split(row, 1)
    ]
    pairs = zip(documents(batch), places, strict=True)
    logits = torch.cat([model(input_ids=ids, position_ids=place[:, None]).logits[0] for (ids, _), place in pairs])
    expected = gradients(model, F.cross_entropy(logits, batch["shift_labels"][batch["shift_labels"] != -100]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{APART}")
        assert_close(gradients(model, packed_loss(model, batch | {"position_ids": axes})), expected, **CLOSE)


@pytest.mark.parametrize("make", [lambda: lc.GPT(VOCAB, 16), LitGPT])
def test_left_padding_for_a_forward_that_takes_no_mask(make):
    model, ids, mask = make(), torch.randint(VOCAB, (2, 9)), (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    expected = gradients(model, loss_alone(model, [(x[:, :-1], x[:, 1:]) for x in (ids[:1], ids[1:, 4:])]))
    assert_close(gradients(model, packed_loss(model, {"input_ids": ids, "attention_mask": mask})), expected, **CLOSE)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_transformers_is_left_as_it_was(attention):
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    gc.collect()  # the masks of other tests
    before = copy.deepcopy([vars(functions), vars(masks)])
    model = tiny("llama", attention)
    model.activation_checkpointing_enable()
    (loss := packed_loss(model, packed())).backward()
    assert loss.isfinite()
    assert [vars(functions), vars(masks)] == before == [{"_local_mapping": {}}] * 2
