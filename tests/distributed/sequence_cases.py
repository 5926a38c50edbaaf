"""What each rank runs under sequence parallelism. The reference is plain PyTorch, in one process."""

import copy
import gc
import math
import os

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import lit_chunkce as lc
from lit_chunkce.memory.probes import _live_tensors, storages_of
from tests import reference as ref
from tests import toys
from tests.distributed.sequence_models import (
    WIDTH,
    Own,
    WithLoss,
    documents,
    make_batch,
    mixed_batches,
    plain_logits,
    plain_nll,
    pretrained,
    train_plainly,
    with_lora,
)
from tests.toys import SGD, VOCAB, causal_loss

CLIP, CLOSE = 0.05, {"rtol": 1e-5, "atol": 1e-5}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 8, "factor": 4.0}
MODELS = {
    "gpt": lambda: lc.GPT(VOCAB, 16, 2, 4),
    "llama": lambda: pretrained("llama"),
    "one key-value head": lambda: pretrained("llama", num_key_value_heads=1),
    "three key-value heads": lambda: pretrained("llama", num_attention_heads=12, num_key_value_heads=3, hidden_size=48),
    "sliding window": lambda: pretrained("mistral", sliding_window=4),
    "lora": lambda: with_lora(pretrained("llama")),
    "sinks and experts": lambda: pretrained(
        "gpt_oss", head_dim=8, num_key_value_heads=1, sliding_window=4, num_local_experts=3, num_experts_per_tok=2
    ),
    "longrope": lambda: pretrained(
        "phi3", max_position_embeddings=32, original_max_position_embeddings=8,
        rope_parameters=LONGROPE | {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
    ),
}  # fmt: skip
BACKBONES = {"none": False, "chunked": {"chunk_size": 2}, "kept": {"chunk_size": 2, "keep_attention": True}}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_weights(trained, plain):
    assert_close([whole(weight) for weight in trained.parameters()], list(plain.parameters()), **CLOSE)


def assert_same_gradients(model, loss, plain, expected):
    found = {name: whole(value) for name, value in toys.gradients(model, loss).items()}
    model.zero_grad()  # after a forward, the model holds gathered weights, whose gradients are other ones
    assert_close(list(found.values()), list(toys.gradients(plain, expected).values()), **CLOSE)


def trainer_for(size, **options):
    return toys.trainer(devices=dist.get_world_size(), strategy=lc.SequenceParallelStrategy(size=size), **options)


def fabric_for(size, **options):
    strategy = lc.FabricSequenceParallelStrategy(size=size)
    fabric = lightning.Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, **options)
    fabric.launch()
    return fabric


def two_steps(size):
    """The batches, how many a rank accumulates, and each optimizer step's."""
    batches = mixed_batches()
    return batches, 4 * size // dist.get_world_size(), [batches[:4], batches[4:]]


