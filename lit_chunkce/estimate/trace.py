"""Run a step on fake tensors, and find its peak in the ledger.

Data parallelism is not run. Its shards, buckets and gathered weights are added to the ledger's line by formula.
Sequence parallelism is run as one of its ranks, with collectives that only allocate.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from numpy.typing import NDArray
from torch import Tensor, nn

from lit_chunkce._untraced import uncompiled
from lit_chunkce._validation import check_choice, check_integer
from lit_chunkce.backbone import api as backbone
from lit_chunkce.backbone.find_blocks import find_blocks
from lit_chunkce.estimate.cuda_model import CudaKernels, offloading_to_host
from lit_chunkce.estimate.fake_step import FakeStep, ZeroGrad, attach_trainer, fake_copy, plain_loss
from lit_chunkce.estimate.ledger import PHASES, Kind, Ledger, Levels
from lit_chunkce.estimate.simulation import Simulation, ValuesNeeded
from lit_chunkce.head.api import find_chunked, unchunk_head
from lit_chunkce.lightning.callbacks.early_zero_grad import nothing_reads_old_gradients
from lit_chunkce.lightning.mixin import ChunkedLMMixin
from lit_chunkce.lightning.module import ChunkedLMModule
from lit_chunkce.lightning.strategies import split_rows, splits_rows
from lit_chunkce.memory.places import Place, chunked_head_of, module_in_traceback
from lit_chunkce.memory.step import MIB
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.ops.device_profile import DeviceProfile, assume_device
from lit_chunkce.sequence.ranks import Ranks

# (the weights' dtype, autocast's dtype) for each of Lightning's precisions
_PRECISIONS: dict[str, tuple[torch.dtype | None, torch.dtype | None]] = {
    "32-true": (None, None), "64-true": (torch.float64, None), "bf16-true": (torch.bfloat16, None),
    "16-true": (torch.float16, None), "bf16-mixed": (None, torch.bfloat16), "16-mixed": (None, torch.float16),
}  # fmt: skip
_ALIASES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_CUDA_BLOCK = 512  # bytes; the allocator rounds every request up to this
_turns = threading.RLock()  # the warning filters and the random state belong to the process, so estimates take turns


@dataclass(frozen=True)
class Setup:
    """The arguments of ``estimate_memory``, but for the module and the length."""

    batch_size: int = 1
    device: str = "cuda"
    precision: str = "32-true"
    chunk_head: bool | None = None
    chunk_backbone: bool | Mapping[str, Any] | None = None
    documents: int = 1
    accumulate_grad_batches: int = 1
    data_parallel: int = 1
    sharded: bool = False
    make_batch: Callable[[int, int], object] | None = None
    sequence_parallel: int = 1
    # Whether the model's rows can be split. ``replace`` passes this on, so a search proves it once.
    verdicts: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("batch_size", "documents", "accumulate_grad_batches", "data_parallel", "sequence_parallel"):
            check_integer(name, getattr(self, name), low=1)
        check_choice("device", self.device, ("cuda", "cpu"))
        check_choice("precision", _ALIASES.get(self.precision, self.precision), tuple(_PRECISIONS))
        backbone.backbone_options(self.chunk_backbone)
        if self.sequence_parallel > 1 and self.chunk_head is False:
            raise ValueError("Sequence parallelism needs the chunked head. Leave chunk_head out.")

    @property
    def shards(self) -> int:
        """How many devices share the weights, the gradients and the optimizer's state."""
        return self.data_parallel * self.sequence_parallel if self.sharded or self.sequence_parallel > 1 else 1


class Trace(NamedTuple):
    peak_mib: float
    parts: tuple[float, float, float, float, float]  # as in ``MemoryEstimate``
    host_mib: float
    phase: str
    module: str
    # [phases, 2]: the peak in each half of each phase. Backward's start grows with the activations and its end with
    # the gradients, so each of these is close to a polynomial in the length, where the whole step's peak is not.
    stretches: NDArray[np.float64]
    has_square: bool


