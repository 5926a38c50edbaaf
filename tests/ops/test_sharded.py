"""The newer modes under vocabulary parallelism, on two real processes."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from lit_chunkce import (
    LossOptions,
    distillation_loss,
    linear_cross_entropy,
    soft_cross_entropy,
    token_loss,
    top_logprobs,
)
from lit_chunkce.ops.request import Head, Request, Targets
from lit_chunkce.ops.score import score
from tests import reference as ref
from tests.distributed.pool import Pool


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    pool = Pool(2, str(tmp_path_factory.mktemp("ranks")))
    yield pool
    pool.close()


def every_mode(backend, split, far_apart):
    hidden, weight, labels = ref.problem(7, 4, 90)
    low, high = ref.problem(7, 2, 90)[:2]
    if far_apart:  # the second rank's logits lie far below the first's
        hidden.detach()[:, 0], weight.detach()[split:, 0] = 1, -200
    own = slice(split, None) if dist.get_rank() else slice(split)
    common = {"backend": backend, "chunk_size": 3}
    sharded = common | {"vocab_group": dist.group.WORLD}
    z, counted = ref.plain_logits(hidden, weight), (labels >= 0).sum()
    indices, q, advantages = torch.randint(90, (7, 4)), torch.rand(7, 4).double(), torch.randn(7).double()
    teacher = hidden.detach().flip(0), weight.detach()
    adapted = Head(hidden, weight[own], adapter_hidden=low, adapter_weight=high[own])
    request = Request("loss", LossOptions(**common), vocab_group=dist.group.WORLD, logsumexp=True)
    top, result = top_logprobs(hidden, weight[own], 5, **sharded), score(adapted, Targets(labels), request)
    assert torch.equal(top[1], z.topk(5).indices)
    pairs = [
        (linear_cross_entropy(hidden, weight[own], labels, **sharded), ref.plain_loss(hidden, weight, labels)),
        (
            token_loss(hidden, weight[own], labels, lambda logprobs, a: a * logprobs.square(), advantages, **sharded),
            (advantages * ref.plain_logprobs(z, labels).square()).sum() / counted,
        ),
        (
            soft_cross_entropy(hidden, weight[own], indices, q, **sharded),
            -(z.log_softmax(1).gather(1, indices) * q).sum() / 7,
        ),
        (top[0].exp().sum(), z.softmax(1).topk(5).values.sum()),
        (
            distillation_loss(hidden, weight[own], teacher[0], teacher[1][own], labels, **sharded),
            ref.plain_divergence(z, ref.plain_logits(*teacher), "forward_kl")[labels >= 0].mean(),
        ),
        (
            result.value + result.logsumexp.sum(),
            ref.plain_loss(hidden, weight, labels, adapter=(low, high))
            + ref.plain_logits(hidden, weight, adapter=(low, high)).logsumexp(1)[labels >= 0].sum(),
        ),
    ]
    for found, expected in pairs:
        results = []
        for loss in (found, expected):
            grads = torch.autograd.grad(loss, (hidden, low, weight, high), retain_graph=True, materialize_grads=True)
            results.append([loss.detach(), *grads[:2], grads[2][own], grads[3][own]])
        assert_close(*results, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(("split", "far_apart"), [(40, False), (40, True), (87, False), (90, False)])
def test_every_mode(pool, backend, split, far_apart):
    pool.run(every_mode, backend, split, far_apart)


def refusals():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    hidden, weight, labels = ref.problem(4, 4, 10, ignored=0)
    mesh, group, bias = init_device_mesh("cpu", (2,)), dist.group.WORLD, torch.zeros(10).double()

    def placed(tensor, placement):
        return distribute_tensor(tensor.detach(), mesh, [placement])

    sharded = placed(weight, Shard(0))
    for change, message in [
        ({"weight": sharded, "vocab_group": group}, "vocab_group is for plain shards"),
        ({"vocab_group": group, "static_shapes": True}, "static_shapes=True forbids"),
        ({"weight": placed(weight, Shard(1))}, "must be sharded by vocabulary"),
        ({"weight": sharded, "bias": bias}, "must both be DTensors"),
        ({"weight": sharded, "bias": placed(bias, Replicate())}, "bias must be sharded as weight is"),
        ({"hidden": placed(hidden, Replicate())}, "hidden is a DTensor but weight is not"),
        ({"weight": sharded, "hidden": DTensor.from_local(hidden, mesh, [Partial()])}, "replicated or sharded"),
        ({"weight": sharded, "labels": labels * dist.get_rank()}, "labels differ between the ranks"),
    ]:
        with pytest.raises(ValueError, match=message):
            linear_cross_entropy(**{"hidden": hidden, "weight": weight, "labels": labels} | change)
    with pytest.raises(ValueError, match="teacher_weight must be whole"):
        distillation_loss(hidden, weight, hidden, sharded, labels)


def test_refusals(pool):
    pool.run(refusals)
