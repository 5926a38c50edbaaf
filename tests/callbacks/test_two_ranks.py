"""What the callbacks log on two real processes, and how often these talk."""

import contextlib
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import lit_chunkce as lc
from lit_chunkce import ByPosition, ProgressLogger
from lit_chunkce.estimate.api import estimate_memory
from tests import toys
from tests.distributed.pool import Pool
from tests.toys import causal_loss, loader, make_batch


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    made = Pool(2, tmp_path_factory.mktemp("ranks"))
    yield made
    made.close()


def collectives_of(hook, callbacks, counts):
    """Count the collectives that these callbacks make in one of their hooks, by step."""

    def counting(original):
        def call(trainer, *arguments):
            with contextlib.ExitStack() as stack:
                names = ("all_reduce", "all_gather", "barrier", "broadcast", "all_gather_object")
                spies = [stack.enter_context(mock.patch.object(dist, n, wraps=getattr(dist, n))) for n in names]
                original(trainer, *arguments)
            counts[trainer.global_step] = counts.get(trainer.global_step, 0) + sum(spy.call_count for spy in spies)

        return call

    for callback in callbacks:
        setattr(callback, hook, counting(getattr(callback, hook)))


def logged_steps():
    rank, counts = dist.get_rank(), {}
    metrics = [lc.TokenCount(), ByPosition(lc.TokenCount(), [4])]
    module = toys.Subclassed(types=["a", "b"], token_bytes=[1] * 37, metrics=metrics, learning_rate=0)
    batches = [make_batch(5, seed=0), make_batch(14, seed=1) | {"num_words": torch.tensor([2, 3])}]
    whole = toys.joined([{name: batch[name] for name in batches[0]} for batch in batches])
    loss = causal_loss(module(whole), whole["labels"])
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, module.parameters()))
    callbacks = [ProgressLogger(), lc.BackwardMemoryMonitor()]
    trainer = toys.trainer(devices=2, strategy="ddp", use_distributed_sampler=False, callbacks=callbacks)
    module.trainer = trainer
    ours = [callback for callback in trainer.callbacks if isinstance(callback, lc.MetricsLogger)] + callbacks
    collectives_of("on_train_batch_end", ours, counts)
    trainer.log_every_n_steps = 3
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, loader([batches[rank]] * 4), loader([batches[rank]]))
    assert not [warning for warning in caught if "sync_dist" in str(warning.message)]
    assert counts == {1: 2, 2: 0, 3: 2, 4: 1}  # step 2 is not logged, and the monitor records steps 1 and 3
    logged = trainer.callback_metrics
    for stage in ("train", "val"):
        assert logged[f"{stage}/loss"].item() == pytest.approx(loss.item(), rel=1e-6)
        assert [logged[f"{stage}/tokens{part}"] for part in ("", "/a", "/b")] == [19, 14, 5]
        assert [logged[f"{stage}/tokens_by_position/{part}"] for part in ("0-3", "4+")] == [9, 10]
        assert f"{stage}/word_perplexity" in logged  # though only one rank's batch had the field
    assert logged["train/tokens_seen"] == 4 * 40
    assert logged["train/grad_norm"].item() == pytest.approx(norm.item(), rel=1e-5)


def sharded():
    def spike(module, inputs):
        torch.empty(dist.get_rank() * 30 * 2**20, dtype=torch.uint8)

    model, ids, monitor = lc.GPT(64, 32, 2, 1), torch.randint(64, (2, 10)), lc.BackwardMemoryMonitor()
    size = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(causal_loss(model(ids), ids), model.parameters()))
    model.blocks[1].up.register_forward_pre_hook(spike)
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = toys.trainer(devices=2, strategy=strategy, callbacks=[monitor, ProgressLogger()])
    trainer.fit(Sharded(model), loader([ids] * 2))
    record = monitor.history[0]
    assert record["peak_module"] == "model.blocks.1.up"  # on rank 0 too, whose own peak is elsewhere
    assert record["parameters_mib"] == pytest.approx(size / 2)
    assert trainer.callback_metrics["train/grad_norm"].item() == pytest.approx(norm.item(), rel=1e-5)


class Sharded(lc.ChunkedLMModule):
    def configure_model(self):
        for part in (*self.model.blocks, self.model):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def estimates():
    # With short rows a sharded step peaks among buffers in flight, which differ from run to run.
    for is_sharded, length in [(False, 256), (True, 1024)]:
        model, monitor = lc.GPT(4096, 128, 4), lc.BackwardMemoryMonitor(1)
        size = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
        estimate = estimate_memory(
            model, seq_len=length, device="cpu", chunk_head=True, data_parallel=2, sharded=is_sharded
        )
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if is_sharded else "ddp"
        trainer = toys.trainer(devices=2, strategy=strategy, callbacks=[monitor], use_distributed_sampler=False)
        gc.collect()
        trainer.fit(
            (Sharded if is_sharded else lc.ChunkedLMModule)(model), loader([torch.randint(4096, (1, length))] * 2)
        )
        first, second = monitor.history
        unrelated = first["baseline_mib"] - (size / 2 if is_sharded else size)
        assert estimate.peak_mib == pytest.approx(second["peak_mib"] - unrelated, rel=0.1)


@pytest.mark.parametrize("case", [logged_steps, sharded, estimates])
def test_on_two_ranks(pool, case):
    pool.run(case)
