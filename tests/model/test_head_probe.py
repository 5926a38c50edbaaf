"""A head is judged by its operations, so weights at zero and distances hide nothing."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lit_chunkce as lc
from tests import toys, zoo

IDS = torch.randint(toys.VOCAB, (2, 9), generator=torch.Generator().manual_seed(0))


def model_with(name):
    """The last step keeps the head from being recorded, so it runs in chunks."""
    return toys.Plain(head=nn.Sequential(zoo.Part(name), nn.Linear(toys.WIDTH, toys.VOCAB), nn.LayerNorm(toys.VOCAB)))


@pytest.mark.parametrize(
    "name", ["gated_running_sum", "table_of_places", "far_shift", "only_when_long", "once_the_gate_opens", "drops_rows"]
)
def test_a_head_that_may_mix_tokens_is_refused(name):
    with pytest.raises(lc.UnsupportedModelError, match="mixes tokens"):
        lc.chunk_head(model_with(name), "lm_head")(IDS, labels=IDS)


def test_a_head_is_judged_in_the_mode_that_it_has():
    model = model_with("only_in_training").eval()
    expected = toys.gradients(model, toys.causal_loss(model(IDS), IDS))
    assert_close(toys.gradients(model, lc.chunk_head(model, "lm_head", chunk_size=4)(IDS, labels=IDS).loss), expected)
    with pytest.raises(lc.UnsupportedModelError, match="mixes tokens"):
        model.train()(IDS, labels=IDS)


@torch.library.custom_op("tests::quantised_matmul", mutates_args=())
def quantised_matmul(x: torch.Tensor, weight: torch.Tensor, centers: bool) -> torch.Tensor:
    return (x - centers * x.flatten(0, -2).mean(0)) @ weight.float().T


@pytest.mark.parametrize("centers", [False, True])
def test_a_linear_layer_with_a_kernel_of_its_own(centers):
    class Quantised(nn.Module):
        in_features, out_features = toys.WIDTH, toys.VOCAB

        def forward(self, x):
            return quantised_matmul(x, self.codes, centers) if x.numel() > x.shape[-1] else x @ self.codes.float().T

    model = toys.Plain(head=Quantised()).requires_grad_(False)
    model.lm_head.codes = nn.Buffer(torch.randint(-2, 3, (toys.VOCAB, toys.WIDTH), dtype=torch.int8))
    expected = toys.causal_loss(model(IDS), IDS)
    lc.chunk_head(model, chunk_size=4)
    if centers:
        with pytest.raises(lc.UnsupportedModelError, match="mixes tokens"):
            model(IDS, labels=IDS)
    else:
        assert_close(model(IDS, labels=IDS).loss, expected)
