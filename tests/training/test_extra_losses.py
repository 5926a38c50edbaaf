"""Terms that a model or a step adds to the cross-entropy: none is dropped, and each has the weight that it should."""

import copy

import pytest
import torch.nn.functional as F
from torch.testing import assert_close

import lit_chunkce as lc
from tests import toys
from tests.toys import SGD, Plain, Subclassed, causal_loss, gradients, loader, make_batch, trainer


def penalty(model, batch):
    return model.embedding(batch["input_ids"]).square().mean()


def twin_of(module):
    plain = Plain()
    plain.load_state_dict({name.removeprefix("model."): value for name, value in module.state_dict().items()})
    return plain


class Named(Subclassed):
    def hidden_states(self, batch):
        return super().hidden_states(batch), {"router": penalty(self, batch)}


class Scalar(Subclassed):
    def hidden_states(self, batch):
        return super().hidden_states(batch), penalty(self, batch)


class ReturnsIt(Plain):
    def forward(self, idx):
        return {"logits": super().forward(idx), "aux_loss": penalty(self, {"input_ids": idx})}


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (Named, "router"),
        (Scalar, "aux_loss"),
        (lambda **options: lc.ChunkedLMModule(ReturnsIt(), **options), "aux_loss"),
    ],
)
def test_they_are_weighted_by_their_tokens_and_logged(make, name):
    module, batches = make(**SGD), [make_batch(1), make_batch(9)]
    plain = twin_of(module)
    mean = (penalty(plain, batches[0]) + 9 * penalty(plain, batches[1])).item() / 10
    assert trainer().validate(module, loader(batches), verbose=False)[0][f"val/{name}"] == pytest.approx(mean)
    fitted = trainer(accumulate_grad_batches=2)
    fitted.fit(module, loader(batches))
    assert fitted.callback_metrics[f"train/{name}"] == pytest.approx(mean)
    assert_close(list(module.parameters()), list(toys.train_plainly(plain, [batches], extra=penalty).parameters()))


def test_a_chunked_model_adds_them_once():
    model, batch = ReturnsIt(), make_batch()
    output = model(batch["input_ids"])
    expected = gradients(model, causal_loss(output["logits"], batch["labels"]) + output["aux_loss"])
    out = lc.chunk_head(model)(batch["input_ids"], labels=batch["labels"])
    assert_close(gradients(model, out.loss), expected)
    assert (out.aux_loss, out.extra_losses) == (None, {"aux_loss": output["aux_loss"]})


def test_what_would_be_dropped_is_refused():
    class InTuple(Plain):
        def forward(self, idx):
            return super().forward(idx), self.mix.weight.sum()

    class ByLayer(Plain):
        def forward(self, idx):
            return {"logits": super().forward(idx), "aux_loss": self.mix.weight.flatten()[:2]}

    class OwnLoss(Plain):
        def forward(self, idx, gold=None, attention_mask=None):
            logits = super().forward(idx)
            return logits if gold is None else F.cross_entropy(logits.mT, gold) + self.mix.weight.sum()

    with pytest.raises(lc.UnsupportedModelError, match="output 1 is a scalar with a gradient"):
        lc.ChunkedLMModule(InTuple()).chunked_loss(make_batch())
    with pytest.raises(lc.UnsupportedModelError, match=r"'aux_loss' has shape \(2,\)"):
        lc.ChunkedLMModule(ByLayer()).chunked_loss(make_batch())
    with pytest.raises(lc.UnsupportedModelError, match="label_argument='gold'"):
        lc.ChunkedLMModule(OwnLoss()).chunked_loss(make_batch())
    with pytest.raises(ValueError, match=r"no loss to add the model's \['router'\] to"):
        Named().chunked_loss(make_batch(), reduction="none")


def preference(logprobs):
    return -F.logsigmoid(logprobs[0].sum() - logprobs[1].sum())


@pytest.mark.parametrize("by_function", [False, True])
def test_a_preference_loss_keeps_the_users_weighting(by_function):
    class Mixed(lc.ChunkedLMModule):
        def training_step(self, batch):
            if by_function:
                logprobs = lc.model_logprobs(self.model, batch["input_ids"], labels=batch["labels"])
            else:
                logprobs = self.token_logprobs(batch)
            return preference(logprobs) + self.chunked_loss(batch).loss

    plain, batches = Plain(), [make_batch(1), make_batch(12)]
    module = Mixed(lc.chunk_head(copy.deepcopy(plain)), **SGD)
    with pytest.warns(UserWarning, match="global_mean does not apply"):
        trainer(accumulate_grad_batches=2).fit(module, loader(batches))
    for batch in batches:
        arguments = plain(batch["input_ids"]), batch["labels"]
        ((preference(-causal_loss(*arguments, reduction="none")) + causal_loss(*arguments)) / 2).backward()
    toys.sgd(plain.parameters()).step()
    assert_close(list(module.parameters()), list(plain.parameters()))


def test_two_kinds_of_step_in_one_window_are_refused():
    class Alternating(Subclassed):
        def training_step(self, batch, index):
            return preference(self.token_logprobs(batch)) if index else self.chunked_loss(batch).loss

    with pytest.raises(ValueError, match="no one mean covers them"):
        trainer(accumulate_grad_batches=2).fit(Alternating(), loader([make_batch()] * 2))
