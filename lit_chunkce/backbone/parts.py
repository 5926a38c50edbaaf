"""The patch that runs a block's token-wise part in chunks."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import is_fsdp_unit
from lit_chunkce._compat.compiler import Compiler, call_compiled, only_inlined, with_compiler
from lit_chunkce._compat.hooks import has_gradient_hooks
from lit_chunkce.backbone.chunks import TokenWise, in_chunks, token_shape
from lit_chunkce.backbone.hooks import HookChangesValues, has_call_hooks, watching_hooks
from lit_chunkce.backbone.judge import Verdict, judge, settings_of
from lit_chunkce.backbone.patches import BackbonePatch, has_borrowed_weights, now_inside, running
from lit_chunkce.backbone.sizes import default_chunk_size
from lit_chunkce.model.copy import copy_module
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.model.kept_attention import attention_not_kept
from lit_chunkce.model.patch import Patch
from lit_chunkce.ops.sharding import is_dtensor

_MOST_ANALYSES = 16  # of one part


class ChunkedPart(BackbonePatch):
    """Runs a part in chunks if it is token-wise, and whole otherwise.

    Attributes:
        verdicts: The last one for each part of the model, by name. All the model's parts share it.
        known: This part's verdicts, by the settings that it had.
        is_norm: Whether it is a single layer whose weight is a vector.
    """

    is_norm = False

    def __init__(
        self, name: str, module: nn.Module, method: str, chunk_size: int | None, verdicts: dict[str, Verdict | None]
    ) -> None:
        super().__init__(name, module, method)
        self.chunk_size, self.verdicts = chunk_size, verdicts
        self.known: dict[Hashable, Verdict] = {}
        weight = getattr(module, "weight", None)
        self.is_norm = isinstance(weight, Tensor) and weight.ndim == 1 and not list(module.children())
        verdicts[name] = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"known": {}}

    def as_attribute(self) -> Callable[..., Any]:
        """Dynamo tells a ``forward`` that is an object by its identity, and a method by its code.

        With an object, each block would get graphs of its own, and those past dynamo's limit of eight would get none.
        """
        return self.forward if self.method == "forward" else self

    @property
    def forward(self) -> MethodType:
        """This patch as a method, with the signature of what it replaces. Pickles look it up by this name."""

        @only_inlined
        def forward(patch: Patch, /, *args: Any, **kwargs: Any) -> Any:
            return patch(*args, **kwargs)

        with contextlib.suppress(AttributeError, ValueError):  # a pickle has not filled the patch yet, or a builtin
            signature = inspect.signature(self.__wrapped__)
            parameters = [
                inspect.Parameter("_patch", inspect.Parameter.POSITIONAL_ONLY),
                *signature.parameters.values(),
            ]
            vars(forward)["__signature__"] = signature.replace(parameters=parameters)
        return MethodType(forward, self)

    @only_inlined
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Neither is worth a graph break. The compiler fuses a norm, which then saves little but its input.
        if torch.compiler.is_compiling() and (self.is_norm or not _takes_only_tensors(args, kwargs)):
            return self.call_wrapped(args, kwargs)
        return super().__call__(*args, **kwargs)

    @with_compiler
    def with_gradients(self, compiler: Compiler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward, inside = (
            functools.partial(call_compiled, compiler, self.__wrapped__),
            running.inside,
        )
        if inside == "chunk":  # a part of a part
            return forward(*args, **kwargs)
        with attention_not_kept():
            verdict = self.judge(args, kwargs)
        if verdict.reason is not None:
            self._check_that_some_part_is_chunked()
            return forward(*args, **kwargs)
        inputs, inner = _tensors(args, kwargs), list(self.module.modules())[1:]
        size = self.chunk_size or default_chunk_size(inputs[0], verdict.growth, self.is_norm, compiler is not None)
        if token_shape(inputs[0]).numel() <= size:
            return forward(*args, **kwargs)
        is_hooked = has_call_hooks(inner)
        compiler = None if is_hooked else compiler  # the hooks are watched as they run
        call = _on_tensors(functools.partial(call_compiled, compiler, self.__wrapped__), args, kwargs)

        def function(*chunk: Tensor) -> Tensor:
            with now_inside("chunk"):
                return call(*chunk)

        part = TokenWise(self.name, function, self.module, copy=verdict.growth > 4, is_compiled=compiler is not None)
        if inside == "checkpoint":
            part.overwrite = part.copy
            part.checks_inputs = not part.copy and all(x is not running.block_input for x in inputs)
        if not is_hooked and compiler is None:
            part.last = _last_projection(inner, inputs[0].shape[-1])
        with contextlib.suppress(HookChangesValues), watching_hooks(inner), attention_not_kept():
            return in_chunks(part, inputs, size)
        self.verdicts[self.name] = Verdict("a hook inside it changes what it computes", is_for_now=True)
        return forward(*args, **kwargs)

    def judge(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """The verdict for this call. The analysis runs once for each setting of the part, such as its adapters."""
        parts, arguments = list(self.module.modules()), _unfit_arguments(args, kwargs)
        reason = arguments or _unfit_parameters(self.module, parts)
        verdict = self._analysed(parts, args, kwargs) if reason is None else Verdict(reason, is_for_now=not arguments)
        self.verdicts[self.name] = verdict
        return verdict

    def _analysed(self, parts: list[nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        given = [
            (x.ndim, x.shape[-1], x.dtype, x.device) if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())
        ]
        settings = settings_of(parts), *given, *kwargs
        if settings not in self.known:
            if len(self.known) >= _MOST_ANALYSES:
                return Verdict("its settings keep changing", is_for_now=True)
            copy = copy_module(self.module, hooks=False)
            method = _on_tensors(getattr(copy, self.method), args, kwargs)
            self.known[settings] = judge(copy, method, _tensors(args, kwargs))
        return self.known[settings]

    def _check_that_some_part_is_chunked(self) -> None:
        if all(other is not None and other.reason is not None for other in self.verdicts.values()):
            if not any(other and other.is_for_now for other in self.verdicts.values()):
                raise nothing_to_chunk(self.verdicts)
            warnings.warn("chunk_backbone runs every part whole in this call. backbone_info says why.", stacklevel=1)


def nothing_to_chunk(verdicts: dict[str, Verdict | None]) -> UnsupportedModelError:
    reasons = "".join([f" {name}: {verdict.reason}." for name, verdict in verdicts.items() if verdict][:4])
    return UnsupportedModelError(
        f"chunk_backbone found nothing to chunk: no block has a token-wise submodule or method.{reasons}"
    )


def _last_projection(inner: list[nn.Module], width: int) -> nn.Linear | None:
    """The plain layer that is likeliest to make a part's output. The first pass finds out whether it does."""
    plain = (layer for layer in reversed(inner) if type(layer) is nn.Linear and "forward" not in vars(layer))
    return next((x for x in plain if x.out_features == width and type(x.weight) is nn.Parameter), None)


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]


