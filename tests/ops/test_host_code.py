"""The CUDA branch of the host code, on meta tensors at real sizes, and its waits for the device on small CPU ones."""

import collections
import weakref

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lit_chunkce import chunked_cross_entropy, distillation_loss, linear_cross_entropy, soft_cross_entropy, token_loss
from lit_chunkce.ops import operator
from lit_chunkce.ops.device_profile import DeviceProfile, assume_device
from tests import reference as ref

triton_backend = pytest.importorskip("lit_chunkce.ops.backends.triton_backend")
aten = torch.ops.aten
MIB = 2**20
NO_LAUNCH = (aten.empty, aten.new_empty, aten.empty_like, aten.lift_fresh, aten.detach)
WAITS = (aten.item, aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero)
BODIES = {"forward": operator._forward, "backward": operator._backward, "weight_grad": operator._weight_grad}


class Watch(TorchDispatchMode):
    """Sees inside the operators, which it runs itself, so that meta tensors reach the engine too."""

    def __init__(self):
        super().__init__()
        self.matmuls, self.launches, self.allocations, self.waits = [], [], 0, 0
        self.live, self.peak, self.made, self.filled, self.counts = {}, 0, [], [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "lit_chunkce":
            with self:
                result = BODIES[func.name().split("::")[1].removesuffix("_static")](*args)
            if func.name().endswith("forward"):
                self.counts.add(result[operator._FOR_BACKWARD].data_ptr())  # on the host, whatever the device
            return result
        given = {t.untyped_storage()._cdata for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        if func.overloadpacket is aten.addmm and kwargs and "out" in kwargs:  # no meta kernel takes out_dtype
            result = kwargs["out"]
        else:
            result = func(*args, **(kwargs or {}))
        if not func.is_view and func.overloadpacket not in NO_LAUNCH:
            self.launches.append(func.overloadpacket)
        self.waits += func.overloadpacket in WAITS and args[0].data_ptr() not in self.counts
        if func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
            left, right = [arg for arg in args if isinstance(arg, torch.Tensor)][-2:]
            self.matmuls.append((left.shape, left.stride(), right.shape, right.stride(), left.dtype, result.dtype))
        if func.overloadpacket in (aten.zero_, aten.fill_, aten.zeros, aten.new_zeros, aten.zeros_like):
            self.filled.append(result.numel())
        for tensor in pytree.tree_leaves(result):
            storage = tensor.untyped_storage() if isinstance(tensor, torch.Tensor) else None
            if storage is not None and storage._cdata not in given:
                self.allocations += 1
                self.made.append((tensor.dtype, tensor.numel()))
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata, None)
                self.peak = max(self.peak, sum(self.live.values()))
        return result

    @property
    def flops(self):
        return sum(2 * left[0] * left[1] * right[1] for left, _, right, *_ in self.matmuls)

    def largest(self, dtype=None):
        return max(size for made_dtype, size in self.made if dtype in (None, made_dtype))


@pytest.fixture
def watched(monkeypatch):
    """Forward and backward of ``loss``, planned for ``device``. The kernels are counted and not run."""

    def watched_step(loss, device="cuda"):
        watch, tolist = Watch(), torch.Tensor.tolist

        class Kernel:
            def __getitem__(self, grid):
                return lambda *args, **kwargs: watch.launches.append("kernel")

        def counted_tolist(tensor):
            watch.waits += 1
            return tolist(tensor)

        with monkeypatch.context() as patch, assume_device(DeviceProfile(torch.device(device))), watch:
            patch.setattr(triton_backend, "row_kernel", Kernel())
            patch.setattr(triton_backend, "divergence_kernel", Kernel())
            patch.setattr(torch.Tensor, "tolist", counted_tolist)
            if (value := loss()).requires_grad:
                value.sum().backward()
        return watch

    return watched_step


def on_meta(tokens, width, vocab, trained=True, backward=True):
    hidden = torch.empty(tokens, width, device="meta", dtype=torch.bfloat16, requires_grad=backward)
    weight = torch.empty(vocab, width, device="meta", dtype=torch.bfloat16, requires_grad=trained and backward)
    return hidden, weight, torch.empty(tokens, device="meta", dtype=torch.int64)


def loss_on_meta(*shape, trained=True, backward=True, **options):
    tensors = on_meta(*shape, trained, backward)
    return lambda: linear_cross_entropy(*tensors, static_shapes=True, **options)


@pytest.mark.parametrize(
    ("tokens", "width", "vocab"), [(8192, 4096, 151_936), (16_384, 768, 50_257), (2**17, 1152, 262_144)]
)
def test_three_matmuls_within_a_gibibyte(watched, tokens, width, vocab):
    tensors = on_meta(tokens, width, vocab)
    watch = watched(lambda: linear_cross_entropy(*tensors, static_shapes=True, return_stats=True)[0].detach())
    assert watch.flops == 3 * 2 * tokens * width * vocab
    assert watch.peak - 4 * (tokens + vocab) * width - 200 * tokens <= 2**30
    assert watch.largest() < 2**31
    assert max(watch.filled) <= 5 * tokens  # no gradient is zeroed
    chunks = watch.launches.count("kernel")
    assert tokens / chunks >= 1800
    assert len(watch.matmuls) == chunks * (6 if vocab % 64 else 3)
    for left, left_stride, right, right_stride, dtype, result_dtype in watch.matmuls:
        assert dtype == torch.bfloat16
        assert max(left_stride) % 8 == max(right_stride) % 8 == 0
        assert all(size % 64 == 0 or size <= 8192 for size in (*left, *right))
        assert result_dtype == (torch.bfloat16 if right_stride[0] == 1 else torch.float32)


def test_one_chunk_needs_no_float32_weight_gradient(watched):
    watch = watched(loss_on_meta(2048, 4096, 128_256))  # Llama-3-8B
    assert watch.flops == 3 * 2 * 2048 * 4096 * 128_256
    assert watch.largest(torch.float32) == 2048 * 4096
    assert watch.peak < 1650 * MIB


@pytest.mark.parametrize(
    ("matmuls", "options"),
    [(1, {"backward": False}), (2, {"trained": False}), (2, {"trained": False, "reduction": "none"}),
     (4, {"reduction": "none"}), (4, {"memory_budget": "32MiB"})],
)  # fmt: skip
def test_matmuls_of_the_other_schedules(watched, matmuls, options):
    assert watched(loss_on_meta(4096, 1024, 128_256, **options)).flops == matmuls * 2 * 4096 * 1024 * 128_256


LOSSES = {
    "loss": linear_cross_entropy,
    "token_loss": lambda h, w, y, **k: token_loss(h, w, y, lambda logprobs: logprobs.exp() * logprobs, **k),
    "soft": lambda h, w, y, **k: soft_cross_entropy(h, w, y[:, None].repeat(1, 2), torch.rand(len(y), 2), **k),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("matmuls", "trained", "budget"), [(3, True, None), (4, True, 200_000), (2, False, None)])
def test_matmuls_on_the_cpu_skip_ignored_tokens(watched, name, matmuls, trained, budget):
    hidden, weight, labels = ref.problem(200, 8, 1000, torch.float32, ignored=0.5)
    watch = watched(lambda: LOSSES[name](hidden, weight.requires_grad_(trained), labels, memory_budget=budget), "cpu")
    assert watch.flops == matmuls * 2 * (labels >= 0).sum() * 8 * 1000


def test_the_loop_allocates_nothing_and_launches_a_handful(watched):
    few, many = (watched(loss_on_meta(1024 * chunks, 768, 50_257, chunk_size=1024)) for chunks in (2, 12))
    assert many.allocations == few.allocations
    assert len(many.launches) - len(few.launches) <= 10 * 11  # three of the eleven are for the last 17 entries


def test_a_dozen_launches_come_before_the_first_matmul(watched):
    hidden, weight, labels = ref.problem(40, dtype=torch.bfloat16, ignored=0)
    assert watched(lambda: linear_cross_entropy(hidden, weight, labels)).launches.index(aten.mm) <= 12


@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd"])
def test_a_divergence_takes_a_handful_of_launches_a_chunk_and_no_float32_tile(watched, kind):
    def step(chunks):
        (hidden, weight, labels), teacher = on_meta(1024 * chunks, 256, 128_256), on_meta(1024 * chunks, 512, 128_256)
        options = {"divergence": kind, "hard_label_weight": 0.5, "chunk_size": 1024, "static_shapes": True}
        return watched(lambda: distillation_loss(hidden, weight, *teacher[:2], labels, **options))

    few, many = step(2), step(5)
    assert len(many.launches) - len(few.launches) <= 3 * 10
    assert many.flops == 2 * 5120 * 128_256 * (3 * 256 + 512)
    assert many.largest(torch.float32) == 128_256 * 256  # dW


def test_logits_that_exist_are_read_where_they_lie(watched):
    logits = torch.randn(2, 65, 300).bfloat16().requires_grad_()
    targets = torch.randint(300, (2, 64))
    whole = watched(lambda: chunked_cross_entropy(logits[:, :-1], targets, chunk_size=8))
    assert whole.launches.count("kernel") == 2  # one in forward, and one in backward
    assert whole.largest(torch.float32) <= 5 * 128
    assert whole.waits == 1
    assert watched(lambda: chunked_cross_entropy(logits[:, :-1].split(1, 1), targets)).waits == 1


@pytest.mark.parametrize("backend_name", ["torch", "triton"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("static_shapes", "waits"), [(False, 1), (True, 0)])
def test_waits_for_the_device(watched, backend_name, reduction, static_shapes, waits):
    hidden, weight, labels = ref.problem(40, dtype=torch.bfloat16)
    options = {"token_weights": torch.rand(40), "class_weights": torch.rand(150), "reduction": reduction}
    options |= {"chunk_size": 16, "backend": backend_name, "static_shapes": static_shapes}
    assert watched(lambda: linear_cross_entropy(hidden, weight, labels, **options)).waits == waits


def test_only_operators_that_never_wait_may_enter_a_cuda_graph():
    for name in BODIES:
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.lit_chunkce, name).default.tags
        assert torch.Tag.cudagraph_unsafe not in getattr(torch.ops.lit_chunkce, f"{name}_static").default.tags


def test_sampling_waits_once_more_a_call_not_a_chunk(watched):
    hidden, weight, labels = ref.problem(40, 8, 3000, torch.float32)
    options = {"gradient_tolerance": 0.1, "chunk_size": 4, "backend": "torch"}
    watch = watched(lambda: linear_cross_entropy(hidden * 4, weight, labels, **options).detach())
    launches = collections.Counter(watch.launches)
    assert launches[aten.searchsorted] > 5
    assert watch.waits - launches[aten.rand] == 2  # the random numbers are the host's
