import lightning
import pytest
import torch

from lit_chunkce import MeanLoss, MetricsLogger, PerType, TokenAccuracy, TokenCount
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
