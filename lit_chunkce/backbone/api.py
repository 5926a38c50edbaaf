"""``chunk_backbone``: activation checkpointing by block, and the token-wise parts of each block in chunks."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from lit_chunkce._compat.capture import has_values
from lit_chunkce._validation import check_integer
from lit_chunkce.backbone.blocks import CheckpointedBlock, WithoutCache
from lit_chunkce.backbone.find_blocks import find_blocks, find_parts
from lit_chunkce.backbone.judge import Verdict
from lit_chunkce.backbone.parts import ChunkedPart, nothing_to_chunk
from lit_chunkce.backbone.patches import AfterModeChange, BackbonePatch
from lit_chunkce.model.copy import copy_module
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.model.hub_kernels import drop_hub_kernels
from lit_chunkce.model.override import plain_type
from lit_chunkce.model.patch import patches_in
from lit_chunkce.model.trial import trial
from lit_chunkce.model.wrappers import base_model, is_under_fsdp, unwrap
from lit_chunkce.ops.sharding import is_dtensor

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class BackboneInfo:
    """What ``chunk_backbone`` did, by dotted name.

    Attributes:
        checkpointed: The blocks that are run again in backward.
        chunked: The parts that run in chunks, when a call has more tokens than one chunk.
        whole: The parts that are left whole, each with the reason.
    """

    checkpointed: tuple[str, ...]
    chunked: tuple[str, ...]
    whole: dict[str, str]


def chunk_backbone(
    model: Model,
    *,
    chunk_size: int | None = None,
    checkpoint: bool = True,
    offload: bool = False,
    keep_attention: bool = False,
) -> Model:
    """Checkpoint each block of a model, and run its feed-forward layers and norms a chunk of tokens at a time.

    The tokens are followed through each part's operations first, and a part that does not treat each token alone is
    left whole. Calls without gradients, ``generate`` among them, run as before.

    Args:
        model: A transformers model, or any module that keeps its blocks in a ``ModuleList`` or a ``Sequential``.
        chunk_size: Tokens in a chunk. By default a chunk's activations take about as much room as the hidden states.
        checkpoint: Save only each block's input, and run the block again in backward.
        offload: Keep those inputs in pinned host memory. On the CPU it changes nothing.
        keep_attention: Also save the output and the log-sum-exp of each fused attention kernel, so that backward does
            not run it again. That is about one more hidden state a block, and ``offload`` moves it too.

    Returns:
        The same model, with the same parameters and state_dict keys.

    Raises:
        UnsupportedModelError: The model has no blocks, or nothing in them is token-wise.

    Example:
        >>> from lit_chunkce import GPT
        >>> model = chunk_backbone(GPT(vocab_size=100, layers=2))
        >>> backbone_info(model).checkpointed
        ('blocks.0', 'blocks.1')
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    _check_options(chunk_size, checkpoint, offload, keep_attention)
    core = unwrap(model)
    blocks = list(find_blocks(core))
    if not blocks:
        raise UnsupportedModelError(
            f"chunk_backbone found nothing to chunk: {type(core).__name__} has no blocks in a ModuleList or Sequential."
        )
    unchunk_backbone(core)
    drop_hub_kernels(core)
    verdicts: dict[str, Verdict | None] = {}
    parts: list[ChunkedPart] = []
    taken: set[tuple[nn.Module, str]] = set()  # blocks and parts may be shared
    for name, module, method in (part for block in blocks for part in find_parts(*block)):
        if (module, method) not in taken:
            taken.add((module, method))
            parts.append(ChunkedPart(name, module, method, chunk_size, verdicts).install())
    with_attention: set[str] | None = set() if keep_attention else None
    for block, name in {block: name for name, block in reversed(blocks) if checkpoint}.items():
        CheckpointedBlock(name, block, offload, with_attention).install()
    if not parts or (_judge_parts_now(core, parts) and all(not v or v.reason for v in verdicts.values())):
        unchunk_backbone(core)
        raise nothing_to_chunk(verdicts)
    in_blocks = {part for _, block in blocks for part in block.modules()}
    for name, module in (named for named in core.named_modules() if named[1] not in in_blocks):
        if checkpoint and "use_cache" in inspect.signature(plain_type(module).forward).parameters:
            WithoutCache(name, module).install()
        if plain_type(module).train is not nn.Module.train:
            AfterModeChange(name, module, "train").install()
    return model


