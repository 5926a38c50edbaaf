"""The patches that ``chunk_backbone`` installs: on each block, on each part, and on a model that fills a cache."""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from lit_chunkce._compat.capture import is_fsdp_unit
from lit_chunkce._compat.compiler import Compiler, call_compiled, only_inlined, with_compiler
from lit_chunkce._compat.hooks import has_gradient_hooks
from lit_chunkce.backbone.chunks import TokenWise, in_chunks, token_shape
from lit_chunkce.backbone.hooks import HookChangesValues, has_call_hooks, watching_hooks
from lit_chunkce.backbone.judge import Verdict, judge, settings_of
from lit_chunkce.backbone.sizes import default_chunk_size
from lit_chunkce.model.copy import copy_module
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.model.flow import is_following
from lit_chunkce.model.kept_attention import KeptAttention, attention_not_kept
from lit_chunkce.model.override import PLAIN_TYPE, plain_type
from lit_chunkce.model.patch import Patch, renew_patches
from lit_chunkce.model.replay import checkpoint
from lit_chunkce.model.wrappers import is_under_fsdp
from lit_chunkce.ops.device_profile import assumed_profile
from lit_chunkce.ops.sharding import is_dtensor

_MOST_ANALYSES = 16  # of one part


class _Running(threading.local):
    inside: str | None = None
    block_input: Tensor | None = None


_running = _Running()


@contextlib.contextmanager
def _inside(what: str, block_input: Tensor | None = None) -> Iterator[None]:
    """Notes that this thread is inside a "checkpoint" or a "chunk"."""
    before = _running.inside, _running.block_input
    _running.inside, _running.block_input = what, block_input
    try:
        yield
    finally:
        _running.inside, _running.block_input = before


def offloading(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Keeps what autograd saves in pinned host memory."""
    if (profile := assumed_profile()) is not None:
        return profile.offloading()
    if device.type in ("cpu", "meta", "mps"):  # Apple's GPUs share the host's memory
        return contextlib.nullcontext()
    return save_on_cpu(pin_memory=True, device_type=device.type)


class BackbonePatch(Patch):
    """Acts only on calls with gradients. ``name`` is its dotted name in the model."""

    def __init__(self, name: str, module: nn.Module, method: str = "forward") -> None:
        super().__init__(module, method)
        self.name = name

    @only_inlined
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.active or not torch.is_grad_enabled() or is_following():
            return self.call_wrapped(args, kwargs)
        return self.with_gradients(args, kwargs)

    @only_inlined
    def call_wrapped(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """After a graph break, dynamo would look ``__wrapped__``'s bound method up by name, and find this patch."""
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        kind = getattr(type(self.module), PLAIN_TYPE, type(self.module))
        return getattr(kind, self.method)(self.module, *args, **kwargs)

    def with_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class WithoutCache(BackbonePatch):
    """transformers fills a key-value cache by default, which would hold every block's keys and values."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name, module)
        self.place = list(inspect.signature(plain_type(module).forward).parameters).index("use_cache") - 1

    @only_inlined
    def with_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_labels = kwargs.get("labels") is not None or kwargs.get("shift_labels") is not None
        is_chosen = kwargs.get("use_cache") is not None or len(args) > self.place or _has_cache(args, kwargs)
        if (self.module.training or has_labels) and not is_chosen:
            kwargs = {**kwargs, "use_cache": False}
        return self.call_wrapped(args, kwargs)


class AfterModeChange(BackbonePatch):
    """Stands in for ``train``, in which transformers' kernels assign to the layers' ``forward``."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        renew_patches(self.module, BackbonePatch)
        return result


class CheckpointedBlock(BackbonePatch):
    """Saves only the block's input, and replays the block in backward.

    Attributes:
        with_attention: The blocks that have kept a kernel's results, which all the model's blocks share. None
            without ``keep_attention``.
    """

    with_attention: set[str] | None = None

    def __init__(self, name: str, module: nn.Module, offload: bool, with_attention: set[str] | None = None) -> None:
        super().__init__(name, module)
        self.offload, self.with_attention = offload, with_attention

    @with_compiler
    def with_gradients(self, compiler: Compiler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        renew_patches(self.module, ChunkedPart)
        forward, values = self.__wrapped__, [*args, *kwargs.values()]
        place = next((index for index, value in enumerate(values) if isinstance(value, Tensor)), None)
        if place is None or _has_borrowed_weights(self.module):
            return forward(*args, **kwargs)
        if _has_cache(args, kwargs):  # a second run would extend the cache again
            warnings.warn(
                "chunk_backbone cannot checkpoint a call that fills a key-value cache. Pass use_cache=False to train, "
                "or use torch.no_grad() to generate.",
                stacklevel=1,
            )
            return forward(*args, **kwargs)
        # Only the hidden states go through checkpoint's arguments: the masks and rotary tables are shared between
        # blocks, and offloading would copy them for each.
        hidden, values[place] = values[place], None
        count, names = len(args), list(kwargs)
        storage = offloading(hidden.device) if self.offload else contextlib.nullcontext()
        kept, has_run = None, False
        if self.with_attention is not None:
            kept = KeptAttention(storage if isinstance(storage, saved_tensors_hooks) else None)

        def run(hidden: Tensor) -> Any:
            nonlocal has_run
            given, is_replay, has_run = [*values[:place], hidden, *values[place + 1 :]], has_run, True
            keeping = contextlib.nullcontext() if kept is None else self._keeping(kept, is_replay)
            with _inside("checkpoint", hidden), keeping:
                return call_compiled(compiler, forward, *given[:count], **dict(zip(names, given[count:], strict=True)))

        with storage:
            return checkpoint(self.module, run, hidden, values)

    @contextlib.contextmanager
    def _keeping(self, kept: KeptAttention, is_replay: bool) -> Iterator[None]:
        assert self.with_attention is not None
        if is_replay and not self.with_attention:  # by now every block has run
            warnings.warn(
                "keep_attention found no fused attention kernel in the model's blocks, so backward runs attention "
                'again. Use attn_implementation="sdpa" or scaled_dot_product_attention, and on the CPU no attention '
                "dropout.",
                stacklevel=1,
            )
        with kept.running(is_replay=is_replay):
            yield
        if kept.calls:
            self.with_attention.add(self.name)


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
            _running.inside,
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
            with _inside("chunk"):
                return call(*chunk)

        part = TokenWise(self.name, function, self.module, copy=verdict.growth > 4, is_compiled=compiler is not None)
        if inside == "checkpoint":
            part.overwrite = part.copy
            part.checks_inputs = not part.copy and all(x is not _running.block_input for x in inputs)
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


def _has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))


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


def _has_borrowed_weights(module: nn.Module) -> bool:
    """``functional_call`` takes its weights back before backward could use them again. FSDP1 brings its own back."""
    return not all(isinstance(parameter, nn.Parameter) for parameter in module.parameters()) and not is_under_fsdp(
        module
    )


def _unfit_parameters(module: nn.Module, parts: list[nn.Module]) -> str | None:
    parameters = list(module.parameters())
    if any(map(is_fsdp_unit, parts[1:])) or any(is_dtensor(p) or hasattr(p, "ds_id") for p in parameters):
        return "it is sharded inside, so each chunk would communicate"
    if _has_borrowed_weights(module):
        return "its parameters are swapped in for the call"
    if any(map(has_gradient_hooks, parameters)) or any(map(has_gradient_hooks, parts[1:])):
        return "a hook would see each chunk's gradient"
    return None
