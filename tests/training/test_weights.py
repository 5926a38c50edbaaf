"""Weights that are not finite are never saved, and bfloat16 weights learn as float32 ones do."""

import math
import os

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.testing import assert_close

from lit_chunkce import GPT, ChunkedLMModule, ParallelGPTModule
from lit_chunkce.lightning.optimizer import CompensatedAdamW
from tests.toys import Plain, loader, make_batch, tiny_llama, trainer
from tests.training.test_guest import Mixed
from tests.training.test_stopping import in_own_group

BATCHES = [make_batch(seed=seed) for seed in range(6)]


def spoil(step, rank=0):
    def before_step(runner, module, _):
        if runner.global_step == step and runner.global_rank == rank:
            gradient = next(module.parameters()).grad
            (gradient.to_local() if hasattr(gradient, "to_local") else gradient)[0, 0] = math.inf

    return LambdaCallback(on_before_optimizer_step=before_step)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("make", [lambda: ChunkedLMModule(Plain()), Mixed])
def test_an_infinite_gradient_does_not_replace_the_good_checkpoint(make, weights_only):
    saver = ModelCheckpoint(
        "saved", "only", every_n_train_steps=2, enable_version_counter=False, save_weights_only=weights_only,
        save_on_exception=True,
    )  # fmt: skip
    runner = trainer(callbacks=[spoil(2), saver], enable_checkpointing=True)
    with pytest.raises(FloatingPointError, match=r"after step 4, first in model.embedding.weight"):
        runner.fit(make(), loader(BATCHES))
    with pytest.raises(FloatingPointError):
        runner.save_checkpoint("saved/later.ckpt")
    assert os.listdir("saved") == ["only.ckpt"]
    saved = torch.load("saved/only.ckpt", weights_only=True)
    assert saved["global_step"] == 2
    assert all(weight.isfinite().all() for weight in saved["state_dict"].values())


@pytest.mark.parametrize(("make", "step"), [(lambda: ChunkedLMModule(Plain()), 3), (Mixed, 6)])
def test_the_run_ends_at_the_next_logged_step_or_at_its_end(make, step):
    with pytest.raises(FloatingPointError, match=f"after step {step}"):
        trainer(callbacks=[spoil(1)], log_every_n_steps=3).fit(make(), loader(BATCHES))


def test_a_mask_may_hold_minus_infinity():
    module = ChunkedLMModule(Plain())
    module.model.register_buffer("mask", torch.full((2,), -math.inf))
    trainer(enable_checkpointing=True).fit(module, loader(BATCHES[:1]))
    assert os.listdir("checkpoints")


def test_float16_weights_are_refused_before_training():
    runner = trainer()
    with pytest.raises(ValueError, match=r"float16.*16-mixed"):
        runner.fit(ChunkedLMModule(Plain().half()), loader(BATCHES))
    assert runner.global_step == 0


@pytest.mark.parametrize(("beta", "decay"), [(0.95, 0), (0.95, 0.5), (0.999, 0)])
@pytest.mark.parametrize(("shape", "size"), [((512,), 1), ((16, 32), 0.1)], ids=["norm", "matrix"])
def test_small_steps_add_up_as_in_float32(shape, size, beta, decay):
    torch.manual_seed(0)
    start, direction = (size * torch.randn(shape)).bfloat16(), torch.randn(shape)
    weights = [start.to(dtype, copy=True).requires_grad_() for dtype in (torch.float64, torch.bfloat16, torch.bfloat16)]
    kinds = zip((torch.optim.AdamW, CompensatedAdamW, torch.optim.AdamW), weights, strict=True)
    optimizers = [kind([weight], 1e-4, (0.9, beta), weight_decay=decay) for kind, weight in kinds]
    for step in range(600):
        gradient = ((direction + torch.randn(shape)) * 0.995**step).bfloat16()
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = gradient.to(weight.dtype)
            optimizer.step()
    exact, ours, plain = (weight.detach().double() - start for weight in weights)
    assert (ours + optimizers[1].state[weights[1]]["compensation"] - exact).norm() < 0.01 * exact.norm()
    assert (plain - exact).norm() > 0.3 * exact.norm()


def test_other_weights_get_torchs_own_step():
    ours, theirs = (torch.ones(4, requires_grad=True) for _ in range(2))
    optimizers = CompensatedAdamW([ours]), torch.optim.AdamW([theirs])
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(4)
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(ours, theirs)