def training(size, name, backbone):
    metrics = [lc.TokenCount(), lc.SequenceAccuracy(), lc.ByPosition(lc.TokenCount(), [6])]
    options = {"metrics": metrics, "chunk_backbone": BACKBONES[backbone], **SGD}
    if name in MODELS:
        plain = MODELS[name]()
        module = lc.ChunkedLMModule(copy.deepcopy(plain), **options)
    else:
        module, plain = Own(copies=name == "copied positions", **options), Own()
        plain.load_state_dict(module.state_dict())
    (batches, accumulate, windows), progress = two_steps(size), lc.ProgressLogger()
    trainer = trainer_for(size, accumulate_grad_batches=accumulate, gradient_clip_val=CLIP, callbacks=[progress])
    sampler = torch.utils.data.DistributedSampler(batches, 4 // accumulate, dist.get_rank() // size, shuffle=False)
    trainer.fit(module, torch.utils.data.DataLoader(batches, None, sampler=sampler), toys.loader(batches))
    assert_same_weights(module, train_plainly(plain, windows, CLIP))

    nll, counted = (
        torch.cat([x.flatten() for x in each]) for each in zip(*(plain_nll(plain, b) for b in batches), strict=True)
    )
    hits, late = [], 0
    for batch in batches:
        logits, mask = plain_logits(plain, batch)
        right = logits.argmax(-1) == batch["input_ids"]
        hits += [right[row, span][mask[row, span]] for row, span in documents(batch) if mask[row, span].any()]
        late += sum(mask[row, span][6:].sum() for row, span in documents(batch))
    rows = sum(plain_nll(plain, batch)[1].any(1).sum() for batch in batches)
    expected = {
        "val/loss": nll.sum() / counted.sum(), "val/tokens": counted.sum(),
        "val/accuracy": torch.cat(hits).float().mean(),
        "val/sequence_accuracy": sum(one.all() for one in hits) / len(hits), "val/tokens_by_position/6+": late,
        "val/bits_per_byte": nll.sum() / math.log(2) / (50 * rows),
    }  # fmt: skip
    found = {key: trainer.callback_metrics[key] for key in expected}
    assert_close(found, {key: value.detach().float() for key, value in expected.items()}, **CLOSE)
    assert progress.tokens_seen == sum(b.get("attention_mask", b["labels"] * 0 + 1).sum() for b in batches)


def fabric_training(size, style):
    (batches, accumulate, windows), fabric = two_steps(size), fabric_for(size)
    plain = pretrained("llama") if style == "no hook" else lc.GPT(VOCAB, 16, 1, 4)
    if style != "no hook":
        lc.ChunkedLMHook(chunk_backbone=BACKBONES["kept"], share_prefixes=True).attach(fabric)
    own = copy.deepcopy(plain)
    model, optimizer = fabric.setup(own, toys.sgd(own.parameters()))
    mine = batches[fabric.global_rank // size :: 4 // accumulate]
    widths, tokens = set(), lc.TokenCount()
    getattr(own, "model", own).norm.register_forward_hook(lambda _, args, output: widths.add(output.shape[1]))
    for window in (mine[:accumulate], mine[accumulate:]):
        optimizer.zero_grad()
        for batch, scale in zip(window, lc.global_mean_scales(window), strict=True):
            widths.clear()
            if style == "separate_documents":
                with lc.separate_documents(model, batch) as inputs:
                    out = model(**inputs)
            else:
                out = model(**batch)
            fabric.backward(out.loss * scale)
            tokens.update(out.stats)
        fabric.clip_gradients(model, optimizer, max_norm=CLIP)
        optimizer.step()
    assert max(widths) <= -(-mine[-1]["labels"].shape[1] // size)
    assert_same_weights(own, train_plainly(plain, windows, CLIP))
    assert tokens.compute() == sum(plain_nll(plain, batch)[1].sum() for batch in batches)


def objectives(style):
    plain, teacher, batch = Own() if style == "subclass" else MODELS["gpt"](), MODELS["gpt"](), mixed_batches()[0]
    module = copy.deepcopy(plain) if style == "subclass" else lc.ChunkedLMModule(copy.deepcopy(plain))
    fabric_for(2).setup_module(module)
    weights, ids = torch.rand(2, 19), batch["input_ids"]
    taught = plain_logits(teacher, batch)[0].detach()
    top, indices = taught.softmax(-1).topk(3)

    def compare(loss, per_token, reduce=torch.mean):
        logits, counted = plain_logits(plain, batch)
        nll = F.cross_entropy(logits.transpose(1, 2), ids, reduction="none")
        assert_same_gradients(module, loss, plain, reduce(per_token(logits, nll)[counted]))

    logprobs, entropy = module.token_logprobs(batch, return_entropy=True)
    compare(
        ((logprobs + entropy) * weights).sum().square() / 100,
        lambda z, nll: (ref.plain_entropy(z) - nll) * weights,
        lambda values: values.sum().square() / 100,
    )
    compare(module.token_loss(batch, lambda p, w: p.exp() * w, weights).loss, lambda _, nll: (-nll).exp() * weights)
    compare(
        module.chunked_loss(batch, teacher=teacher).loss, lambda z, _: ref.plain_divergence(z, taught, "forward_kl")
    )
    compare(
        module.soft_cross_entropy(batch, indices, top).loss,
        lambda z, _: -(z.log_softmax(-1).gather(-1, indices) * top).sum(-1),
    )
    compare(module.chunked_loss(batch, reduction="sum").loss, lambda _, nll: nll, torch.sum)
    compare(
        (module.chunked_loss(batch, reduction="none").loss * weights).sum(), lambda _, nll: nll * weights, torch.sum
    )
    logits, counted = plain_logits(plain, batch)
    compare(
        module.chunked_loss(batch | {"token_weights": weights}).loss,
        lambda _, nll: nll * weights / weights[counted].mean(),
    )
    with torch.no_grad():
        found, expected = module.top_logprobs(batch, 2), logits.log_softmax(-1).topk(2)
        assert_close([part[counted] for part in found], [part[counted] for part in expected], **CLOSE)


def batch_forms():
    plain, fabric = MODELS["sliding window"](), fabric_for(2)
    module, packed = lc.ChunkedLMModule(copy.deepcopy(plain)), make_batch([[5, 11, 3]], 0)
    fabric.setup_module(module)
    ids, alone = packed["input_ids"], make_batch([[19]], 0, packed=False)
    on_the_left = alone | {"attention_mask": (torch.arange(19) > 11).long()[None]}
    numbers = (packed["position_ids"] == 0).cumsum(1)
    for given, meant in [
        ({"input_ids": ids, "attention_mask": numbers}, packed),
        ({"input_ids": ids, "cu_seq_lens_q": torch.tensor([0, 5, 16, 19])}, packed),
        ((ids[:, :-1], ids[:, 1:]), alone),
        (on_the_left, on_the_left),
    ]:
        nll, counted = plain_nll(plain, meant)
        assert_same_gradients(module, module.chunked_loss(given).loss, plain, nll.sum() / counted.sum())
    module.configure_chunked_loss(attend_across_documents=True)
    expected = plain(**{"attention_mask": torch.ones_like(ids), **packed}).loss
    assert_same_gradients(module, module.chunked_loss(packed).loss, plain, expected)


def losses_of_the_models_own():
    batch, fabric = make_batch([[13], [13]], 0, first_target=9), fabric_for(2)
    ids, labels = batch["input_ids"], batch["labels"]
    for finish in (
        lambda z, hidden, y: {"logits": z, "aux_loss": 3 * hidden.square().mean()},
        lambda z, hidden, y: (z, causal_loss(z, y)),
    ):
        plain = WithLoss(finish)
        model, output = fabric.setup_module(copy.deepcopy(plain)), plain(ids, labels=labels)
        expected = (
            output[1] if isinstance(output, tuple) else causal_loss(output["logits"], labels) + output["aux_loss"]
        )
        assert_same_gradients(model, model(ids, labels=labels).loss, plain, expected)

    plain = Own(extra=lambda hidden: hidden.square().mean())
    module, (hidden, extra) = copy.deepcopy(plain), plain.hidden_states(batch)
    fabric.setup_module(module)
    out = module.chunked_loss(batch)
    assert_close(out.extra_losses, extra, **CLOSE)
    assert_same_gradients(module, out.loss, plain, causal_loss(plain.lm_head(hidden), labels) + extra["penalty"])


class Convolution(nn.Conv1d):
    def forward(self, hidden):
        return super().forward(hidden.mT)[..., : hidden.shape[1]].mT


REFUSED = {
    "convolution": (lambda: Own(block={"mixer": Convolution(WIDTH, WIDTH, 2, padding=1)}), "mixes tokens"),
    "places": (lambda: Own(block={"mixer": lambda x: x + torch.arange(x.shape[1])[:, None]}), "positions in the row"),
    "heads": (lambda: Own(block={"heads": 1}), r"1 attention heads evenly. Choose a size among \[1\]"),
    "balance": (lambda: Own(extra=lambda x: x.mean((0, 1)).square().sum()), "no plain mean"),
    "smoothness": (lambda: Own(extra=lambda x: (x - x.roll(1, 1)).square().mean()), "no plain mean"),
    "own term": (lambda: WithLoss(lambda z, x, y: causal_loss(z, y) + x.mean()), "more than a mean cross-entropy"),
    "own mask": (lambda: WithLoss(lambda z, x, y: causal_loss(z, y.masked_fill(y == 0, -100))), "masks or rearranges"),
    "router": (lambda: pretrained("mixtral", num_local_experts=2, output_router_logits=True), "router"),
}


def refusal(name):
    make, reason = REFUSED[name]
    model = make()
    with pytest.raises(lc.UnsupportedModelError, match=reason):
        trainer_for(2).fit(model if isinstance(model, Own) else lc.ChunkedLMModule(model), toys.loader(mixed_batches()))
    dist.barrier()


def every_rank_hears_of_one_groups_mistake():
    module, batch, rank = Own(), make_batch([[9]], 0), dist.get_rank()
    fabric_for(2).setup_module(module)
    with pytest.raises(ValueError, match=r"Ranks 2 to 3 .* different batches"):
        module.chunked_loss(make_batch([[9]], int(rank == 3)))
    with pytest.raises(lc.UnsupportedModelError, match="attention_mask must be"):
        module.chunked_loss(batch | {"attention_mask": torch.ones(1, 1, 9, 9).tril()} if rank < 2 else batch)
    with pytest.raises(ValueError, match="size=3 must divide"):
        trainer_for(3).fit(Own(), toys.loader([batch]))


def a_shuffling_loader_and_predictions():
    plain, seen = MODELS["gpt"](), []
    rows = [make_batch([[9]], seed)["input_ids"][0] for seed in range(6)]

    class Record(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.append(batch[0].tolist())

    module = lc.ParallelGPTModule(copy.deepcopy(plain), learning_rate=0)
    torch.manual_seed(dist.get_rank())
    trainer = trainer_for(2, callbacks=[Record()])
    trainer.fit(module, torch.utils.data.DataLoader(rows, shuffle=True))
    dist.all_gather_object(ranks := [None] * 4, seen)
    assert (ranks[0], ranks[2]) == (ranks[1], ranks[3])
    assert sorted(ranks[0] + ranks[2]) == sorted(row.tolist() for row in rows)
    batches = [make_batch([[4, 7]], seed) for seed in range(2)]
    (stats,) = trainer.predict(module, toys.loader(batches))
    assert_close(stats.nll, plain_nll(plain, batches[dist.get_rank() // 2])[0], **CLOSE)


def text_data(folder):
    os.environ["LIT_CHUNKCE_CACHE"] = folder
    options = {"seq_len": 16, "add_bos": False, "add_eos": False, "val_fraction": 0.3}
    return lc.TextDataModule({"text": f"{folder}/text.jsonl"}, tokenizer=f"{folder}/tokenizer.json", **options)


def stop_and_resume(folder):
    class Stop(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 3:
                raise InterruptedError

    def fit(*callbacks, checkpoint=None):
        lightning.seed_everything(0, verbose=False)
        module = lc.ChunkedLMModule(lc.GPT(300, 16, 1, 2), learning_rate=0.05, metrics=[lc.TokenCount()])
        options = {"max_steps": 4, "accumulate_grad_batches": 2, "enable_checkpointing": bool(callbacks)}
        trainer = trainer_for(2, callbacks=list(callbacks), **options)
        trainer.fit(module, text_data(folder), ckpt_path=checkpoint, weights_only=True)
        return trainer, [whole(weight) for weight in module.parameters()]

    with pytest.raises(InterruptedError):
        fit(Stop(), lightning.pytorch.callbacks.ModelCheckpoint(folder, "saved", every_n_train_steps=2))
    trainer, weights = fit(checkpoint=f"{folder}/saved.ckpt")
    assert_close(weights, fit()[1], rtol=0, atol=0)

    alone = lc.ChunkedLMModule(lc.GPT(300, 16, 1, 2), metrics=[lc.TokenCount()])
    alone.load_state_dict(dict(zip(dict(alone.named_parameters()), weights, strict=True)), strict=False)
    (expected,) = toys.trainer(devices=1).validate(alone, text_data(folder), verbose=False)
    assert_close(trainer.validate(trainer.lightning_module, text_data(folder), verbose=False)[0], expected, **CLOSE)

    fabric, data = fabric_for(2), text_data(folder)
    data.setup("fit")
    first = next(iter(fabric.setup_dataloaders(data.train_dataloader())))["input_ids"]
    rows = fabric.all_gather(first)
    assert [torch.equal(rows[0], row) for row in rows] == [True, True, False, False]


def rows_that_the_user_splits(where):
    """Under Lightning's own strategy, with a group of two on the tensor axis."""
    rank, groups = dist.get_rank(), dist.get_world_size() // 2

    def cut(batch):
        return {name: value.chunk(2, 1)[rank % 2] for name, value in batch.items()}

    class Module(toys.Subclassed):
        def configure_model(self):
            fully_shard(self, mesh=init_device_mesh("cpu", (2 * groups,)))

        def chunked_loss(self, batch):
            return super().chunked_loss(cut(batch) if where == "step" else batch)

    rows = [toys.make_batch(rows=1, length=21, seed=seed)["input_ids"] for seed in range(groups)]
    batch = {"input_ids": rows[rank // 2][:, :-1], "shift_labels": rows[rank // 2][:, 1:]}
    module, plain, progress = Module(metrics=[lc.TokenCount()], learning_rate=0), toys.Plain(), lc.ProgressLogger()
    plain.load_state_dict(module.state_dict())
    strategy = ModelParallelStrategy(data_parallel_size=groups, tensor_parallel_size=2)
    trainer = toys.trainer(devices=2 * groups, strategy=strategy, use_distributed_sampler=False, callbacks=[progress])
    loader = toys.loader([cut(batch) if where == "loader" else batch])
    trainer.fit(module, loader, loader)
    logged, loss = trainer.callback_metrics, causal_loss(plain(torch.cat(rows)), torch.cat(rows)).detach()
    assert [logged["val/tokens"], logged["train/tokens"], progress.tokens_seen] == [20 * groups] * 3
    assert_close([logged["val/loss"], logged["train/loss"]], [loss, loss])


def exporting(folder):
    from transformers import AutoModelForCausalLM

    from lit_chunkce.pretrained.checkpoint import read_checkpoint

    plain, batches = MODELS["lora"](), mixed_batches()[:1]
    module = lc.ChunkedLMModule(copy.deepcopy(plain), chunk_backbone=True, **SGD)
    callbacks = [lc.SavePretrained(f"{folder}/model"), lc.ProgressLogger(peak_flops=1e9)]
    trainer = trainer_for(2, gradient_clip_val=CLIP, callbacks=callbacks)
    trainer.fit(module, toys.loader(batches), toys.loader(batches))
    assert trainer.callback_metrics["train/mfu"] > 0
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    dist.barrier()
    exported, ids = AutoModelForCausalLM.from_pretrained(f"{folder}/model"), batches[0]["input_ids"]
    assert exported.config.architectures == ["LlamaForCausalLM"]
    assert_close(exported(ids).logits, train_plainly(plain, [batches], CLIP)(ids).logits, rtol=1e-4, atol=1e-4)
    saved = read_checkpoint(f"{folder}/last.ckpt")["state_dict"]
    assert_close(saved, {f"model.{name}": value for name, value in plain.state_dict().items()}, **CLOSE)


def memory_and_its_estimate():
    """On two of the reference Llama's eight layers."""
    from benchmarks.sequence_parallel import DOCUMENT, measure, reference_module

    gc.collect()
    left_over = sum(storage.nbytes() for storage in storages_of(_live_tensors(), torch.device("cpu"))) / 2**20
    (peak,), sent = measure(reference_module(1, layers=2), [8192], ranks=2)
    # Forward, its replay and backward each send half of the queries and outputs, and all keys and values.
    assert sent == 2 * 3 * (128 + 2 * 32) * 4 / 2
    if dist.get_rank() == 0:
        options = {"seq_len": 8192, "device": "cpu", "documents": 8192 // DOCUMENT, "sequence_parallel": 2}
        estimate = lc.estimate_memory(reference_module(1, layers=2), **options)
        assert estimate.peak_mib == pytest.approx(peak - left_over, rel=0.1)
