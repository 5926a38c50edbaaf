import copy
import math
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.testing import assert_close

from lit_chunkce import GPT, ChunkedLMMixin, ChunkedLMModule, Entropy, TokenAccuracy, TokenStats
from tests import toys
from tests.toys import SGD, VOCAB, Plain, Subclassed, causal_loss, loader, make_batch, trainer


def twin_of(module):
    plain = Plain()
    plain.load_state_dict({name.removeprefix("model."): value for name, value in module.state_dict().items()})
    return plain


def assert_same_weights(module, plain):
    assert_close(list(module.parameters()), list(plain.parameters()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("make", [Subclassed, lambda **options: ChunkedLMModule(Plain(), **options)])
def test_logged_values(make):
    table = torch.arange(VOCAB) % 3
    module = make(
        types=["a.b", "c d", "none"], token_bytes=table, metrics=[TokenAccuracy(5), Entropy()], label_smoothing=0.2
    )
    batches = [make_batch(3), make_batch(16)]
    batch = toys.joined(batches)
    logits, labels = twin_of(module)(batch["input_ids"]).detach(), batch["labels"]
    nll, targets = causal_loss(logits, labels, reduction="none"), labels[:, 1:]
    counted, lengths = targets >= 0, table[targets.clamp(min=0)] * (targets >= 0)
    expected = {
        "loss": nll.sum() / 19,
        "perplexity": (nll.sum() / 19).exp(),
        "accuracy": (logits[:, :-1].argmax(-1) == targets).sum() / 19,
        "top_5_accuracy": (logits[:, :-1].topk(5).indices == targets[..., None]).sum() / 19,
        "bits_per_byte": nll[lengths > 0].sum() / math.log(2) / lengths.sum(),
        "loss/c d": nll[1::2].sum() / counted[1::2].sum(),
    }
    for stage, run in (("val", trainer().validate), ("test", trainer().test)):
        (logged,) = run(module, loader(batches), verbose=False)
        assert {name: logged[f"{stage}/{name}"] for name in expected} == pytest.approx(
            {k: v.item() for k, v in expected.items()}
        )
        assert not any(key.endswith("/none") for key in logged)
    stats = trainer().predict(module, loader(batches))
    assert isinstance(stats[1], TokenStats)
    assert_close(stats[1].nll[:, 1:], nll[2:])
    assert_close(torch.cat(list(module.logit_chunks(batch, 4)), 1), logits)

    fitted = trainer(accumulate_grad_batches=2)
    fitted.fit(module, loader(batches))
    assert_close(fitted.callback_metrics["train/loss"], causal_loss(logits, labels, label_smoothing=0.2))
    assert_close(fitted.callback_metrics["train/perplexity"], expected["perplexity"])


def test_the_batch_convention():
    module, ids = Subclassed(), make_batch(length=6)["input_ids"]

    def counted(batch):
        return module.chunked_loss(batch).stats.mask.int().tolist()

    assert counted({"input_ids": ids[:1], "position_ids": torch.tensor([[0, 1, 2, 0, 0, 1]])}) == [[0, 1, 1, 0, 0, 1]]
    padded = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]])
    assert counted({"input_ids": ids, "attention_mask": padded}) == [[0, 1, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1]]
    expected = causal_loss(twin_of(module)(ids), ids)
    for batch in (
        {"input_ids": ids},
        (ids[:, :-1], ids[:, 1:]),
        {"input_ids": ids[:, :-1], "shift_labels": ids[:, 1:]},
    ):
        assert_close(module.chunked_loss(batch).loss, expected)
    module.configure_chunked_loss(causal=False)
    assert_close(
        module.chunked_loss({"input_ids": ids}).loss, F.cross_entropy(twin_of(module)(ids).transpose(1, 2), ids)
    )


def auxiliary(model, batch):
    return model.embedding(batch["input_ids"]).square().mean()


class Forgetful(Subclassed):
    """Overrides hooks without super(), and adds a loss of its own."""

    def training_step(self, batch, batch_idx):
        return self.chunked_loss(batch).loss + auxiliary(self, batch)

    def setup(self, stage): ...
    def on_fit_start(self): ...
    def on_before_optimizer_step(self, optimizer): ...
    def on_before_backward(self, loss): ...
    def configure_callbacks(self):
        return []


@pytest.mark.parametrize("make", [Subclassed, Forgetful])
@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize("scaler", [False, True])
def test_accumulation_gives_the_joined_batch(make, clip, scaler):
    module, batches = make(**SGD), [make_batch(targets) for targets in (1, 9, 0, 0, 0, 0, 0, 18, 2, 5, 3)]
    plain = twin_of(module)
    plugins = []
    if scaler:  # a real GradScaler, without the rounding of autocast
        plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))]
        plugins[0].autocast_context_manager = lambda: torch.autocast("cpu", enabled=False)
    trainer(accumulate_grad_batches=3, gradient_clip_val=clip, plugins=plugins).fit(module, loader(batches))
    windows = [batches[start : start + 3] for start in range(0, 11, 3)]
    assert_same_weights(module, toys.train_plainly(plain, windows, clip, auxiliary if make is Forgetful else None))


