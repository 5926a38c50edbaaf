"""Chunked heads and backward callbacks for Lightning Fabric."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from lit_chunkce._compat import private
from lit_chunkce.backbone import api as backbone
from lit_chunkce.head.api import find_chunked
from lit_chunkce.lightning.precision import convert_module
from lit_chunkce.model.hub_kernels import drop_hub_kernels
from lit_chunkce.model.wrappers import unwrap
from lit_chunkce.ops.options import LossKeywords, LossOptions, check_option_names
from lit_chunkce.scoring.api import chunk_head
from lit_chunkce.scoring.calls import Packing


class ChunkedLMHook:
    """Hooks the strategy that a Fabric has, so that every model set up afterwards gets ``chunk_head``.

    Fabric's callbacks then also get ``on_before_backward``, ``on_after_backward``, ``on_before_optimizer_step`` and
    ``on_exception``.

    Args:
        head: The dotted name of the layer or weight that makes the logits, or a list of them. By default it is found.
        label_argument: For a plain model with its own loss, the parameter that receives its targets.
        causal: False scores each label at its own position.
        chunk_backbone: Also give each model ``chunk_backbone``. A dict holds its options.
        attend_across_documents: Let the documents of a packed row see each other.
        document_isolation: As for ``ChunkedLMModule``.
        share_prefixes: Rows that start alike compute their common start once.
        loss_options: As in ``LossOptions``.

    Example:
        >>> fabric = Fabric(accelerator="cpu", devices=1)
        >>> hook = ChunkedLMHook(z_loss=1e-4).attach(fabric)
        >>> model, tokens = fabric.setup(GPT(vocab_size=100)), torch.randint(100, (2, 16))
        >>> fabric.backward(model(tokens, labels=tokens).loss)
    """

    _backbone: Mapping[str, Any] | None = None

    def __init__(
        self,
        head: str | Sequence[str] | None = None,
        *,
        label_argument: str | None = None,
        causal: bool = True,
        chunk_backbone: bool | dict[str, Any] = False,
        attend_across_documents: bool = False,
        document_isolation: str = "auto",
        share_prefixes: bool = False,
        **loss_options: Unpack[LossKeywords],
    ) -> None:
        check_option_names("ChunkedLMHook", loss_options)
        LossOptions(**loss_options)
        Packing(document_isolation, attend_across_documents, share_prefixes)
        self._backbone = backbone.backbone_options(chunk_backbone)
        self._arguments: dict[str, Any] = {
            "head": head,
            "label_argument": label_argument,
            "causal": causal,
            "attend_across_documents": attend_across_documents,
            "document_isolation": document_isolation,
            "share_prefixes": share_prefixes,
            **loss_options,
        }
        self._skipped: list[weakref.ref[nn.Module]] = []

    def skip(self, *models: nn.Module) -> Self:
        """Leave these models alone, a teacher or a reward model for example.

        Args:
            models: Models that are yet to be set up.

        Returns:
            The hook.
        """
        self._skipped += [weakref.ref(unwrap(model)) for model in models]
        return self

    def attach(self, fabric: Fabric) -> Self:
        """Hook a Fabric's strategy and precision.

        Args:
            fabric: One that has set up no model yet.

        Returns:
            The hook.
        """
        if not isinstance(fabric, Fabric):
            raise TypeError(f"attach takes a lightning.Fabric, got {type(fabric).__name__}.")
        if private(fabric, "_models_setup", "ChunkedLMHook"):
            raise RuntimeError("Attach ChunkedLMHook before fabric.setup(): a model has been set up already.")
        if is_hooked(fabric):
            raise RuntimeError("This Fabric has a ChunkedLMHook already.")
        _Hooks(self, fabric)
        return self

    def on_after_setup(self, fabric: Fabric, module: nn.Module) -> None:
        """Fabric calls this if the hook was given to it as a callback, which is too late to chunk the model."""
        if not is_hooked(fabric):
            raise TypeError("ChunkedLMHook is not a callback. Call ChunkedLMHook().attach(fabric) before the set-up.")

    def _prepare(self, model: nn.Module) -> None:
        drop_hub_kernels(model)
        if any(unwrap(model) is skipped() for skipped in self._skipped):
            return
        try:
            if find_chunked(model) is None:
                chunk_head(model, **self._arguments)
            if self._backbone is not None:
                backbone.chunk_backbone(model, **self._backbone)
        except ValueError as error:
            error.add_note("If this model is not meant to be chunked, call hook.skip(model) before its set-up.")
            raise


def is_hooked(fabric: Fabric) -> bool:
    return has_hooks(fabric.strategy)


def has_hooks(strategy: Any) -> bool:
    return isinstance(getattr(strategy.backward, "__self__", None), _Hooks)


class _Hooks:
    """Shadows methods of one strategy and its precision plugin. Bound methods, unlike closures, survive a spawn."""

    def __init__(self, hook: ChunkedLMHook, fabric: Fabric) -> None:
        self.hook, self.fabric = hook, fabric
        self.model: nn.Module | None = None
        strategy: Any = fabric.strategy
        self.strategy, self.precision = strategy, strategy.precision
        for name in ("setup_module", "setup_module_and_optimizers", "backward", "optimizer_step"):
            setattr(strategy, name, getattr(self, name))
        for name in ("convert_module", "convert_input", "forward_context"):
            setattr(self.precision, name, getattr(self, name))

    def setup_module(self, module: nn.Module) -> Any:
        self._prepare(module)
        return type(self.strategy).setup_module(self.strategy, module)

    def setup_module_and_optimizers(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._prepare(module)
        return type(self.strategy).setup_module_and_optimizers(self.strategy, module, *args, **kwargs)

    def convert_module(self, module: nn.Module) -> nn.Module:
        return convert_module(type(self.precision).convert_module.__get__(self.precision), module)

    def convert_input(self, data: Any) -> Any:
        converted = type(self.precision).convert_input(self.precision, data)
        if isinstance(data, tuple) and len(data) == 2 and isinstance(data[1], dict):
            if "token_weights" in data[1]:  # mixed precision would round them
                converted[1]["token_weights"] = data[1]["token_weights"]
            if torch.is_grad_enabled():
                self.fabric.call("on_before_forward", fabric=self.fabric, inputs=data)
        return converted

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        with self._reporting_errors(), type(self.precision).forward_context(self.precision):
            yield

    def backward(self, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        self._call("on_before_backward", loss=tensor)
        with self._reporting_errors():
            type(self.strategy).backward(self.strategy, tensor, *args, **kwargs)
        self._call("on_after_backward")

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self._call("on_before_optimizer_step", optimizer=optimizer)
        with self._reporting_errors():
            result = type(self.strategy).optimizer_step(self.strategy, optimizer, **kwargs)
        self.fabric.call("on_after_optimizer", fabric=self.fabric)
        return result

    def _prepare(self, module: nn.Module) -> None:
        self.hook._prepare(module)
        if self.model is None and find_chunked(module) is not None:
            self.model = module

    def _call(self, name: str, **arguments: Any) -> None:
        # Fabric passes each callback only the arguments that it names, so a Trainer's callbacks fit too.
        self.fabric.call(name, fabric=self.fabric, trainer=self.fabric, pl_module=self.model, **arguments)

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._call("on_exception", exception=error)
            raise
