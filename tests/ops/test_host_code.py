"""The CUDA branch of the host code, on meta tensors at real sizes, and its waits for the device on small CPU ones."""

import collections
import weakref

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lit_chunkce import linear_cross_entropy
from lit_chunkce.ops import score as call
from lit_chunkce.ops.engine import run as engine
from tests import reference as ref

triton_backend = pytest.importorskip("lit_chunkce.ops.backends.triton_backend")
aten = torch.ops.aten


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.matmuls, self.operations, self.allocations, self.largest = [], collections.Counter(), 0, 0
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = {t.untyped_storage()._cdata for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        if func.overloadpacket is aten.addmm and kwargs and "out" in kwargs:  # no meta kernel takes out_dtype
            result = kwargs["out"]
        else:
            result = func(*args, **(kwargs or {}))
        self.operations[func.overloadpacket] += not func.is_view
        if func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
            left, right = [arg for arg in args if isinstance(arg, torch.Tensor)][-2:]
            self.matmuls.append((left, right, result.dtype))
        for tensor in pytree.tree_leaves(result):
            storage = tensor.untyped_storage() if isinstance(tensor, torch.Tensor) else None
            if storage is not None and storage._cdata not in given:
                self.allocations += 1
                self.largest = max(self.largest, tensor.numel())
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata, None)
                self.peak = max(self.peak, sum(self.live.values()))
        return result

    @property
    def flops(self):
        return sum(2 * left.shape[0] * left.shape[1] * right.shape[1] for left, right, _ in self.matmuls)


def watched_call(monkeypatch, hidden, weight, labels, kind, backend, **options):
    """Run the engine itself, because the operator would hide it, and on meta tensors skip it."""
    watch = Watch()

    class Kernel:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: watch.operations.update(["kernel"])

    def run_pass(inputs, settings):
        with torch.no_grad(), watch:
            out = engine.run_forward(inputs, settings)
            if out.table.ndim == 2:
                engine.run_backward(inputs, settings, out.table, torch.ones_like(out.loss), None)
        return out

    monkeypatch.setattr(triton_backend, "row_kernel", Kernel())
    monkeypatch.setattr(call, "choose_backend", lambda *_: (backend, kind))
    monkeypatch.setattr(call, "run_pass", run_pass)
    linear_cross_entropy(hidden, weight, labels, **options)
    return watch


def on_meta(monkeypatch, tokens, width, words, trained=True, backward=True, **options):
    hidden = torch.empty(tokens, width, device="meta", dtype=torch.bfloat16, requires_grad=backward)
    weight = torch.empty(words, width, device="meta", dtype=torch.bfloat16, requires_grad=trained and backward)
    labels = torch.empty(tokens, device="meta", dtype=torch.int64)
    return watched_call(monkeypatch, hidden, weight, labels, "cuda", "triton", static_shapes=True, **options)


@pytest.mark.parametrize(
    ("tokens", "width", "words"), [(8192, 4096, 151_936), (16_384, 768, 50_257), (2**20, 1152, 262_144)]
)
def test_three_matmuls_within_a_gibibyte(monkeypatch, tokens, width, words):
    watch = on_meta(monkeypatch, tokens, width, words, return_stats=True)
    assert watch.flops == 3 * 2 * tokens * width * words
    assert watch.peak - 4 * (tokens + words) * width - 200 * tokens <= 2**30
    assert watch.largest < 2**31
    chunks = watch.operations["kernel"]
    assert tokens / chunks >= 1800
    assert len(watch.matmuls) == chunks * (6 if words % 64 else 3)
    for left, right, result_dtype in watch.matmuls:
        assert left.dtype == right.dtype == torch.bfloat16
        assert all(max(x.stride()) % 8 == 0 and x.storage_offset() % 8 == 0 for x in (left, right))
        assert all(size % 64 == 0 or size < 64 or size <= 8192 for size in (*left.shape, *right.shape))
        assert result_dtype == (torch.bfloat16 if right.stride(0) == 1 else torch.float32)


@pytest.mark.parametrize(
    ("matmuls", "options"),
    [(1, {"backward": False}), (2, {"trained": False}), (2, {"trained": False, "reduction": "none"}),
     (4, {"reduction": "none"}), (4, {"memory_budget": "32MiB"})],
)  # fmt: skip
def test_matmuls_of_the_other_schedules(monkeypatch, matmuls, options):
    assert on_meta(monkeypatch, 4096, 1024, 128_256, **options).flops == matmuls * 2 * 4096 * 1024 * 128_256


@pytest.mark.parametrize(("matmuls", "trained", "budget"), [(3, True, None), (4, True, 200_000), (2, False, 200_000)])
def test_matmuls_on_the_cpu_skip_ignored_tokens(monkeypatch, matmuls, trained, budget):
    hidden, weight, labels = ref.problem(200, 8, 1000, torch.float32, ignored=0.5)
    watch = watched_call(
        monkeypatch, hidden, weight.requires_grad_(trained), labels, "cpu", "torch", memory_budget=budget
    )
    assert watch.flops == matmuls * 2 * (labels >= 0).sum() * 8 * 1000


def test_the_loop_allocates_nothing_and_launches_a_handful(monkeypatch):
    few, many = (on_meta(monkeypatch, 1024 * chunks, 768, 50_257, chunk_size=1024) for chunks in (2, 12))
    assert many.allocations == few.allocations
    assert many.operations.total() - few.operations.total() <= 10 * 11  # three of the eleven are the odd words'


@pytest.mark.parametrize("backend_name", ["torch", "triton"])
@pytest.mark.parametrize(("static_shapes", "waits"), [(False, 1), (True, 0)])
def test_waits_for_the_device(monkeypatch, backend_name, static_shapes, waits):
    calls, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: calls.append(1) or tolist(tensor))
    hidden, weight, labels = ref.problem(40, dtype=torch.float32)
    options = {"token_weights": torch.rand(40), "class_weights": torch.rand(150), "return_stats": True, "chunk_size": 4}
    watch = watched_call(
        monkeypatch, hidden, weight, labels, "cuda", backend_name, static_shapes=static_shapes, **options
    )
    syncing = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero)
    assert len(calls) + sum(watch.operations[op] for op in syncing) == waits


def test_sampling_waits_once_more_a_call_not_a_chunk(monkeypatch):
    hidden, weight, labels = ref.problem(40, 8, 3000, torch.float32)
    watch = watched_call(monkeypatch, hidden * 4, weight, labels, "cuda", "torch", gradient_tolerance=0.1, chunk_size=4)
    assert watch.operations[aten.searchsorted] > 5
    draws = watch.operations[aten.rand]  # on the host's generator
    assert watch.operations[aten._local_scalar_dense] - draws == 1
