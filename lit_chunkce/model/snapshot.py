"""Note what a forward may change in a model, and put it back. Trials and replays are both built on this."""

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress, filterfalse
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import has_values, version_of
from lit_chunkce._compat.modules import PARAMETERS, bookkeeping_names, manages_itself
from lit_chunkce._origin import package_of
from lit_chunkce._untraced import untraced
from lit_chunkce.model.override import plain_type
from lit_chunkce.model.random_state import capture_random_state, drawing_device, restore_random_state
from lit_chunkce.model.state_objects import carries_state, read_slots, write_slots

SMALL = 2**20  # elements. Running statistics have fewer; masks, tables and quantised weights may have more.
_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, list, set, deque})
# How to read and to set the state of a generator that a module keeps for itself.
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda own: own.bit_generator.state, lambda own, to: setattr(own.bit_generator, "state", to)),
}
_OTHERS = frozenset({*_GENERATORS, Tensor})


class Attributes:
    """What the modules hold: modes, settings, submodules, hooks, generators, and which tensors, but not their values.

    It looks into containers and into objects that carry state. Which tensor stands for a parameter is left out, since
    sharding and offloading swap those as they go.

    Args:
        parts: The modules.
        given: Other values to note, such as a call's arguments.
        owner: The module whose package's objects count as state. By default the first of ``parts``.
    """

    def __init__(self, parts: Collection[nn.Module], given: Iterable[Any] = (), owner: nn.Module | None = None) -> None:
        self.package = package_of(plain_type(next(iter(parts)) if owner is None else owner))
        self.parts = [(part, vars(part).copy()) for part in parts if not manages_itself(part)]
        self.skipped = {id(state[name]) for part, state in self.parts for name in bookkeeping_names(part)}
        self.containers: dict[int, tuple[Any, Any]] = {}
        self.empty: list[Any] = []  # a module has a dozen dicts for hooks, so these are kept the cheapest way
        self.objects: dict[int, tuple[Any, dict[Any, Any]]] = {}  # each with what its slots hold
        self.generators: list[tuple[Any, Any]] = []
        self.tensors: dict[int, Tensor] = {}  # buffers and plain attributes
        weights = chain.from_iterable(state[PARAMETERS].values() for _, state in self.parts)
        # PEFT freezes the adapters that it switches off.
        self.trainable = [(weight, weight.requires_grad) for weight in weights if isinstance(weight, nn.Parameter)]
        values = [*chain.from_iterable(state.values() for _, state in self.parts), *given]
        while values:
            values = self._note(values)

    def _note(self, values: list[Any]) -> list[Any]:
        """Returns what the containers among them hold. It runs for each block in each step, hence ``itertools``."""
        kinds, held = list[Any](map(type, values)), list[Any]()
        for value in compress(values, map(_OTHERS.__contains__, kinds)):
            if type(value) is not Tensor:
                self.generators.append((value, _GENERATORS[type(value)][0](value)))
            elif id(value) not in self.skipped:
                self.tensors[id(value)] = value
        containers = list(compress(values, map(_CONTAINERS.__contains__, kinds)))
        opened = {kind for kind in set(kinds) if issubclass(kind, tuple) or carries_state(kind, self.package)}
        for value in compress(values, map(opened.__contains__, kinds)):
            if isinstance(value, tuple):
                held += value
            elif id(value) not in self.objects and id(value) not in self.skipped:
                self.objects[id(value)] = value, (slots := read_slots(value))
                held += [getattr(value, "__dict__", None), *slots.values()]
                if isinstance(value, tuple(_CONTAINERS)):
                    containers.append(value)
        self.empty += filterfalse(None, containers)
        for value in filter(None, containers):
            if (key := id(value)) not in self.containers and key not in self.skipped:
                self.containers[key] = value, dict(value) if isinstance(value, dict) else list(value)
                held += value.values() if isinstance(value, dict) else value
        return held

    def swap_tensors(self, swaps: dict[int, Tensor]) -> None:
        """From now on, note these tensors in place of those with the keys' ids."""
        contents: Any
        for _, contents in (*self.parts, *self.containers.values(), *self.objects.values()) if swaps else ():
            for key, value in contents.items() if isinstance(contents, dict) else enumerate(contents):
                if id(value) in swaps:
                    contents[key] = swaps[id(value)]
        self.tensors = {id(new): new for key, old in self.tensors.items() for new in [swaps.get(key, old)]}

    def restore(self) -> None:
        """It writes only what has changed, so other threads see the rest of the model whole."""
        for part, saved in self.parts:
            if not _is_same(state := vars(part), saved):
                skipped = bookkeeping_names(part)
                for name in state.keys() - saved.keys() - skipped:
                    del state[name]
                state.update({name: value for name, value in saved.items() if name not in skipped})
        for container, saved in self.containers.values():
            if not _is_same(container, saved):
                container.clear()
                (container.update if isinstance(container, (dict, set)) else container.extend)(saved)
        for value, slots in self.objects.values():
            write_slots(value, slots)
        for container in filter(None, self.empty):
            if id(container) not in self.skipped:
                container.clear()
        for generator, position in self.generators:
            _GENERATORS[type(generator)][1](generator, position)
        for parameter, is_trainable in self.trainable:
            if parameter.requires_grad != is_trainable:
                parameter.requires_grad_(is_trainable)


def _is_same(container: Any, saved: Any) -> bool:
    """By identity, since comparing tensors would wait for the device."""
    if len(container) != len(saved) or not all(map(is_, container, saved)):
        return False
    return not isinstance(saved, dict) or all(map(is_, container.values(), saved.values()))


class Snapshot:
    """A model's attributes, the values of its small buffers, and the random streams."""

    @untraced
    def __init__(self, model: nn.Module) -> None:
        self.attributes = Attributes(list(model.modules()))
        devices = {torch.device("cpu"), *(drawing_device(parameter) for parameter, _ in self.attributes.trainable)}
        self.random_states = {device: capture_random_state(device) for device in devices}
        self.values: dict[int, tuple[Tensor, Tensor]] = {}
        self.versions = [(parameter, version_of(parameter)) for parameter, _ in self.attributes.trainable]
        for tensor in self.attributes.tensors.values():
            if has_values(tensor) and tensor.numel() < SMALL and tensor.layout is torch.strided:
                self.keep_value(tensor)

    def keep_value(self, tensor: Tensor) -> None:
        """Put back this tensor's values too."""
        if id(tensor) not in self.values:
            self.values[id(tensor)] = tensor, tensor.detach().clone()

    @untraced
    def restore(self) -> None:
        for device, state in self.random_states.items():
            restore_random_state(state, device)
        if any(version_of(weight) != version and id(weight) not in self.values for weight, version in self.versions):
            return  # an attribute may say that the weights were changed, as RWKV's does when it rescales them
        self.attributes.restore()
        for tensor, saved in self.values.values():
            if (tensor.dtype, tensor.device) != (saved.dtype, saved.device):  # a strategy has cast or moved it
                continue
            with torch.inference_mode(tensor.is_inference()):
                if tensor.shape != saved.shape:
                    tensor.data = saved.clone()
                elif not torch.equal(tensor, saved):
                    tensor.data.copy_(saved)