def _on_tensors(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Tensor]:
    """This call as a function of its tensors. It holds none of them."""
    blank, count, names = object(), len(args), list(kwargs)
    template = [blank if isinstance(value, Tensor) else value for value in (*args, *kwargs.values())]

    def call(*tensors: Tensor) -> Any:
        given = iter(tensors)
        values = [next(given) if value is blank else value for value in template]
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    return call


def _takes_only_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return all(isinstance(value, (Tensor, bool, type(None))) for value in (*args, *kwargs.values()))


def _unfit_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    inputs = _tensors(args, kwargs)
    fits = _takes_only_tensors(args, kwargs) and all(
        hidden.is_floating_point() and hidden.ndim > 1 and token_shape(hidden) == token_shape(inputs[0])
        for hidden in inputs
    )
    if not (inputs and fits):
        return "it takes more than hidden states"
    return "it is sharded inside, so each chunk would communicate" if any(map(is_dtensor, inputs)) else None


def _unfit_parameters(module: nn.Module, parts: list[nn.Module]) -> str | None:
    parameters = list(module.parameters())
    if any(map(is_fsdp_unit, parts[1:])) or any(is_dtensor(p) or hasattr(p, "ds_id") for p in parameters):
        return "it is sharded inside, so each chunk would communicate"
    if has_borrowed_weights(module):
        return "its parameters are swapped in for the call"
    if any(map(has_gradient_hooks, parameters)) or any(map(has_gradient_hooks, parts[1:])):
        return "a hook would see each chunk's gradient"
    return None
