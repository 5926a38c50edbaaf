"""What each rank runs. Ranks get different data, and are compared with one plain process."""

import copy
import os
from contextlib import nullcontext
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close
from torchdata.stateful_dataloader import StatefulDataLoader

import lit_chunkce as lc
from benchmarks.measure import peak_bytes
from lit_chunkce.backbone.find_blocks import find_blocks
from lit_chunkce.pretrained.parallel import shard_gpt
from tests import reference as ref
from tests import toys
from tests.distributed import sequence_models as packed
from tests.toys import SGD, VOCAB, Plain, Subclassed, causal_loss, make_batch

TARGETS = [0, 9, 1, 18, 5, 0, 0, 0, 7, 2, 11, 3]  # a rank with no targets, and a short last window


def share(rank, ranks, accumulate):
    """This rank's batches, and each optimizer step's batches on all ranks."""
    batches = [make_batch(targets, seed=index) for index, targets in enumerate(TARGETS[: 5 * ranks])]
    size = accumulate * ranks
    return batches[rank::ranks], [batches[start : start + size] for start in range(0, len(batches), size)]


def assert_same_weights(trained, plain, root=None):
    with (
        FullyShardedDataParallel.summon_full_params(root)
        if isinstance(root, FullyShardedDataParallel)
        else nullcontext()
    ):
        found = [p.full_tensor() if isinstance(p, DTensor) else p.clone() for p in trained.parameters()]
    assert_close(found, list(plain.parameters()), rtol=1e-5, atol=1e-5)


def on_the_cpu(strategy_class):
    """Lightning refuses FSDP1 on the CPU by exact type, and passes it a device index."""

    class OnCPU(strategy_class):
        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)

        def setup_module(self, module):
            return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **self._fsdp_kwargs)

    return OnCPU


def head_policy(layout):
    return (
        {"auto_wrap_policy": lambda module, recurse, **_: recurse or getattr(module, "out_features", 0) == VOCAB}
        if layout == "own"
        else {}
    )


