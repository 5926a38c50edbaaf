"""The attributes that objects had in releases 0.1.0 and 0.2.0, turned into today's."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

State = dict[str, Any]
Upgraded = tuple[State, Callable[[], None]]

# Classes that held only what was learned from a model, or the state of a run.
DROPPED = ("Conventions", "Entry", "LabelWatch", "LoggedMetrics", "Scored", "StepRecord", "Verdict", "_Running")
_LEARNED_BY_HEAD = ("conventions", "own_ignore_index", "warned", "watch")
_LEARNED_BY_MODULE = ("_extra_stats", "_label_watch", "_last_pass", "_own_ignore_index", "_scored")


class Dropped:
    """Takes the place of such an object, until its owner's upgrade drops it."""

    def __new__(cls, *_: Any) -> "Dropped":
        return super().__new__(cls)


def upgrade(owner: Any, state: State) -> Upgraded:
    """Today's state, and what to do once ``owner`` has it."""
    return _module(owner, state) if isinstance(owner, nn.Module) else _patch(owner, state)


def _patch(patch: Any, state: State) -> Upgraded:
    """Patches were not listed on their module, and the head's had its module under another name."""
    state = {"method": "forward", "active": True, **_without(state, (*_LEARNED_BY_HEAD, "judged"))}
    if "model" in state:
        state = {"other_guesses": [], "module": state["model"], **_without(state, ("model",))}
    if "verdicts" in state:  # they rest on a few tokens, so each part is judged again
        state["verdicts"].update(dict.fromkeys(state["verdicts"]))
        state["known"] = {}
    return state, partial(_list_patch, patch, state.get("info"))


def _list_patch(patch: Any, info: Any) -> None:
    if info is not None:
        patch.info = info
    if patch.active:
        listed = _package("model.patch").INSTALLED
        vars(patch.module)[listed] = (*vars(patch.module).get(listed, ()), patch)


def _module(module: Any, state: State) -> Upgraded:
    info = state.get("_last_pass") or getattr(state.get("_step_record"), "head", None)
    if state.get("_found_head") is not None:
        state["_found_head"][1].remove()  # it was never installed, so it must not be listed

    def keep_head_info() -> None:
        module.chunked_step.head = info

    return _without(state, _LEARNED_BY_MODULE), keep_head_info


def train_without_cache(module: Any, args: tuple[Any, ...], kwargs: State) -> Any:
    """The pre-hook that ``chunk_backbone`` registered in 0.2.0. It changes the arguments as today's patch does."""
    backbone = _package("backbone.blocks")
    if not _package("model.patch").patches_in(module, backbone.CheckpointedBlock):
        return None
    patch = backbone.WithoutCache("", module)
    patch.previous = lambda *args, **kwargs: (args, kwargs)
    return patch(*args, **kwargs)


def _without(state: State, names: tuple[str, ...]) -> State:
    return {name: value for name, value in state.items() if name not in names}


def _package(path: str) -> Any:
    """A layer above this one, which is loaded by the time that a pickle is."""
    return importlib.import_module(f"lit_chunkce.{path}")
