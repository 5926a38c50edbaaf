import decimal

import pytest
import torch
from torch.testing import assert_close

from lit_chunkce import kl_estimate, masked_whiten


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_estimate_is_accurate_and_never_negative(dtype):
    sizes = torch.logspace(-12, 1, 60, dtype=torch.float64)
    ratio = torch.cat([sizes, -sizes]).to(dtype).requires_grad_()
    found = kl_estimate(ratio, torch.zeros_like(ratio))
    with decimal.localcontext(prec=60):
        exact = [float(r.exp() - 1 - r) for r in map(decimal.Decimal, ratio.tolist())]
    assert_close(
        found.double(), torch.tensor(exact, dtype=torch.float64), rtol=30 * torch.finfo(found.dtype).eps, atol=0
    )
    assert (found > 0).all()
    assert_close(torch.autograd.grad(found.sum(), ratio)[0], ratio.detach().double().expm1().to(dtype))


def test_its_mean_under_q_is_the_divergence():
    log_p, log_q = torch.randn(2, 9, dtype=torch.float64).log_softmax(1)
    assert_close((log_q.exp() * kl_estimate(log_p, log_q)).sum(), (log_q.exp() * (log_q - log_p)).sum())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_whitening_counts_exactly(dtype):
    values, mask = (torch.randn(100_003) + 5).to(dtype), torch.rand(100_003) < 0.9
    kept = values[mask].double()
    found = masked_whiten(values.masked_fill(~mask, torch.nan), mask.to(dtype))
    assert_close(found[mask], ((kept - kept.mean()) / (kept.var() + 1e-8).sqrt()).to(dtype))
    assert not found[~mask].any()
    assert not masked_whiten(values, torch.zeros_like(mask)).any()
