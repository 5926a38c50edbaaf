"""Step out of ``torch.compile`` for our own bookkeeping, and back into it for the model's code."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lit_chunkce._compat import private

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])
Compiler = Any  # dynamo's callback, which stands for one call of torch.compile with its options
_FEATURE = "Compiling chunked blocks"
_frames = private(torch, "_C._dynamo.eval_frame", _FEATURE)


def only_inlined(function: Function) -> Function:
    """Compiled callers trace through it, but it gets no graphs of its own.

    A function that all patches share would soon reach dynamo's limit on those, and nothing under it would be compiled.
    """
    private(torch, "_dynamo.eval_frame.skip_code", _FEATURE)(function.__code__)
    return function


def with_compiler(function: Callable[..., Value]) -> Callable[..., Value]:
    """A method that is not compiled. After ``self``, it gets the compiler that its caller runs under, or None."""

    def checked(self: Any, compiler: Compiler, *args: Any) -> Value:
        return function(self, None if compiler is None or _records_cuda_graphs(compiler) else compiler, *args)

    untraced = torch.compiler.disable(checked)
    running_compiler = getattr(_frames, "get_eval_frame_callback", lambda: None)  # without it, blocks run uncompiled

    def method(self: Any, *args: Any) -> Value:
        return untraced(self, running_compiler(), *args)  # type: ignore[no-any-return]

    return torch.compiler.disable(method, recursive=False)  # type: ignore[no-any-return]


def call_compiled(compiler: Compiler, function: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Value:
    """Call ``function`` under this compiler, or plainly if there is none.

    A recomputation has to run the graph that forward ran. By default dynamo tries the newest graph first, which may
    by then be one for dynamic shapes. So it is told to try the oldest first, as torch advises for checkpointing. That
    is not undone, since torch cannot say what the user had set.
    """
    if compiler is None:
        return function(*args, **kwargs)
    private(_frames, "_set_lru_cache", _FEATURE)(False)
    before = _frames.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        _frames.set_eval_frame(before)


def _records_cuda_graphs(compiler: Compiler) -> bool:
    """A CUDA graph overwrites its outputs at its next run, and expects one backward for each forward."""
    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    config = getattr(compiler, "config", None)
    is_inductors = isinstance(config, dict) and config.get("triton.cudagraphs", False)
    return bool(is_inductors) or getattr(compiler, "compiler_name", None) == "cudagraphs"
