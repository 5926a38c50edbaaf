"""With what the host knows of the labels, a pass skips the ignored tokens and still never waits."""

import pytest
import torch
from torch.testing import assert_close

from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.request import Head, KnownLabels, Request, Targets
from lit_chunkce.ops.score import score
from tests import reference as ref
from tests.gpu.waits import count_waits

pytestmark = pytest.mark.gpu


def known_of(labels):
    return KnownLabels(int((labels >= 0).sum()), int(labels.max()))


def loss_of(hidden, weight, labels, known, weights=None, **options):
    request = Request("loss", LossOptions(chunk_size=4, **options))
    return score(Head(hidden, weight), Targets(labels, weights, known=known), request).value


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "triton"}, {"reduction": "none"}, {"reduction": "sum", "label_smoothing": 0.1, "z_loss": 0.01}],
    ids=str,
)
@pytest.mark.parametrize("dropped", [0, 2, 11], ids="{} labels never reach the head".format)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_loss_is_plain_and_never_waits(options, dropped, weighted):
    hidden, weight, labels = ref.problem(device="cuda")
    weights = torch.arange(11.0, device="cuda").double() % 3 if weighted else None
    known = known_of(labels)
    labels[:dropped] = -100
    plain_options = {name: value for name, value in options.items() if name != "backend"}
    plain = ref.plain_loss(hidden, weight, labels, token_weights=weights, **plain_options)
    expected = ref.with_gradients(plain.sum(), hidden, weight)
    hidden = hidden.detach().masked_fill((labels < 0)[:, None], torch.nan).requires_grad_()
    loss_of(hidden, weight, labels, None, **options)  # the first call tries the kernel
    with count_waits() as waits:
        found = ref.with_gradients(loss_of(hidden, weight, labels, known, weights, **options).sum(), hidden, weight)
    assert not waits
    assert_close(found, expected)


def test_ignored_tokens_cost_no_matmul():
    hidden, weight, labels = ref.problem(40, dtype=torch.float32, ignored=0.7, device="cuda")
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        loss_of(hidden, weight, labels, known_of(labels)).backward()
    assert counter.get_total_flops() == 6 * int((labels >= 0).sum()) * weight.numel()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("claimed", [0, 3])
def test_a_false_count_drops_no_token_silently(reduction, claimed):
    hidden, weight, labels = ref.problem(ignored=0, device="cuda")
    loss = loss_of(hidden, weight, labels, KnownLabels(claimed, 0), reduction=reduction)
    assert all(value.isnan().any() for value in ref.with_gradients(loss.sum(), hidden, weight))


def test_a_label_beyond_the_vocabulary_is_still_named():
    hidden, weight, labels = ref.problem(device="cuda")
    labels[3] = 150
    with pytest.raises(ValueError, match="got 150"):
        loss_of(hidden, weight, labels, known_of(labels))
