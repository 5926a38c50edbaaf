"""The private state of torch's modules and tensors that trying a model out needs."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from lit_chunkce._compat import private
from lit_chunkce._compat.capture import is_fsdp_managed, wrapped_module

_FEATURE = "Trying a model's parts"
PARAMETERS = "_parameters"
_HOOKS = [name for name, value in vars(nn.Module()).items() if "hook" in name and isinstance(value, dict)]
_NO_BOOKKEEPING = frozenset({PARAMETERS})
# FSDP2 adds the hooks that reshard before a save or a load only once, in the first forward, which may be a trial.
_OF_FSDP = _NO_BOOKKEEPING | {"_state_dict_pre_hooks", "_load_state_dict_pre_hooks"}
_OF_ZERO_3 = ("ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn")


def manages_itself(module: nn.Module) -> bool:
    """Whether its attributes belong to a strategy's wrapper or to a lazy initialisation, and must not be put back."""
    return wrapped_module(module) is not None or "_initialize_hook" in vars(module)


def bookkeeping_names(module: nn.Module) -> frozenset[str]:
    """The attributes through which FSDP, ZeRO-3 and offloading swap the module's weights."""
    state = vars(module)
    if is_fsdp_managed(module):  # FSDP1 sets views of its flat parameter
        return _OF_FSDP | {name for name, x in state.items() if isinstance(x, Tensor) and x._base is not None}
    if "ds_id" in state or "ds_grads_remaining" in state:
        return _NO_BOOKKEEPING | {name for name in state if name.startswith(_OF_ZERO_3)}
    return _NO_BOOKKEEPING


def copyable_attributes(module: nn.Module, hooks: bool) -> dict[str, Any]:
    """The module's attributes, less the compiled call, which is bound to it."""
    state = {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}
    state[PARAMETERS] = dict(module._parameters)  # DeepSpeed has a dict of its own kind
    return state if hooks else state | {name: OrderedDict() for name in _HOOKS}


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Whether ``register_hook`` was called on it."""
    return bool(private(parameter, "_backward_hooks", _FEATURE))