def shard(model, mesh, layout):
    if layout != "root":
        fully_shard([model.embedding, model.lm_head] if layout == "tied" else model.lm_head, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def trainer_data_parallel(strategy, layout, style, accumulate):
    class Module(Subclassed if style == "subclass" else lc.ChunkedLMModule):
        def configure_model(self):
            if strategy == "fsdp2":
                shard(getattr(self, "model", self), self.device_mesh["data_parallel"], layout)

    tied = layout == "tied"
    plain = Plain(tied)
    torch.manual_seed(0)
    module = Module(tied, **SGD) if style == "subclass" else Module(Plain(tied), **SGD)
    chosen = {
        "ddp": lambda: "ddp",
        "fsdp1": lambda: on_the_cpu(FSDPStrategy)(**head_policy(layout)),
        "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    }[strategy]()
    mine, windows = share(dist.get_rank(), 2, accumulate)
    trainer = toys.trainer(
        devices=2,
        strategy=chosen,
        accumulate_grad_batches=accumulate,
        gradient_clip_val=0.3,
        use_distributed_sampler=False,
    )
    trainer.fit(module, toys.loader(mine), toys.loader(mine))
    assert_same_weights(module, toys.train_plainly(plain, windows, clip=0.3), trainer.strategy.model)
    everything = toys.joined([batch for window in windows for batch in window])
    assert_close(
        trainer.callback_metrics["val/loss"], causal_loss(plain(everything["input_ids"]), everything["labels"]).detach()
    )


class Adapted(nn.Linear):
    """Takes the recomputed pass."""

    def forward(self, hidden):
        return super().forward(hidden) * 2


def fabric_data_parallel(strategy, layout, recomputed):
    model = Plain(layout == "tied", head=Adapted(toys.WIDTH, VOCAB) if recomputed else None)
    plain = copy.deepcopy(model)
    chosen = {
        "ddp": lambda: "ddp",
        "fsdp1": lambda: on_the_cpu(fabric_strategies.FSDPStrategy)(**head_policy(layout)),
        "fsdp2": lambda: fabric_strategies.ModelParallelStrategy(
            lambda m, mesh: shard(m, mesh["data_parallel"], layout), 2, 1
        ),
    }[strategy]()
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=chosen)
    lc.ChunkedLMHook(chunk_size=2).attach(fabric)
    fabric.launch()
    wrapped = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(toys.sgd(wrapped.parameters()))
    mine, windows = share(fabric.global_rank, 2, accumulate=2)
    for start in range(0, len(mine), 2):
        window = mine[start : start + 2]
        optimizer.zero_grad()
        for batch, scale in zip(window, lc.global_mean_scales(window), strict=True):
            fabric.backward(wrapped(batch["input_ids"], labels=batch["labels"]).loss * scale)
        optimizer.step()
    assert_same_weights(model, toys.train_plainly(plain, windows), wrapped._forward_module)


def gathered_once_a_step():
    model, batch = lc.chunk_head(Plain(), chunk_size=1), make_batch(9 * dist.get_rank())
    shard(model, init_device_mesh("cpu", (2,)), "own")
    with torch.profiler.profile() as profile:
        loss = model(batch["input_ids"], labels=batch["labels"]).loss
    loss.backward()
    assert sum(event.name == "gloo:all_gather" for event in profile.events()) == 2  # the root unit and the head


def a_sharded_weight_is_refused():
    model, batch = Plain(), make_batch(seed=dist.get_rank())
    shard(model, init_device_mesh("cpu", (2,)), "own")
    with pytest.raises(ValueError, match="labels differ between the ranks"):
        lc.linear_cross_entropy(torch.randn(2, 10, toys.WIDTH), model.lm_head.weight, batch["labels"])


def logprobs_and_distillation_under_fsdp2():
    student, teacher, mesh = Plain(), Plain(after=lambda z: z * 3), init_device_mesh("cpu", (2,))
    plain, plain_teacher = copy.deepcopy(student), copy.deepcopy(teacher)
    shard(lc.chunk_head(student), mesh, "own")
    shard(teacher, mesh, "own")
    batches = [make_batch(seed=rank) for rank in range(2)]
    ids = batches[dist.get_rank()]["input_ids"]
    logprobs, entropy = lc.model_logprobs(student, ids, labels=ids, return_entropy=True)
    (logprobs + entropy).sum().div(18).backward()
    lc.model_distillation(student, teacher, ids, labels=ids, divergence="reverse_kl").loss.backward()
    ids = toys.joined(batches)["input_ids"]
    z = plain(ids)
    per_token = ref.plain_entropy(z) + ref.plain_divergence(z, plain_teacher(ids).detach(), "reverse_kl")
    (per_token[:, :-1].mean() - causal_loss(z, ids)).backward()
    assert_close([p.grad.full_tensor() for p in student.parameters()], [p.grad for p in plain.parameters()])


def vocabulary_parallel(form, backend, vocab):
    rank, ranks, mesh = dist.get_rank(), dist.get_world_size(), init_device_mesh("cpu", (dist.get_world_size(),))
    hidden, weight, labels = ref.problem(7, 4, vocab)
    weight.data[-1] = weight.data[0] = hidden.data[0] * 9  # a tie for the maximum between two shards
    labels[0] = vocab - 1
    bias, teacher = torch.zeros(vocab, dtype=torch.float64, requires_grad=True), ref.problem(7, 3, vocab)[:2]
    bounds = [0, *range(1, ranks), vocab] if form == "plain" else None
    group = {"vocab_group": dist.group.WORLD} if bounds else {}

    def split(tensor, dim=0):
        if bounds:
            return (
                tensor.detach()
                .narrow(dim, bounds[rank], bounds[rank + 1] - bounds[rank])
                .requires_grad_(tensor.requires_grad)
            )
        return distribute_tensor(tensor.detach(), mesh, [Shard(dim)]).requires_grad_(tensor.requires_grad)

    def compare(ours, theirs):
        shards, upstream = (split(weight), split(bias)), torch.rand(theirs.shape, dtype=torch.float64)
        found = ref.with_gradients(ours(*shards), hidden, *shards, upstream=upstream)
        expected = ref.with_gradients(theirs, hidden, weight, bias, upstream=upstream)
        assert_close(found[:2], expected[:2])
        assert_close(
            [getattr(g, "_local_tensor", g) for g in found[2:]],
            [getattr(split(g), "_local_tensor", split(g)) for g in expected[2:]],
        )

    common = {"backend": backend, "chunk_size": 3, **group}
    options = {
        "softcap": 20.0,
        "logit_scale": 0.7,
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "class_weights": torch.rand(vocab).double(),
        "token_weights": torch.rand(7).double(),
    }
    for chosen in ({}, options, {"reduction": "none"}, {"vocab_size": vocab - 1}):
        y = labels.clamp(max=chosen.get("vocab_size", vocab) - 1)
        compare(
            lambda w, b, y=y, chosen=chosen: lc.linear_cross_entropy(hidden, w, y, bias=b, **common, **chosen),
            ref.plain_loss(hidden, weight, y, bias=bias, **chosen),
        )
    z, mask = ref.plain_logits(hidden, weight, bias), labels >= 0
    compare(
        lambda w, b: lc.token_logprobs(hidden, w, labels, bias=b, return_entropy=True, **common)[1],
        ref.plain_entropy(z) * mask,
    )
    for kind in ("jsd", "forward_kl"):
        z = ref.plain_logits(hidden, weight, bias)
        compare(
            lambda w, b, kind=kind: lc.distillation_loss(
                hidden, w, teacher[0], split(teacher[1]), labels, bias=b, divergence=kind, **common
            ),
            ref.plain_divergence(z, ref.plain_logits(*teacher).detach(), kind)[mask].mean(),
        )
    weight.requires_grad_(False), bias.requires_grad_(False)
    compare(
        lambda w, b: lc.linear_cross_entropy(hidden, w, labels, bias=b, **common),
        ref.plain_loss(hidden, weight, labels, bias=bias),
    )

    z = z.detach().requires_grad_()
    z.data[0, -1] = z.data[0, 0]
    _, stats = lc.linear_cross_entropy(
        z.detach(),
        split(torch.eye(vocab).double()),
        labels,
        return_stats=True,
        extra_stats=("rank", "entropy"),
        **common,
    )
    assert torch.equal(stats.predictions[mask], z.argmax(1)[mask])
    assert torch.equal(stats.rank[mask], ref.plain_rank(z, labels)[mask])
    assert_close(stats.entropy, ref.plain_entropy(z.detach()) * mask)
    logits = split(z, 1)
    found = ref.with_gradients(lc.chunked_cross_entropy(logits, labels, 2, **group), logits)
    expected = ref.with_gradients(nn.functional.cross_entropy(z, labels), z)
    assert_close(found[0], expected[0])
    assert_close(*(getattr(g, "_local_tensor", g) for g in (found[1], split(expected[1], 1))))
    assert lc.TokenAccuracy(2, **group)(logits, labels) == (ref.plain_rank(z, labels)[mask] < 2).double().mean()


def column_parallel_head(output_layout, local_output):
    model, batch = Plain(after=lambda z: z * 2), make_batch(13)
    plain, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    layout = Shard(-1) if output_layout == "shard" else Replicate()
    parallelize_module(
        lc.chunk_head(model), mesh, {"lm_head": ColwiseParallel(output_layouts=layout, use_local_output=local_output)}
    )
    found = toys.gradients(model, model(batch["input_ids"], labels=batch["labels"]).loss)
    expected = toys.gradients(plain, causal_loss(plain(batch["input_ids"]), batch["labels"]))
    assert_close({name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in found.items()}, expected)


def untied_head_is_refused():
    model, batch = lc.chunk_head(Plain(tied=True)), make_batch()
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"lm_head": ColwiseParallel()})
    with pytest.raises(lc.UnsupportedModelError, match="tied"):
        model(batch["input_ids"], labels=batch["labels"])


