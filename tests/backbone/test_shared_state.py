"""Blocks that pass state to each other, which a replay has to find as the first pass did."""

import collections
import copy
import dataclasses
import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lit_chunkce as lc
from benchmarks import architectures, packed_architectures
from tests.toys import gradients

IDS = torch.randint(50, (2, 16), generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass
class Fields:
    gate: object = None


@dataclasses.dataclass(slots=True)
class Slots:
    gate: object = None


class OwnDict(dict):
    pass


def by_key(state):
    return lambda: state[0], lambda value: state.__setitem__(0, value)


def by_name(state):
    return lambda: state.gate, lambda value: setattr(state, "gate", value)


# How to make the state, and how to read and to write it.
STATES = {
    "dict": (dict, by_key),
    "own dict": (OwnDict, by_key),
    "UserDict": (collections.UserDict, by_key),
    "list": (list, lambda state: (lambda: state[-1], state.append)),
    "namespace": (types.SimpleNamespace, by_name),
    "dataclass": (Fields, by_name),
    "slots": (Slots, by_name),
    "nested": (lambda: (1, Fields([Slots()])), lambda state: by_name(state[1].gate[0])),
    "module": (nn.Identity, by_name),
}


class Block(nn.Module):
    def __init__(self, access, state):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))
        self.access, self.state = access, state

    def forward(self, x, state=None):
        read, write = self.access(self.state if state is None else state)
        x = x + self.mlp(x) * read()
        write(x.sin())
        return x


class Model(nn.Module):
    def __init__(self, make, access, is_argument=True):
        super().__init__()
        self.make, self.access, self.state = make, access, None if is_argument else make()
        self.embed, self.lm_head = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.blocks = nn.ModuleList(Block(access, self.state) for _ in range(3))

    def forward(self, ids):
        x, state = self.embed(ids), self.make() if self.state is None else self.state
        read, write = self.access(state)
        write(x.cos())
        for block in self.blocks:
            x = block(x, state) if self.state is None else block(x)
        self.last = read
        return self.lm_head(x + read())


@pytest.mark.parametrize("is_argument", [True, False])
@pytest.mark.parametrize("kind", STATES)
def test_each_block_reads_what_the_one_before_it_wrote(kind, is_argument):
    plain = Model(*STATES[kind], is_argument)
    chunked = lc.chunk_backbone(copy.deepcopy(plain), chunk_size=4)
    for _ in range(2):
        found = [(gradients(model, model(IDS).square().mean()), model.last()) for model in (chunked, plain)]
        assert_close(*found, rtol=1e-4, atol=1e-6)


def test_a_tensor_argument_that_is_changed_in_place_is_refused():
    def in_place(state):
        return state.clone, lambda value: state.copy_(value.detach().mean())

    model = lc.chunk_backbone(Model(lambda: torch.ones(()), in_place), chunk_size=4)
    with pytest.raises(RuntimeError, match="An argument of Block was modified by an inplace operation"):
        model(IDS).sum().backward()


def test_a_model_that_shares_keys_is_freed_after_its_trials():
    model = lc.chunk_backbone(architectures.build("kolibri1_1", "Kolibri1_1ForCausalLM", keep_depth=True))
    with lc.separate_documents(model, packed_architectures.packed_batch()) as inputs:
        model(**inputs).logits.sum().backward()
    block = weakref.ref(model.model.layers[0])
    del model, inputs
    gc.collect()
    assert block() is None