def unchunk_backbone(model: Model) -> Model:
    """Undo ``chunk_backbone``.

    Args:
        model: Any module. One that is not chunked is left as it is.

    Returns:
        The same model.
    """
    for patch in patches_in(model, BackbonePatch):
        patch.remove()
    return model


def backbone_info(model: nn.Module) -> BackboneInfo:
    """Which blocks ``chunk_backbone`` checkpoints, which parts it chunks, and why it leaves the others whole.

    Args:
        model: A model after ``chunk_backbone``, or a module that holds one. If it could not run on token ids then
            (it was sharded, or on the meta device), its parts are judged and listed in its first training step.

    Returns:
        A ``BackboneInfo``.
    """
    found = patches_in(model, BackbonePatch)
    if not found:
        raise ValueError(f"The backbone of {type(unwrap(model)).__name__} is not chunked. Call chunk_backbone first.")
    verdicts = {part.name: part.verdicts[part.name] for part in found if isinstance(part, ChunkedPart)}
    reasons = {name: verdict.reason for name, verdict in verdicts.items() if verdict is not None}
    return BackboneInfo(
        tuple(block.name for block in found if isinstance(block, CheckpointedBlock)),
        tuple(name for name, reason in reasons.items() if reason is None),
        {name: reason for name, reason in reasons.items() if reason is not None},
    )


def backbone_options(value: bool | Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The arguments that a ``chunk_backbone=`` keyword stands for, checked. None if it is off."""
    if value is None or isinstance(value, bool):
        return {} if value else None
    known = ("chunk_size", "checkpoint", "offload", "keep_attention")
    if not isinstance(value, Mapping) or not set(value) <= set(known):
        raise TypeError(f"chunk_backbone must be True, False, or a dict with keys among {known}, got {value!r}.")
    _check_options(**value)
    return dict(value)


def _check_options(
    chunk_size: int | None = None, checkpoint: bool = True, offload: bool = False, keep_attention: bool = False
) -> None:
    if chunk_size is not None:
        check_integer("chunk_size", chunk_size, low=1)
    for name, value in {"checkpoint": checkpoint, "offload": offload, "keep_attention": keep_attention}.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}.")
    if offload and not checkpoint:
        raise ValueError("offload=True moves the checkpoints to the host, so it needs checkpoint=True.")
    if keep_attention and not checkpoint:
        raise ValueError("keep_attention=True needs checkpoint=True. Without checkpoints, attention runs once anyway.")


def _judge_parts_now(model: nn.Module, parts: list[ChunkedPart]) -> bool:
    """Run a copy on a few token ids, to see each part's arguments. False if the model cannot run so."""
    parameters = list(model.parameters())
    if is_under_fsdp(model) or any(is_dtensor(p) or not has_values(p) or hasattr(p, "ds_id") for p in parameters):
        return False
    twin = copy_module(base_model(model), hooks=False)
    twins = dict(zip(*(_every_module(root) for root in (base_model(model), twin)), strict=True))

    def judging(part: ChunkedPart, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            part.judge(args, kwargs)
            return method(*args, **kwargs)

        return call

    for part in parts:
        if (owner := twins.get(part.module)) is not None:
            setattr(owner, part.method, judging(part, getattr(owner, part.method)))
    ids = torch.ones((1, 4), dtype=torch.long, device=parameters[0].device)
    with contextlib.suppress(Exception), torch.enable_grad(), trial(twin, training=False):
        twin(ids)
        return True
    return False


def _every_module(model: nn.Module) -> list[nn.Module]:
    return [module for _, module in model.named_modules(remove_duplicate=False)]
