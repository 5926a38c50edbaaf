import lightning
import pytest
import torch

from lit_chunkce import ByPosition, MeanLoss, MetricsLogger, PerType, TokenAccuracy, TokenCount
from tests import toys
from tests.toys import causal_loss, loader, make_batch, trainer


class Unrelated(lightning.LightningModule):
    def __init__(self, wrap=lambda logits: logits):
        super().__init__()
        self.net, self.wrap = toys.Plain(), wrap

    def training_step(self, batch):
        logits = self.net(batch["input_ids"])
        return {"loss": causal_loss(logits, batch["labels"]), "logits": logits}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.wrap(self.net(batch["input_ids"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@pytest.mark.parametrize(
    "wrap", [lambda z: z, lambda z: {"logits": z[:, :-1]}, lambda z: {"logits": list(z.split(3, 1))}]
)
def test_an_unmodified_module_with_two_dataloaders(wrap):
    module, first, second = Unrelated(wrap), [make_batch(12), make_batch(2)], [make_batch(5)]
    logger = MetricsLogger([MeanLoss(), TokenCount(), TokenAccuracy(37), PerType(MeanLoss(), ["a", "b"])])
    fitted = trainer(callbacks=[logger], num_sanity_val_steps=2)
    fitted.fit(module, loader(second), [loader(first), loader(second)])
    logged, batch = fitted.callback_metrics, toys.joined(first)
    nll = causal_loss(module.net(batch["input_ids"]), batch["labels"], reduction="none").detach()
    assert (logged["val/tokens/dataloader_idx_0"], logged["val/tokens/dataloader_idx_1"]) == (14, 5)
    assert logged["val/loss/dataloader_idx_0"] == pytest.approx(nll.sum() / 14)
    assert logged["val/loss/b/dataloader_idx_0"] == pytest.approx(nll[1].sum() / 3)
    assert "val/loss/b/dataloader_idx_1" not in logged
    assert (logged["train/tokens"], logged["train/top_37_accuracy"]) == (5, 1)


def test_a_step_without_logits_is_reported():
    with pytest.warns(UserWarning, match="returns no 'logits' or 'stats'"):
        trainer(callbacks=[MetricsLogger(MeanLoss())]).validate(Unrelated(lambda z: None), loader([make_batch()]))


def test_beside_the_modules_own_metrics():
    fitted = trainer(callbacks=[MetricsLogger({"top_all": TokenAccuracy(37)})])
    fitted.fit(toys.Subclassed(), loader([make_batch()]), loader([make_batch()]))
    assert fitted.callback_metrics["train/top_all"] == fitted.callback_metrics["val/top_all"] == 1


def test_sanity_checks_are_not_logged():
    class Watch(lightning.Callback):
        def on_validation_end(self, trainer, module):
            seen.append((trainer.sanity_checking, "val/tokens" in trainer.callback_metrics))

    seen, batches = [], loader([make_batch()])
    trainer(callbacks=[MetricsLogger(TokenCount()), Watch()], num_sanity_val_steps=1).fit(Unrelated(), batches, batches)
    assert seen == [(True, False), (False, True)]


@pytest.mark.parametrize("method", ["validate", "test"])
def test_type_names_are_printed_as_typed(capsys, method):
    types = ["wiki[en]", "wiki[fr]", "[/x]", "a:b:c", "[red]:smile:"]
    batch = make_batch(rows=5) | {"type_ids": torch.arange(5)}
    runner = trainer()
    (logged,) = getattr(runner, method)(toys.Subclassed(types=types), loader([batch]))
    printed, stage = capsys.readouterr().out, method.removesuffix("idate")
    for name in types:
        assert f"{stage}/loss/{name}" in logged
        assert f" {stage}/loss/{name} " in printed
    assert "_print_results" not in {*vars(runner.validate_loop), *vars(runner.test_loop)}


def test_manual_optimization_logs_the_loss_of_the_modules_step():
    class Manual(toys.Subclassed):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            losses.append(super().training_step(batch))
            self.manual_backward(losses[-1] / 4)
            self.optimizers().step()

    losses, fitted = [], trainer()
    fitted.fit(Manual(global_mean=False), loader([make_batch(), make_batch(3)]))
    assert fitted.callback_metrics["train/loss"].item() == pytest.approx(losses[-1].item())


def test_by_position_beside_the_types_and_after_left_padding():
    module = toys.Subclassed(types=["a", "b"], metrics=[MeanLoss(), ByPosition(TokenCount(), [4])])
    mask = (torch.arange(10) >= torch.tensor([[0], [5]])).long()
    batch = {"input_ids": make_batch()["input_ids"], "attention_mask": mask, "type_ids": torch.arange(2)}
    (logged,) = trainer().validate(module, loader([batch]), verbose=False)
    assert [logged[f"val/tokens_by_position/{part}"] for part in ("0-3", "4+")] == [3 + 3, 6 + 1]
    assert "val/loss/b" in logged


def test_a_training_value_covers_its_whole_step():
    class Watch(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            seen.append(int(trainer.callback_metrics.get("train/tokens", 0)))

    seen, batches = [], [make_batch(count) for count in range(1, 8)]
    callbacks = [MetricsLogger(TokenCount()), Watch()]
    trainer(callbacks=callbacks, accumulate_grad_batches=3).fit(Unrelated(), loader(batches))
    assert seen == [0, 0, 6, 6, 6, 6, 7]  # the second step is not logged


def test_two_metrics_of_one_name_are_refused():
    with pytest.raises(ValueError, match="Two metrics would be logged as 'loss'"):
        MetricsLogger([MeanLoss(), MeanLoss()])


def test_labels_that_are_shifted_already_are_refused():
    tokens = make_batch()["input_ids"]
    batches = loader([{"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}])
    with pytest.raises(ValueError, match="'shift_labels'"):
        trainer(callbacks=[MetricsLogger(MeanLoss())]).validate(Unrelated(), batches, verbose=False)


def test_a_repeated_sample_is_left_out_when_the_collator_packs_the_samples():
    samples = [torch.arange(length) for length in (3, 4, 5)]

    def flatten(rows):
        return {"input_ids": torch.cat(rows)[None], "position_ids": torch.cat(rows)[None]}

    counts = []
    for rank in range(2):  # the second rank gets the first sample again
        sampler = torch.utils.data.DistributedSampler(samples, num_replicas=2, rank=rank, shuffle=False)
        data = torch.utils.data.DataLoader(samples, batch_size=2, sampler=sampler, collate_fn=flatten)
        logged = trainer(callbacks=[MetricsLogger([TokenCount()])]).validate(Unrelated(), data, verbose=False)
        counts.append(logged[0]["val/tokens"])
    assert counts == [2 + 4, 3]
