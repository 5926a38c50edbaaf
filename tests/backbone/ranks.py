"""What each of two ranks runs. They get different rows, and are compared with one plain process."""

import copy

import lightning
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lit_chunkce as lc
from lit_chunkce.pretrained.parallel import shard_gpt
from tests import toys
from tests.backbone.models import VOCAB, Block, LitGPT, documents, loss_alone, packed, tiny

ROWS = [[[60]], [[1, 1, 1, 2, 2, 3, 50]]]  # one group on rank 0, and two on rank 1
CLOSE = {"rtol": 2e-4, "atol": 2e-5}


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "c10d" in func.namespace
        return func(*args, **(kwargs or {}))


def make(kind):
    model = LitGPT() if kind == "plain" else tiny(kind)
    return model, model.transformer.h if kind == "plain" else model.model.layers


def whole_gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in found.items()}


def expected_gradients(plain):
    loss_alone(
        plain, [pair for rank in (0, 1) for pair in documents(packed(ROWS[rank], 60, rank), ROWS[rank])]
    ).backward()
    return whole_gradients(plain)


def own_batch():
    return packed(ROWS[dist.get_rank()], 60, dist.get_rank())


def step(model):
    model.zero_grad()
    with lc.separate_documents(model, own_batch()) as inputs:
        loss = model(**inputs).loss
    loss.backward()


def fsdp2(kind, units):
    original, counts = make(kind)[0], []
    expected = expected_gradients(copy.deepcopy(original))
    for chunked in (False, "before", "after"):
        model, blocks = make(kind)
        model.load_state_dict(original.state_dict())
        lc.chunk_head(lc.chunk_backbone(model, chunk_size=7) if chunked == "before" else model)
        inner = {"blocks": [], "parts": [block.mlp for block in blocks if units == "parts"]}
        inner["layers"] = [block.mlp.up_proj for block in blocks if units == "layers"]
        for module in (*inner[units], *blocks, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        if chunked == "after":
            lc.chunk_backbone(model, chunk_size=7, keep_attention=True)
        step(model)
        with Collectives() as collectives:
            step(model)
        counts.append(collectives.count)
        assert_close(whole_gradients(model), expected, **CLOSE)
        if chunked:
            is_chunked = any(name.endswith(("mlp", "feed_forward")) for name in lc.backbone_info(model).chunked)
            assert is_chunked == (units != "layers")
    assert units != "blocks" or counts[0] == counts[1] == counts[2] > 0, counts
    with pytest.raises(ValueError, match="needs position_ids"):
        lc.ChunkedLMModule(model).chunked_loss(
            {"input_ids": torch.ones(1, 4).long(), "attention_mask": torch.tensor([[1, 1, 2, 2]])}
        )


def fsdp1(use_orig_params):
    model = LitGPT()
    plain = copy.deepcopy(model)
    expected_gradients(plain)
    lc.chunk_head(lc.chunk_backbone(model, chunk_size=7))
    policy, cpu = ModuleWrapPolicy([Block]), torch.device("cpu")
    wrapped = FullyShardedDataParallel(model, device_id=cpu, auto_wrap_policy=policy, use_orig_params=use_orig_params)
    step(wrapped)
    assert "transformer.h.0.mlp" in lc.backbone_info(wrapped).chunked
    toys.sgd(wrapped.parameters()).step(), toys.sgd(plain.parameters()).step()
    with FullyShardedDataParallel.summon_full_params(wrapped):
        assert_close([parameter.clone() for parameter in model.parameters()], list(plain.parameters()), **CLOSE)


def ddp_trainer(kind):
    model, reductions = make(kind)[0], []
    plain = copy.deepcopy(model)
    expected_gradients(plain)
    toys.sgd(plain.parameters()).step()

    def counted(state, bucket):
        reductions.append(bucket.index())
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    class Counting(lightning.Callback):
        def on_train_start(self, trainer, module):
            trainer.strategy.model.register_comm_hook(None, counted)

    module = lc.ChunkedLMModule(model, chunk_backbone={"chunk_size": 7}, **toys.SGD)
    trainer = toys.trainer(strategy="ddp", devices=2, use_distributed_sampler=False, callbacks=[Counting()])
    trainer.fit(module, toys.loader([own_batch()]))
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)
    assert reductions == [0]


def tensor_parallel():
    model, batch = lc.GPT(VOCAB + 1, 16), packed()
    plain = copy.deepcopy(model)
    loss_alone(plain, documents(batch)).backward()
    module = lc.ChunkedLMModule(model, chunk_backbone={"chunk_size": 7})
    shard_gpt(model, init_device_mesh("cpu", (1, 2), mesh_dim_names=("data_parallel", "tensor_parallel")))
    module.chunked_loss(batch).loss.backward()
    assert_close(whole_gradients(model), whole_gradients(plain), **CLOSE)
    assert "would communicate" in lc.backbone_info(model).whole["blocks.0.feed_forward"]
