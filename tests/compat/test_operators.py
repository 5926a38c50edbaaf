"""The private names of torch that the operators use: that they exist, and what happens where they do not."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from lit_chunkce import linear_cross_entropy
from lit_chunkce._compat import operators
from tests import reference as ref


def test_a_backward_knows_whether_its_graph_is_kept():
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(operators.graph_is_kept()))
    (2 * leaf).backward(retain_graph=True)
    (2 * leaf).backward()
    assert seen == [True, False]


def test_gradients_are_right_where_torch_cannot_tell(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_get_current_graph_task_keep_graph")
    hidden, weight, labels = ref.problem()
    losses = (3 * loss(hidden, weight, labels) for loss in (linear_cross_entropy, ref.plain_loss))
    assert_close(*(ref.with_gradients(loss, hidden, weight) for loss in losses))


def test_fake_tensors_are_known():
    with FakeTensorMode():
        assert operators.is_fake(torch.ones(1))
    assert not operators.is_fake(torch.ones(1, device="meta"))


def test_an_older_torch_is_asked_for_bfloat16_in_its_own_way(monkeypatch):
    answer = torch.cpu._is_avx512_bf16_supported()
    assert operators.cpu_has_bfloat16() == answer
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: not answer)
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert operators.cpu_has_bfloat16() != answer


def test_only_sharding_fails_without_groups_by_name(monkeypatch):
    monkeypatch.delattr(torch.distributed.distributed_c10d, "_resolve_process_group")
    assert linear_cross_entropy(*ref.problem()).isfinite()
    with pytest.raises(RuntimeError, match="A sharded vocabulary needs"):
        operators.process_group("0")