class PlainAdamW(ChunkedLMModule):
    def configure_optimizers(self):
        made = super().configure_optimizers()
        made["optimizer"].__class__ = torch.optim.AdamW
        del made["optimizer"].step  # the scheduler's wrapper of the other class's step
        return made


def fit(kind=ChunkedLMModule, dtype=torch.bfloat16, checkpoint=None, steps=6, precision=None, **options):
    torch.manual_seed(0)
    model = Plain().bfloat16().to(dtype)
    module = kind(model, **{"learning_rate": 5e-4, "schedule": "constant", "warmup_steps": 0} | options)
    runner = trainer(max_steps=steps, max_epochs=-1, precision=precision)
    runner.fit(module, loader(BATCHES[:2]), ckpt_path=checkpoint, weights_only=True)
    return torch.cat([weight.detach().float().flatten() for weight in model.parameters()]), runner


def test_a_bfloat16_model_moves_as_a_float32_one():
    start, exact = (fit(dtype=torch.float32, steps=steps)[0] for steps in (0, 30))
    rounding = (exact.bfloat16() - exact).norm()
    for options in ({}, {"dtype": torch.float32, "precision": "bf16-true"}):
        assert (fit(steps=30, **options)[0] - exact).norm() < 1.5 * rounding
    with pytest.warns(UserWarning, match="cannot move"):
        assert (fit(PlainAdamW, steps=30)[0] - exact).norm() > 0.5 * (exact - start).norm() > 2 * rounding
    assert type(fit(steps=1, optimizer=torch.optim.AdamW)[1].optimizers[0]) is CompensatedAdamW


@pytest.mark.filterwarnings("error:This checkpoint will not resume", "error:The checkpoint's optimizer")
@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.9, 0.999)])
def test_the_compensations_resume_exactly_and_torchs_state_loads(betas):
    fit(steps=3, betas=betas)[1].save_checkpoint("a.ckpt", weights_only=False)
    runs = [fit(checkpoint=checkpoint, betas=betas)[1] for checkpoint in ("a.ckpt", None)]
    assert_close(*(run.optimizers[0].state_dict()["state"] for run in runs), rtol=0, atol=0)
    fit(PlainAdamW, steps=3, betas=betas)[1].save_checkpoint("old.ckpt", weights_only=False)
    assert fit(checkpoint="old.ckpt", betas=betas)[1].optimizers[0].state_dict()["state"][0]["step"] == 6


def test_rotary_frequencies_stay_float32():
    model = tiny_llama()
    model.register_buffer("table", torch.ones(3))
    before = model.model.rotary_emb.inv_freq.clone()
    trainer(precision="bf16-true").fit(ChunkedLMModule(model), loader(BATCHES[:1]))
    assert_close(model.model.rotary_emb.inv_freq, before, rtol=0, atol=0)
    assert model.table.dtype == model.lm_head.weight.dtype == torch.bfloat16


def test_two_ranks_with_shards():
    class Old(PlainAdamW, ParallelGPTModule):
        pass

    def run(kind=ParallelGPTModule, checkpoint=None, callbacks=(), steps=4, sharded=True):
        torch.manual_seed(0)
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=sharded)
        saver = ModelCheckpoint(
            "resumed" if checkpoint else f"{kind.__name__}{sharded}", "{step}", every_n_train_steps=2, save_top_k=-1
        )
        runner = trainer(
            devices=2, strategy=strategy, precision="bf16-true", max_steps=steps, max_epochs=2,
            callbacks=[saver, *callbacks], enable_checkpointing=True,
        )  # fmt: skip
        runner.fit(kind(GPT(37, 8, 1, 2), schedule="constant"), loader(BATCHES), ckpt_path=checkpoint)
        return [
            {name: getattr(part, "_local_tensor", part) for name, part in state.items()}
            for state in runner.optimizers[0].state.values()
        ]

    def check():
        assert_close(run(), run(checkpoint="ParallelGPTModuleTrue/step=2.ckpt"), rtol=0, atol=0)
        for sharded in (True, False):
            run(Old, steps=2, sharded=sharded)
            state = run(checkpoint=f"Old{sharded}/step=2.ckpt", steps=3)[0]
            assert (state["step"], "compensation" in state) == (3, True)
        with pytest.raises(FloatingPointError, match="after step 2"):
            run(callbacks=[spoil(1, rank=1)])

    in_own_group(check, ranks=2)
