"""Shared prefixes, Muon, MFU and loss spikes on several ranks, against one process."""

import copy
import json
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.testing import assert_close

import lit_chunkce as lc
from tests import toys
from tests.callbacks.test_loss_spikes import Counting
from tests.distributed.cases import assert_same_weights, on_the_cpu


def runner(strategy, **options):
    if strategy != "ddp":
        strategy = ModelParallelStrategy(*strategy)
    return toys.trainer(devices=dist.get_world_size(), strategy=strategy, use_distributed_sampler=False, **options)


def one_rank_shares_prefixes_and_mfu_covers_both(strategy):
    model, batches = lc.GPT(toys.VOCAB, dim=8), [toys.make_batch() for _ in range(2)]
    for name in ("input_ids", "labels"):
        batches[0][name][1, :6] = batches[0][name][0, :6]
    batches[0]["input_ids"][:, 6] = batches[0]["labels"][:, 6] = torch.tensor([1, 2])
    plain = toys.train_plainly(copy.deepcopy(model), [batches] * 2)
    module, now = lc.ParallelGPTModule(model, share_prefixes=True, **toys.SGD), [0.0]
    clock = LambdaCallback(on_before_backward=lambda *_: now.__setitem__(0, now[0] + 1))
    trainer = runner(strategy, callbacks=[lc.ProgressLogger(peak_flops=1), clock])
    with warnings.catch_warnings(), mock.patch.object(time, "perf_counter", side_effect=lambda: now[0]):
        warnings.filterwarnings("error", "share_prefixes")
        trainer.fit(module, toys.loader([batches[dist.get_rank()]] * 2))
    assert_same_weights(module, plain)
    flops = 6 * (34 * 2 * 12 * 8**2 + 36 * 8 * toys.VOCAB) + 2 * 12 * 8 * (4 * 55 - 21)
    assert trainer.callback_metrics["train/mfu"] == pytest.approx(flops / 2)


def muon_when_sharded(sizes, folder):
    """Each step is compared on the same gradients, since Muon rounds them to bfloat16."""
    start, batches = lc.GPT(38, dim=8, layers=1), toys.loader([toys.make_batch() for _ in range(3)])
    options = {"optimizer": "muon", "learning_rate": 0.01, "schedule": "constant", "warmup_steps": 0}
    whole, module = (lc.ParallelGPTModule(copy.deepcopy(start), **options) for _ in range(2))
    optimizer = whole.configure_optimizers()["optimizer"]

    def follow(*_):
        for own, weight in zip(whole.parameters(), module.parameters(), strict=True):
            own.grad = weight.grad.full_tensor() if hasattr(weight.grad, "full_tensor") else weight.grad.clone()
        optimizer.step()

    def save(trainer, *_):
        if trainer.global_step == 2:
            trainer.save_checkpoint(f"{folder}/two.ckpt")

    hooks = LambdaCallback(on_before_optimizer_step=follow, on_train_batch_end=save)
    runner(sizes, callbacks=[hooks]).fit(module, batches)
    assert_same_weights(module, whole)
    resumed = lc.ParallelGPTModule(copy.deepcopy(start), **options)
    runner(sizes).fit(resumed, batches, ckpt_path=f"{folder}/two.ckpt")
    assert_close(
        *([p.to_local() if hasattr(p, "to_local") else p for p in one.parameters()] for one in (resumed, module)),
        rtol=0,
        atol=0,
    )


def muon_is_refused_under_fsdp1():
    trainer = toys.trainer(devices=2, strategy=on_the_cpu(FSDPStrategy)())
    with pytest.raises(ValueError, match="needs whole matrices"):
        trainer.fit(lc.ChunkedLMModule(toys.Plain(), optimizer="muon"), toys.loader([toys.make_batch()]))


def a_spike_on_another_rank(folder):
    ids = torch.randint(1, 3, (12, 2, 8))
    if dist.get_rank() == 1:
        ids[9, 1] = torch.arange(20, 28)
    runner("ddp", default_root_dir=folder).fit(lc.ChunkedLMModule(Counting(), learning_rate=0), toys.loader(list(ids)))
    dist.barrier()
    (spike,) = map(json.loads, Path(folder, "loss_spikes.jsonl").read_text().splitlines())
    assert spike["records"][0].items() >= {"rank": 1, "batch": 9, "batch_row": 1}.items()