def tensor_parallel_training(data_ranks):
    model = lc.GPT(VOCAB, 16, 1, 2)
    plain = copy.deepcopy(model)
    module = lc.ParallelGPTModule(model, metrics=[lc.TokenCount()], **SGD)
    mine, windows = share(dist.get_rank() // 2, data_ranks, accumulate=2)
    trainer = toys.trainer(
        devices=2 * data_ranks, strategy=ModelParallelStrategy(data_parallel_size=data_ranks, tensor_parallel_size=2),
        accumulate_grad_batches=2, gradient_clip_val=0.3, use_distributed_sampler=False,
    )  # fmt: skip
    trainer.fit(module, toys.loader(mine), toys.loader(mine))
    assert_same_weights(module, toys.train_plainly(plain, windows, clip=0.3))
    assert model.lm_head.weight is model.embedding.weight
    assert model.lm_head.weight.to_local().shape[0] <= -(-VOCAB // 2)
    assert trainer.callback_metrics["val/tokens"] == sum(TARGETS[: 5 * data_ranks])


def sampled_gradients_under_sharding():
    model, batch = lc.GPT(2000, 16, 1, 2), make_batch()
    model.norm.weight.data.fill_(60)  # a sharp distribution, with a tail to sample
    plain = copy.deepcopy(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data_parallel", "tensor_parallel"))
    shard_gpt(lc.chunk_head(model, gradient_tolerance=0.02), mesh)
    model(batch["input_ids"], labels=batch["labels"]).loss.backward()
    causal_loss(plain(batch["input_ids"]), batch["labels"]).backward()
    assert (
        1e-4
        < ref.relative_error(model.embedding.weight.grad.full_tensor(), plain.embedding.weight.grad.double())
        < 0.03
    )


def replicas_of_a_whole_head_sample_alike():
    torch.manual_seed(0)
    hidden, weight, labels = ref.problem(8, 8, 2000)
    exact, sampled = (
        torch.autograd.grad(lc.linear_cross_entropy(hidden * 4, weight, labels, gradient_tolerance=value), weight)[0]
        for value in (0, 0.05)
    )
    first = sampled.clone()
    dist.broadcast(first, 0)
    assert torch.equal(first, sampled)
    assert ref.relative_error(sampled, exact) > 1e-3


def a_one_device_trainer_keeps_to_itself():
    module, batches = Subclassed(metrics=[lc.TokenCount()], **SGD), [make_batch(3 + dist.get_rank())]
    plain = Plain()
    plain.load_state_dict(module.state_dict())
    trainer = toys.trainer(devices=1)
    trainer.fit(module, toys.loader(batches), toys.loader(batches))
    assert trainer.callback_metrics["val/tokens"] == 3 + dist.get_rank()
    assert_same_weights(module, toys.train_plainly(plain, [batches]))


def split_sequences():
    module, batch = Subclassed(**SGD), make_batch(13, rows=1, length=20, seed=0)
    plain = Plain()
    plain.load_state_dict(module.state_dict())
    whole = {
        "input_ids": batch["input_ids"],
        "shift_labels": nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100),
    }
    mine = {name: value.chunk(2, 1)[dist.get_rank()] for name, value in whole.items()}
    toys.trainer(devices=2, strategy="ddp", use_distributed_sampler=False).fit(module, toys.loader([mine] * 3))
    assert_same_weights(module, toys.train_plainly(plain, [[batch]] * 3))


def metrics_and_memory():
    module = Subclassed(types=["even", "odd", "none"], metrics=[lc.TokenCount()])
    samples = [{"input_ids": make_batch(seed=index)["input_ids"][0], "type_ids": index % 2} for index in range(5)]
    for batch_size in (1, 2):  # the sampler gives each rank one type, and repeats a sample
        loader = torch.utils.data.DataLoader(samples, batch_size=batch_size)
        (logged,) = toys.trainer(devices=2, strategy="ddp").validate(module, loader, verbose=False)
        assert [logged[f"val/tokens{part}"] for part in ("", "/even", "/odd")] == [45, 27, 18]
        assert "val/loss/none" not in logged

    whole_batches = toys.loader([make_batch(3, seed=index) for index in range(5)])
    assert toys.trainer(devices=2, strategy="ddp").validate(module, whole_batches, verbose=False)[0]["val/tokens"] == 15
    on_rank_zero = iter([make_batch(4)][dist.get_rank() :])
    assert toys.trainer(devices=2, strategy="ddp").validate(module, on_rank_zero, verbose=False)[0]["val/tokens"] == 4

    monitor = lc.BackwardMemoryMonitor()
    module.mix.weight.register_hook(lambda _: torch.ones(dist.get_rank() * 30 * 2**18 + 1).data_ptr() and None)
    toys.trainer(devices=2, strategy="ddp", callbacks=[monitor], max_steps=1).fit(module, loader)
    assert monitor.history[0]["backward_spike_mib"] == pytest.approx(30, abs=0.2)


def memory_and_traffic():
    """The formulas in docs/distributed.md."""
    tokens, width, vocab, chunk = 256, 64, 32768, 128
    for ranks in (1, 2, 4):
        group, _ = dist.new_subgroups(ranks)
        hidden, weight, labels = ref.problem(tokens, width, vocab // ranks, torch.float32, ignored=0)

        def step(hidden=hidden, weight=weight, labels=labels, group=group):
            loss, _ = lc.linear_cross_entropy(
                hidden, weight, labels, chunk_size=chunk, vocab_group=group, return_stats=True
            )
            torch.autograd.grad(loss, (hidden, weight))

        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            step()
        sent = sum(call.args[0].nbytes for call in all_reduce.call_args_list)
        assert sent == (0 if ranks == 1 else 4 * tokens * width + 28 * tokens + 16 + 8 * ranks)
        formula = 4 * (vocab // ranks) * (width + chunk) + 4 * tokens * width
        assert formula <= peak_bytes(step) <= 1.06 * formula


def the_mixin_on_a_sharded_root():
    class Whole(lc.ChunkedLMMixin, Plain, lightning.LightningModule): ...

    module, ids = Whole(), make_batch()["input_ids"]
    expected = causal_loss(module(ids), ids)
    assert_close(fully_shard(module, mesh=init_device_mesh("cpu", (2,))).chunked_loss(ids).loss, expected)


def the_monitor_under_fabric_with_uneven_micro_batches():
    monitor, model, ids = lc.BackwardMemoryMonitor(), Plain(), make_batch()["input_ids"]
    model.mix.weight.register_hook(lambda _: torch.ones(dist.get_rank() * 30 * 2**18 + 1).data_ptr() and None)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp", callbacks=[monitor])
    lc.ChunkedLMHook().attach(fabric)
    fabric.launch()
    model, optimizer = fabric.setup(model, toys.sgd(model.parameters()))
    for left in reversed(range(1 + fabric.global_rank)):
        with fabric.no_backward_sync(model, enabled=left > 0):
            fabric.backward(model(ids, labels=ids).loss)
    optimizer.step()
    assert [round(record["backward_spike_mib"]) for record in monitor.history] == [30]


def whitening():
    values, mask = torch.randn(2, 50).double(), torch.rand(2, 50) < torch.tensor([[0.1], [0.9]])
    rank = dist.get_rank()
    assert_close(lc.masked_whiten(values[rank], mask[rank]), lc.masked_whiten(values, mask, sync=False)[rank])


def retrieval_example():
    from examples import retrieval

    encoder, (queries, passages) = retrieval.Retriever(), next(iter(retrieval.pairs(8)))
    plain, rank = copy.deepcopy(encoder), dist.get_rank()
    encoder.retrieve(queries.chunk(2)[rank], passages.chunk(2)[rank])[0].backward()
    logits = plain.embed(plain.queries, queries) @ plain.embed(plain.passages, passages).T * retrieval.SCALE
    nn.functional.cross_entropy(logits, torch.arange(8)).backward()
    for ours, theirs in zip(encoder.parameters(), plain.parameters(), strict=True):
        dist.all_reduce(ours.grad)
        assert_close(ours.grad / 2, theirs.grad)


def resume(strategy, folder):
    os.environ["LIT_CHUNKCE_CACHE"] = folder

    class Stop(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 3:
                raise InterruptedError

    def fit(*callbacks, checkpoint=None):
        lightning.seed_everything(0, verbose=False)
        module = lc.ParallelGPTModule(lc.GPT(300, 16, 1, 2), learning_rate=0.05, gradient_tolerance=0.2)
        module.model.norm.register_forward_hook(lambda *call: nn.functional.dropout(call[-1], 0.1))
        torch.rand(dist.get_rank() * 7)  # each rank has a random state of its own
        data = lc.TextDataModule(
            {"text": f"{folder}/text.jsonl"},
            tokenizer=f"{folder}/tokenizer.json",
            seq_len=8,
            add_bos=False,
            add_eos=False,
            val_fraction=0,
        )
        chosen = "ddp" if strategy == "ddp" else ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        trainer = toys.trainer(
            devices=2,
            strategy=chosen,
            max_steps=6,
            accumulate_grad_batches=2,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
        )
        trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)
        return [p.full_tensor() if isinstance(p, DTensor) else p for p in module.parameters()]

    with pytest.raises(InterruptedError):
        fit(Stop(), lightning.pytorch.callbacks.ModelCheckpoint(folder, "saved", every_n_train_steps=2))
    assert_close(fit(checkpoint=f"{folder}/saved.ckpt"), fit(), rtol=0, atol=0)


def a_stateful_loader_resumes_when_sharded(folder):
    class Record(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.append(int(batch[0, 0]))

    strategy, saved = {"data_parallel_size": 2, "tensor_parallel_size": 1}, None
    for expected in ([0, 1, 2, 3], [2, 3]):
        seen, saver = (
            [],
            lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1),
        )
        trainer = toys.trainer(
            devices=2, strategy=ModelParallelStrategy(**strategy), callbacks=[Record(), saver],
            enable_checkpointing=True, use_distributed_sampler=False,
        )  # fmt: skip
        loader = StatefulDataLoader([torch.full((4,), row) for row in range(4)])
        trainer.fit(lc.ParallelGPTModule(lc.GPT(8, 8, 1, 2)), loader, ckpt_path=saved)
        assert seen == expected
        saved = f"{folder}/step=2.ckpt"


def the_hook_on_packed_rows_under_fsdp2(name):
    """Rank 1's first batch holds one document a row, and the ranks have different numbers of documents."""
    plain = {
        "gpt": lambda: lc.GPT(VOCAB, 16, 1, 2),
        "llama": toys.tiny_llama,
        "without positions": lambda: toys.Plain(after=lambda logits: logits * 2),
    }[name]()
    rows = [[[5, 6], [11]], [[11]], [[11]], [[2, 3, 6]]]
    batches = [packed.make_batch(lengths, seed) for seed, lengths in enumerate(rows)]

    def shard_blocks(model, mesh):
        for _, block in find_blocks(model):
            fully_shard(block, mesh=mesh["data_parallel"])
        return fully_shard(model, mesh=mesh["data_parallel"])

    strategy = fabric_strategies.ModelParallelStrategy(shard_blocks, 2, 1)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    lc.ChunkedLMHook().attach(fabric)
    fabric.launch()
    model = fabric.setup_module(copy.deepcopy(plain))
    optimizer = fabric.setup_optimizers(toys.sgd(model.parameters()))
    for batch in batches[fabric.global_rank :: 2]:
        optimizer.zero_grad()
        given = {name: batch[name] for name in ("labels", "position_ids")}
        fabric.backward(model(batch["input_ids"], **given).loss * lc.global_mean_scales([batch])[0])
        fabric.clip_gradients(model, optimizer, max_norm=0.05)
        optimizer.step()
    assert_same_weights(model, packed.train_plainly(plain, [batches[:2], batches[2:]], 0.05))


def weights_load_after_a_first_forward_that_was_a_trial():
    """The root stays gathered after a forward without backward, so FSDP's hooks have to reshard it."""
    model, batch = lc.chunk_head(lc.GPT(VOCAB, 16, 1, 2)), packed.make_batch([[5, 6]], 0)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    @torch.no_grad()
    def validate():
        return model(batch["input_ids"], labels=batch["labels"], position_ids=batch["position_ids"]).loss

    validate()
    saved = model.state_dict()
    assert all(isinstance(weight, DTensor) for weight in saved.values())
    validate()
    model.load_state_dict({name: weight * 0 for name, weight in saved.items()})
    assert_close(validate(), torch.tensor(float(VOCAB)).log())


def extra_losses_across_ranks(strategy):
    def penalty(model, batch):
        return Plain.hidden(model, batch["input_ids"]).square().mean()

    class Module(Subclassed):
        def configure_model(self):
            if strategy == "fsdp2":
                shard(self, self.device_mesh["data_parallel"], "root")

        def hidden_states(self, batch):
            hidden = super().hidden_states(batch)
            return hidden, {"penalty": hidden.square().mean()}

    module, plain, (mine, windows) = Module(**SGD), Plain(), share(dist.get_rank(), 2, accumulate=2)
    plain.load_state_dict(module.state_dict())
    chosen = "ddp" if strategy == "ddp" else ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = toys.trainer(devices=2, strategy=chosen, accumulate_grad_batches=2, use_distributed_sampler=False)
    trainer.fit(module, toys.loader(mine), toys.loader(mine))
    assert_same_weights(module, toys.train_plainly(plain, windows, extra=penalty))
    batches = [batch for window in windows for batch in window]
    weighted = sum(penalty(plain, batch) * count for batch, count in zip(batches, TARGETS, strict=False))
    assert_close(trainer.callback_metrics["val/penalty"], weighted.detach() / sum(TARGETS[:10]))