def trace_step(module: nn.Module, seq_len: int, setup: Setup, names: bool = True) -> Trace:
    """Without ``names`` it is faster, and finds no module."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module_or_model must be a torch.nn.Module, got {type(module).__name__}.")
    check_integer("seq_len", seq_len, low=setup.documents)
    is_foreign = isinstance(module, LightningModule) and not isinstance(module, ChunkedLMModule)
    if is_foreign and not isinstance(module, ChunkedLMMixin) and setup.chunk_head is not None:
        raise ValueError(f"{type(module).__name__} takes its own loss, so chunk_head does not apply. Leave it out.")
    forms = ("dict", "pair", "tensor") if is_foreign and setup.make_batch is None else ("dict",)
    failures = []
    with _turns, contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # they would be about a run that is not real
        for context in (torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        stack.enter_context(uncompiled)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for form in forms:
            try:
                return _trace(module, seq_len, setup, setup.make_batch or _batch_maker(form, setup.documents), names)
            except UnsupportedModelError as failure:
                failures.append(failure)
    raise next((failure for failure in failures if isinstance(failure.__cause__, ValuesNeeded)), failures[0])


def _trace(original: nn.Module, seq_len: int, setup: Setup, make_batch: Callable[..., Any], names: bool) -> Trace:
    on_cuda = setup.device == "cuda"
    weights, autocast = _PRECISIONS[_ALIASES.get(setup.precision, setup.precision)]
    ledger = Ledger(_CUDA_BLOCK if on_cuda else 1, seq_len)
    simulation = Simulation(ledger, real_limit=4 * setup.batch_size * seq_len + 2**14)
    module, is_plain = _prepared(fake_copy(original, simulation, weights), setup)
    blocks = [block for _, block in find_blocks(module)]
    root = module if isinstance(original, LightningModule) else module.model
    offloading = functools.partial(offloading_to_host, ledger) if on_cuda else contextlib.nullcontext
    try:
        with (
            assume_device(DeviceProfile(torch.device(setup.device), offloading, most_chunks=2)),
            CudaKernels() if on_cuda else contextlib.nullcontext(),
            simulation.mode,
        ):
            step = FakeStep(module, ledger, blocks, on_cuda)
            batch = make_batch(setup.batch_size, seq_len)
            loss = functools.partial(plain_loss, module, batch) if is_plain else step.training_step(batch)
            step.run(loss, autocast, _when_gradients_go(module, setup, is_plain), root if names else None)
    except UnsupportedModelError:
        raise
    except Exception as error:
        where = module_in_traceback(error.__traceback__, [root])
        hint = "Measure a real step with BackwardMemoryMonitor instead."
        if not isinstance(error, ValuesNeeded) and setup.make_batch is None:
            hint = f"If it takes another kind of batch, give make_batch. {hint}"
        raise UnsupportedModelError(
            f"{type(original).__name__} cannot run on fake tensors at seq_len={seq_len}, so its memory cannot be "
            f"estimated. In {where or 'the step'}: {str(error).strip().rstrip('.')}. {hint}"
        ) from error
    levels = ledger.levels()
    head = None if is_plain else chunked_head_of([module])
    return _find_peak(levels, _on_one_device(levels, module, blocks, setup), head, ledger.has_square)


def _prepared(copy: nn.Module, setup: Setup) -> tuple[Any, bool]:
    """A LightningModule with the features asked for, and whether its loss is to be taken on plain logits."""
    is_plain = setup.chunk_head is False
    if not isinstance(copy, LightningModule):
        is_plain |= setup.chunk_head is None and find_chunked(copy) is None and setup.sequence_parallel == 1
        copy = ChunkedLMModule(copy)
    attach_trainer(copy)
    if isinstance(copy, ChunkedLMMixin):
        copy._prepare_model()  # a subclass's backbone is chunked only at its first call
    model = dict(copy.named_children()).get("model", copy)
    if is_plain and find_chunked(model) is not None:
        unchunk_head(model)
    if setup.chunk_backbone is not None:
        backbone.unchunk_backbone(copy)
        if (options := backbone.backbone_options(setup.chunk_backbone)) is not None:
            backbone.chunk_backbone(model, **options)
    if setup.sequence_parallel > 1:
        if not splits_rows(copy):
            raise ValueError(f"{type(copy).__name__} has no chunked head, so sequence_parallel could split no rows.")
        # As the first rank, which has the longest slice.
        split_rows(copy, Ranks(setup.sequence_parallel, verdicts=setup.verdicts))
    return copy, is_plain


def _when_gradients_go(module: LightningModule, setup: Setup, is_plain: bool) -> ZeroGrad:
    if setup.accumulate_grad_batches > 1:
        return "never"
    is_early = isinstance(module, ChunkedLMModule) and not is_plain and nothing_reads_old_gradients(module)
    return "before forward" if is_early or not module.automatic_optimization else "before backward"


def _batch_maker(form: str, documents: int) -> Callable[[int, int], object]:
    def make(rows: int, length: int) -> object:
        ids = torch.ones(rows, length, dtype=torch.int64)
        if form != "dict":
            return ids if form == "tensor" else (ids, ids.clone())
        batch = {"input_ids": ids, "labels": ids.clone()}
        if documents > 1:
            batch["position_ids"] = (torch.arange(length) % -(-length // documents)).repeat(rows, 1)
        return batch

    return make


def _on_one_device(levels: Levels, module: nn.Module, blocks: list[nn.Module], setup: Setup) -> NDArray[np.float64]:
    """[parts, events]: the bytes on one of the data-parallel devices."""

    def size(owner: nn.Module, trained: bool) -> int:
        parameters: list[Tensor] = [p for p in owner.parameters() if p.requires_grad or not trained]
        return sum(parameter.numel() * parameter.itemsize for parameter in parameters)

    kinds, shards = levels.bytes_by_kind, setup.shards
    in_backward, in_optimizer = (levels.phases == PHASES.index(phase) for phase in ("backward", "optimizer"))
    parameters = kinds[Kind.PARAMETER] / shards
    gradients = kinds[Kind.GRADIENT] / shards + kinds[Kind.OUTER_GRADIENT] / np.where(in_optimizer, shards, 1)
    other = kinds[Kind.OTHER] + kinds[Kind.OPTIMIZER_TEMPORARY] / shards
    if shards > 1:
        # The weights outside the blocks stay gathered, and so do the running block and the one that is fetched next.
        unique = list(dict.fromkeys(blocks))
        outer = size(module, False) - sum(size(block, False) for block in unique)
        block, trained = (max((size(block, flag) for block in unique), default=0) for flag in (False, True))
        parameters = parameters + ~in_optimizer * (outer + 2 * block)
        other = other + in_backward * 2 * trained  # a block's whole gradients, and the copy that is being reduced
    elif setup.data_parallel > 1:
        other = other + size(module, True)  # DDP's buckets
    return np.stack([parameters, gradients, kinds[Kind.OPTIMIZER_STATE] / shards, kinds[Kind.ACTIVATION], other])


def _find_peak(levels: Levels, parts: NDArray[np.float64], head: str | None, has_square: bool) -> Trace:
    phases, kinds = levels.phases, levels.bytes_by_kind
    total = np.where(phases > 0, parts.sum(0) / MIB, 0)
    top = int(total.argmax())
    place = levels.places[int(np.where(phases == PHASES.index("optimizer"), 0, total).argmax())] or Place()
    halves = [np.array_split(total[phases == phase], 2) for phase in range(1, len(PHASES))]
    stretches = np.array([[half.max(initial=0) for half in phase] for phase in halves])
    return Trace(
        float(total[top]), tuple((parts[:, top] / MIB).tolist()), float(kinds[Kind.HOST].max() / MIB),
        PHASES[phases[top]], place.in_head(head).module, stretches, has_square,
    )  # fmt: skip
