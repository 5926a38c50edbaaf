from typing import get_type_hints

import pytest
import torch

import lit_chunkce as lc
from lit_chunkce import chunked_cross_entropy, distillation_loss, linear_cross_entropy, token_logprobs
from lit_chunkce.ops.options import LossKeywords
from lit_chunkce.ops.request import Head, Request, Targets
from lit_chunkce.ops.score import score
from tests import reference as ref


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.tensor([0, 1, 9])}, r"labels must be in \[0, 9\).*got 9"),
        ({"labels": torch.tensor([0, 1, -1])}, "labels.*got -1"),
        ({"vocab_size": 2}, r"labels must be in \[0, 2\).*got 2"),
        ({"vocab_size": 10}, "vocab_size=10"),
        ({"labels": torch.zeros(3)}, "labels.*float32"),
        ({"labels": torch.zeros(4, dtype=torch.int64)}, r"hidden.*\(3, 4\).*\(4,\)"),
        ({"labels": torch.zeros(3, dtype=torch.int64, device="meta")}, "labels is on device meta"),
        ({"labels": [0, 1, 2]}, "labels must be a tensor"),
        ({"weight": torch.zeros(4, 9)}, r"weight.*\(4, 9\)"),
        ({"weight": torch.zeros(9, 4).double()}, "weight has dtype torch.float64"),
        ({"weight": None}, "weight must be a tensor, got None"),
        ({"weight": torch.zeros(0, 4)}, "at least one vocabulary entry"),
        ({"hidden": torch.zeros(3, 4, dtype=torch.int64)}, "hidden must have a dtype among"),
        ({"bias": torch.zeros(8)}, r"bias.*\(8,\)"),
        ({"token_weights": torch.ones(2)}, r"token_weights.*\(2,\)"),
        ({"token_weights": torch.tensor([1, -2.0, 1])}, "token_weights.*-2.0"),
        ({"token_weights": torch.tensor([1, torch.nan, 1]), "reduction": "sum"}, "token_weights.*nan"),
        ({"class_weights": torch.ones(3)}, r"class_weights.*\(3,\)"),
        ({"class_weights": -torch.ones(9)}, "class_weights.*-1.0"),
        ({"memory_budget": 100}, "memory_budget=100 .*at least"),
        ({"memory_budget": "lots"}, "memory_budget.*'lots'"),
        ({"chunk_size": 0}, "chunk_size.*0"),
        ({"reduction": "avg"}, "reduction.*'avg'"),
        ({"backend": "cuda"}, "backend.*'cuda'"),
        ({"extra_stats": ["top5"]}, "extra_stats.*'top5'"),
        ({"label_smoothing": 1.5}, "label_smoothing.*1.5"),
        ({"softcap": 0.0}, "softcap.*0"),
        ({"logit_scale": torch.ones(())}, "logit_scale.*tensor"),
        ({"gradient_tolerance": 0.1, "static_shapes": True}, "gradient_tolerance.*static_shapes"),
    ],
)
def test_bad_input_names_the_argument_and_the_value(change, message):
    arguments = {"hidden": torch.zeros(3, 4), "weight": torch.zeros(9, 4), "labels": torch.arange(3)} | change
    with pytest.raises((ValueError, TypeError), match=message):
        linear_cross_entropy(**arguments)


def test_a_bad_label_gives_nan_with_static_shapes(backend):
    hidden, weight, labels = ref.problem(ignored=0)
    labels[3] = len(weight)
    loss = linear_cross_entropy(hidden, weight, labels, static_shapes=True, backend=backend)
    assert all(value.isnan().any() for value in ref.with_gradients(loss, hidden, weight))


def test_double_backward_is_refused():
    hidden, weight, labels = ref.problem()
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(linear_cross_entropy(hidden, weight, labels), hidden, create_graph=True)


def test_the_other_functions_check_their_own_arguments():
    hidden, weight, labels = ref.problem()
    with pytest.raises(ValueError, match="150 vocabulary entries and the teacher 149"):
        distillation_loss(hidden, weight, hidden, weight[1:], labels)
    with pytest.raises(ValueError, match="jsd_weight"):
        distillation_loss(hidden, weight, hidden, weight, labels, divergence="jsd", jsd_weight=1)
    with pytest.raises(ValueError, match="temperature"):
        token_logprobs(hidden, weight, labels, temperature=0)
    with pytest.raises(ValueError, match="banned must be a bool mask"):
        token_logprobs(hidden, weight, labels, banned=torch.zeros(150))
    with pytest.raises(ValueError, match="do not add up"):
        chunked_cross_entropy([torch.zeros(2, 3, 5)], torch.zeros(2, 4, dtype=torch.int64))


H, W, Y = torch.zeros(3, 4), torch.zeros(9, 4), torch.arange(3)


def scored(*head, **adapter):
    return score(Head(*head, **adapter), Targets(Y), Request("loss", lc.LossOptions()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: token_logprobs(H, W, Y, z_loss=0.1), "token_logprobs takes no z_loss"),
        (lambda: token_logprobs(H, W, Y, zloss=0.1), "token_logprobs got an unexpected keyword argument 'zloss'"),
        (lambda: token_logprobs(H, W, Y, banned=torch.zeros(8, dtype=torch.bool)), "banned must have one value per"),
        (lambda: distillation_loss(H, W, H, W, Y, class_weights=[1.0] * 9), "class_weights have no meaning"),
        (lambda: distillation_loss(H, W, H, W, Y, divergence="kl"), "divergence must be one of"),
        (lambda: distillation_loss(H, W, H, W, Y, teacher_vocab_size=10), "teacher_vocab_size=10 is more than"),
        (lambda: distillation_loss(H, W, H.to("meta"), W, Y), "teacher_hidden is on device meta"),
        (lambda: chunked_cross_entropy([], Y), "a non-empty list"),
        (lambda: chunked_cross_entropy([H[:1], H[1:]], Y + 2), r"labels must be in \[0, 4\).*got 4 \(1 out"),
        (lambda: scored(H, None, torch.zeros(4)), "bias needs weight"),
        (lambda: scored(H, W, adapter_hidden=H), r"adapter_weight \[9, r\], got shapes \(3, 4\) and \(\)"),
        (lambda: scored(H, W, adapter_hidden=H, adapter_weight=W[1:]), "adapter_hidden must be"),
        (lambda: lc.kl_estimate(H, W), "must have one shape"),
        (lambda: lc.masked_whiten(H, Y), "mask must have the values' shape"),
        (lambda: lc.masked_whiten(Y, Y), "values must have a floating-point dtype"),
        (lambda: lc.set_sampling_step(0.5), "step must be an integer"),
    ],
)
def test_the_other_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_typed_keywords_are_the_options():
    assert get_type_hints(LossKeywords) == get_type_hints(lc.LossOptions)
