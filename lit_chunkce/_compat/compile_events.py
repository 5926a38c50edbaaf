"""What lets module hooks come and go without making ``torch.compile`` compile again.

The compiler puts no guard on the hooks of a module whose call it could trace straight into ``forward``. So it is enough
to take ours off whenever it compiles, and to keep off the other modules.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import nn

from lit_chunkce._compat import private

_FEATURE = "Naming the module at a memory peak"


@contextlib.contextmanager
def around_each_compile(before: Callable[[object], None], after: Callable[[object], None]) -> Iterator[None]:
    handler = private(torch, "_dynamo.callback_handler", _FEATURE)
    handler.register_start_callback(before)
    handler.register_end_callback(after)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # torch.compiler.reset() has removed them
            handler.remove_start_callback(before)
            handler.remove_end_callback(after)


def without_guarded_hooks(modules: list[nn.Module]) -> list[nn.Module]:
    """Those of ``modules`` on which another hook cannot fail a guard."""
    if not private(torch, "_dynamo.convert_frame.FRAME_COUNTER", _FEATURE):  # nothing has been compiled
        return modules
    if not private(torch, "_dynamo.config.skip_nnmodule_hook_guards", _FEATURE):
        return []
    return [module for module in modules if _is_traced_straight(module)]


def _is_traced_straight(module: nn.Module) -> bool:
    """Otherwise the compiler traces ``nn.Module``'s own call, which looks at the hooks."""
    has_hooks = any(private(module, table, _FEATURE) for table in ("_forward_hooks", "_forward_pre_hooks"))
    has_own_call = type(module).__call__ is not nn.Module.__call__ or "forward" in vars(module)
    return not (has_hooks or has_own_call) and inspect.isfunction(inspect.getattr_static(module, "forward"))
