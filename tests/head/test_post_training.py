"""The post-training objectives, reached from a chunked model and from the module."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lit_chunkce as lc
from tests import reference as ref
from tests import toys
from tests.head.test_never_wrong import Opaque
from tests.head.test_ways_to_write import LowRank
from tests.toys import Plain, causal_loss, gradients, make_batch, tiny_llama

MODELS = [Plain, tiny_llama, lambda: Plain(head=Opaque()), lambda: Plain(head=LowRank(2), after=lambda z: z / 2)]


@pytest.fixture(params=MODELS, ids=["plain", "llama", "opaque", "lora"])
def case(request):
    model, batch = request.param(), make_batch(13)
    out = model(batch["input_ids"])
    return model, batch, getattr(out, "logits", out), batch["labels"][:, 1:] >= 0


@pytest.mark.parametrize("through_module", [False, True])
def test_token_loss(case, through_module):
    model, batch, logits, mask = case
    old, advantages = torch.randn(2, 2, 10)

    def objective(logprobs, entropy, old, advantages):
        return -(logprobs - old).exp().clamp(max=0.05) * advantages - 0.1 * entropy

    logprobs, entropy = (
        -causal_loss(logits / 2, batch["labels"], reduction="none"),
        ref.plain_entropy(logits[:, :-1] / 2),
    )
    expected = gradients(model, objective(logprobs, entropy, old[:, 1:], advantages[:, 1:])[mask].mean())
    options = {"temperature": 2.0, "with_entropy": True}
    if through_module:
        out = lc.ChunkedLMModule(model, chunk_size=5).token_loss(batch, objective, old, advantages, **options)
    else:
        out = lc.model_token_loss(
            lc.chunk_head(model),
            objective,
            batch["input_ids"],
            labels=batch["labels"],
            per_token=(old, advantages),
            **options,
        )
    assert_close(gradients(model, out.loss), expected)
    assert out.total_weight == 13


@pytest.mark.parametrize("through_module", [False, True])
def test_a_top_k_and_training_on_it(case, through_module):
    model, batch, logits, mask = case
    ids, labels, module = batch["input_ids"], batch["labels"], lc.ChunkedLMModule(model, chunk_size=5)
    logprobs = logits[:, :-1].log_softmax(-1)
    with torch.no_grad():
        values, indices = (
            module.top_logprobs(batch, 3)
            if through_module
            else lc.model_top_logprobs(lc.chunk_head(model), 3, ids, labels=labels)
        )
    assert_close((values[:, 1:][mask], indices[:, 1:][mask]), tuple(logprobs[mask].detach().topk(3)))
    assert (values[~F.pad(mask, (1, 0))] == -torch.inf).all()

    probabilities = values.exp().flip(-1)
    terms = probabilities[:, 1:][mask] * logprobs[mask].gather(-1, indices[:, 1:][mask])
    expected = gradients(model, -terms.sum(-1).mean())
    out = (
        module.soft_cross_entropy(batch, indices, probabilities)
        if through_module
        else lc.model_soft_cross_entropy(model, indices, probabilities, ids, labels=labels)
    )
    assert_close(gradients(model, out.loss), expected)


def test_per_token_tensors_must_line_up_with_the_labels():
    with pytest.raises(ValueError, match=r"labels' shape \(2, 10\), got \(2, 9\)"):
        lc.ChunkedLMModule(Plain()).token_loss(make_batch(), torch.mul, torch.ones(2, 9))


def test_token_loss_under_the_global_mean():

    class Module(lc.ChunkedLMModule):
        def training_step(self, batch, index):
            return self.token_loss(batch, torch.neg).loss

    model, batches = Plain(), [make_batch(3), make_batch(17)]
    plain = toys.train_plainly(copy.deepcopy(model), [batches])
    toys.trainer(accumulate_grad_batches=2).fit(Module(model, **toys.SGD), toys.loader(batches))
    assert_close(list(model.parameters()), list(plain.parameters()))


def test_a_position_without_targets_does_not_count(case):
    model, batch, logits, mask = case
    indices, probabilities = torch.randint(toys.VOCAB, (2, 10, 3)), torch.rand(2, 10, 3)
    indices[0] = -100
    mask[0] = False
    terms = probabilities[:, 1:][mask] * logits[:, :-1].log_softmax(-1)[mask].gather(-1, indices[:, 1:][mask])
    out = lc.ChunkedLMModule(model).soft_cross_entropy(batch, indices, probabilities)
    assert_close(gradients(model, out.loss), gradients(model, -terms.sum(-1).mean()))


def test_options_that_would_do_nothing_are_refused():
    model, batch = lc.chunk_head(tiny_llama()), make_batch()
    with pytest.raises(TypeError, match="token_loss takes no label_smoothing"):
        lc.ChunkedLMModule(model).token_loss(batch, torch.neg, label_smoothing=0.1)
    with pytest.raises(TypeError, match="Give reduction to chunk_head"):
        lc.model_token_loss(model, torch.neg, **batch, reduction="sum")
    with pytest.raises(TypeError, match="must be a list of tensors"):
        lc.model_token_loss(model, torch.mul, **batch, per_token=torch.ones(2, 10))