class Existing(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Plain()

    def configure_optimizers(self):
        return toys.sgd(self.parameters())


class Mixed(ChunkedLMMixin, Existing):
    def training_step(self, batch, batch_idx):
        return self.chunked_loss(batch, aux_loss=auxiliary(self.model, batch)).loss


def test_the_mixin_takes_the_global_mean_only_on_request():
    batches = [make_batch(1), make_batch(9)]
    for global_mean in (True, False):
        module = Mixed().configure_chunked_loss(global_mean=True) if global_mean else Mixed()
        plain = twin_of(module)
        trainer(accumulate_grad_batches=2).fit(module, loader(batches))
        if global_mean:
            toys.train_plainly(plain, [batches], extra=auxiliary)
        else:
            sum((causal_loss(plain(b["input_ids"]), b["labels"]) + auxiliary(plain, b)) / 2 for b in batches).backward()
            toys.sgd(plain.parameters()).step()
        assert_same_weights(module, plain)


def test_the_mixin_on_a_module_whose_forward_returns_logits():
    class Whole(ChunkedLMMixin, Plain, lightning.LightningModule): ...

    module, batch = Whole(), make_batch()
    assert_close(module.chunked_loss(batch).loss, causal_loss(module(batch["input_ids"]), batch["labels"]))
    with pytest.raises(TypeError, match="before the LightningModule"):
        type("Backwards", (Existing, ChunkedLMMixin), {})


def test_manual_optimization_is_refused_at_the_start():
    module = Subclassed()
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="global_mean=False"):
        trainer().fit(module, loader([make_batch()]))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions_with_clipping(precision):
    module, batch = ChunkedLMModule(GPT(VOCAB, 16, 1, 1), learning_rate=0.02), make_batch()
    fitted = trainer(precision=precision, gradient_clip_val=1.0, accumulate_grad_batches=2)
    fitted.fit(module, loader([batch] * 30), loader([batch]))
    assert fitted.callback_metrics["val/loss"] < math.log(VOCAB) - 1


def test_the_schedule_warms_up_and_decays():
    rates = []

    class Watch(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    trainer(callbacks=[Watch()]).fit(
        Subclassed(learning_rate=1.0, warmup_steps=2, min_lr_ratio=0), loader([make_batch()] * 6)
    )
    assert rates == pytest.approx([0.5, 1, 1, 0.853553, 0.5, 0.146447], abs=1e-6)


class WithObjects(Subclassed):
    def __init__(self, folder, activation=torch.nn.GELU, **options):
        super().__init__(causal=True, **options)


def test_checkpoints_load_with_weights_only():
    module = WithObjects(Path("x"), z_loss=0.5, types=["a", "b"], token_bytes=torch.ones(VOCAB), metrics=[Entropy()])
    saver, batch = ModelCheckpoint("."), make_batch()
    trainer(enable_checkpointing=True, callbacks=[saver]).fit(module, loader([batch]))
    assert torch.load(saver.best_model_path, weights_only=True)["hyper_parameters"]["z_loss"] == 0.5
    loaded = WithObjects.load_from_checkpoint(saver.best_model_path, weights_only=True)
    assert_close(loaded.chunked_loss(batch).loss, copy.deepcopy(module).chunked_loss(batch).loss)


def test_a_pretrained_model_trains_in_train_mode():
    modes, model = [], toys.tiny_llama().eval()
    model.model.register_forward_hook(lambda module, *_: modes.append(module.training))
    trainer(num_sanity_val_steps=0).fit(ChunkedLMModule(model), loader([make_batch()]), loader([make_batch()]))
    assert modes == [True, False]


def test_the_gpt_keeps_packed_documents_apart_and_is_causal():
    model, ids = GPT(VOCAB, 16, 2, 2), make_batch(rows=2)["input_ids"]
    packed = model(ids, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5], list(range(10))]))
    assert_close(packed[:1, 4:], model(ids[:1, 4:]))
    assert_close(packed[1:, :7], model(ids[1:, :7]))


def test_a_type_is_logged_only_at_steps_that_had_it():
    rows = []

    class Record(lightning.pytorch.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            rows.append({key for key in metrics if key.startswith("train/loss")})

    batches = [make_batch() | {"type_ids": torch.tensor([kind, kind])} for kind in (0, 1, 0)]
    trainer(logger=Record("."), log_every_n_steps=1).fit(Subclassed(types=["a", "b"]), loader(batches))
    assert rows == [{"train/loss", f"train/loss/{name}"} for name in "aba"]


def test_targets_for_a_model_with_its_own_loss_are_not_shifted_again():
    model, ids = toys.Nano(), make_batch()["input_ids"]
    batch = {"input_ids": ids[:, :-1], "targets": ids[:, 1:].contiguous()}
    assert_close(ChunkedLMModule(model, label_argument="targets").chunked_loss(batch).loss, model(*batch.values())[1])


def test_sums_are_not_weighted_again():
    class Summed(Subclassed):
        def training_step(self, batch):
            return self.chunked_loss(batch, reduction="sum").loss

    module, batches = Summed(**SGD), [make_batch(1), make_batch(9)]
    plain, batch = twin_of(module), toys.joined(batches)
    trainer(accumulate_grad_batches=2).fit(module, loader(batches))
    (causal_loss(plain(batch["input_ids"]), batch["labels"], reduction="sum") / 2).backward()
    toys.sgd(plain.parameters()).step()
    assert_same_weights(module, plain)


def test_a_second_pretrained_model_stays_in_eval_mode():
    module = ChunkedLMModule(toys.tiny_llama().eval())
    module.reference = toys.tiny_llama().eval()
    trainer().fit(module, loader([make_batch()]))
    assert (module.model.training, module.reference.training) == (True, False)


def test_token_weights_survive_true_half_precision_and_nan_is_logged():
    class Watched(Subclassed):
        def validation_step(self, batch):
            self.total = self.chunked_loss(batch).total_weight

    module, batch = Watched(), make_batch(1) | {"token_weights": torch.full((2, 10), 1001.0)}
    torch.nn.init.constant_(module.mix.bias, math.nan)
    (logged,) = trainer(precision="bf16-true").validate(module, loader([batch]), verbose=False)
    assert module.total == 1001
    assert math.isnan(logged["val/perplexity"])
