import json
import re
import shlex

import numpy as np
import pytest
import torch

import lit_chunkce as lc
from lit_chunkce.cli import plan
from lit_chunkce.cli.config import CommandConfig
from lit_chunkce.estimate import search
from lit_chunkce.estimate.api import estimate_memory
from lit_chunkce.estimate.trace import Setup, Trace

LLAMA = {
    "model_type": "llama", "vocab_size": 32000, "hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip


def finetune(folder, config=LLAMA):
    (folder / "config.json").write_text(json.dumps(config))  # and no weights
    return ["--config", "finetune", "--model.model.name", str(folder)]


def rows_of(output):
    found = re.findall(r"^(plain|chunked|\+)(.*?) +([\d,]+) +([\d,]+)  (.*)$", output, re.MULTILINE)
    return {start + name: (int(length.replace(",", "")), flags) for start, name, length, _, flags in found}


def test_a_config_that_keeps_attention_is_planned_with_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(plan, "_ROWS", {name: row for name, row in plan._ROWS.items() if name == "+ backbone"})
    rows = []
    for flag in ("true", "{keep_attention: true}"):
        plan.main([*finetune(tmp_path), "--memory", "2GiB", "--model.chunk_backbone", flag])
        rows.append(rows_of(capsys.readouterr().out)["+ backbone"])
    assert rows[1][0] < rows[0][0]
    assert rows[1][1].endswith("'{keep_attention: true}'")


def test_sequence_parallelism_is_counted(capsys, monkeypatch):
    monkeypatch.setattr(plan, "_ROWS", {name: plan._ROWS[name] for name in ("plain logits", "+ backbone")})
    plan.main(["--config", "sequence_parallel", "--memory", "200MiB", "--device", "cpu", "--trainer.devices", "4"])
    output = capsys.readouterr().out
    assert "sharded over 4 devices, each row split over 2" in output
    module = lc.ChunkedLMModule(lc.GPT(16384, heads=4), chunk_backbone=True)
    options = {"seq_len": rows_of(output)["+ backbone"][0], "device": "cpu", "documents": 2, "data_parallel": 2}
    assert 190 < estimate_memory(module, sequence_parallel=2, **options).peak_mib <= 200
    assert estimate_memory(module, sharded=True, **options).peak_mib > 300


def test_the_flags_give_a_step_that_just_fits(tmp_path, capsys):
    arguments = finetune(tmp_path)
    plan.main([*arguments, "--memory", "2GiB"])
    output = capsys.readouterr().out
    rows = rows_of(output)
    lengths = [length for length, _ in rows.values()]
    assert len(rows) == 5
    assert lengths == sorted(set(lengths))
    assert all(part in output for part in ("estimate", "fragmentation", "bf16-mixed", "on the host"))
    for name in ("chunked head", "+ backbone, offloaded"):
        config = CommandConfig("plan", "", [*arguments, *shlex.split(rows[name][1], comments=True)])
        with torch.device("meta"):
            module = config.build_module()
        length = config.settings.data.init_args.seq_len
        fitting, longer = (
            estimate_memory(module, seq_len=n, precision="bf16-mixed", documents=2).peak_mib
            for n in (length, int(1.05 * length))
        )
        assert fitting <= 2048 < longer


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"device": "cuda", "precision": "bf16-mixed", "data_parallel": 1, "documents": 2}),
        ("--device cpu --data.batch_size 3", {"precision": "32-true", "batch_size": 3}),
        ("--trainer.precision bf16-true --data.packing false", {"precision": "bf16-true", "documents": 1}),
        ("--trainer.devices 4 --trainer.num_nodes 2 --trainer.strategy fsdp", {"data_parallel": 8, "sharded": True}),
        ("--trainer.devices [0,2] --trainer.strategy ddp", {"data_parallel": 2, "sharded": False}),
        (
            "--trainer.accumulate_grad_batches 4 --trainer.accelerator cpu",
            {"accumulate_grad_batches": 4, "device": "cpu"},
        ),
    ],
)
def test_the_settings_reach_the_estimate(tmp_path, monkeypatch, flags, expected):
    def trace_step(module, length, setup, names):
        seen.append((setup, sum(parameter.requires_grad for parameter in module.parameters())))
        return line(length)

    seen = []
    monkeypatch.setattr(search, "trace_step", trace_step)
    plan.main([*finetune(tmp_path), "--memory", "1GiB", "--model.model.lora_rank", "4", *flags.split()])
    setup, trained = seen[-1]
    assert {name: getattr(setup, name) for name in expected} == expected
    assert trained == 2 * 7 * 2  # two matrices for each linear layer


def line(length, *others, square=False):
    peaks = [100 + length / 10, *others]
    return Trace(max(peaks), (0,) * 5, 0, "", "", np.array([peaks]), square)


@pytest.mark.parametrize(
    ("trace_at", "memory", "expected"),
    [
        (line, 10_100, 100_000),
        (line, 200, 1000),
        (line, 50, 0),
        (line, 1e9, search.LONGEST),
        (lambda n: line(n, 9000), 10_100, 100_000),  # the optimizer's step hides the slope
        (lambda n: line(n, n * n / 1e5, square=True), 9000, 30_000),
        (lambda n: line(n, 1e5 * (n > 50_000)), 10_100, 50_000),  # no polynomial fits a cliff
        (lambda n: line(min(n, 5000) + n / 100), 1600, 1_000_000),
    ],
)
def test_the_search(trace_at, memory, expected):
    length, trace = search.longest_context(trace_at, memory, search.LONGEST, 4352)
    assert 0.97 * expected - search.STEP <= length <= expected
    assert trace.peak_mib <= memory or not length


@pytest.mark.parametrize("alike", [True, False])
@pytest.mark.parametrize(
    "options", [{"chunk_head": False}, {"chunk_backbone": {"offload": True}, "accumulate_grad_batches": 2}]
)
def test_shallow_copies_stand_in_only_for_blocks_that_are_alike(alike, options):
    with torch.device("meta"):
        model = lc.GPT(512, 128, 9)
        if not alike:
            model.blocks[7].up, model.blocks[7].down = torch.nn.Linear(128, 4096), torch.nn.Linear(4096, 128)
    tracer = search.make_tracer(lc.ChunkedLMModule(model), Setup(), 4352)
    assert tracer.__name__ == ("by_depth" if alike else "whole")
    found, expected = (
        tracer(30000, Setup(**options)),
        estimate_memory(model, seq_len=30000, **{"chunk_head": True} | options),
    )
    assert (found.peak_mib, found.host_mib) == pytest.approx((expected.peak_mib, expected.host_mib), rel=1e-3)


def test_learned_positions_end_the_search(tmp_path, capsys):
    gpt2 = {"model_type": "gpt2", "n_positions": 100, "n_embd": 8, "n_head": 1, "n_layer": 1}
    plan.main([*finetune(tmp_path, gpt2), "--memory", "1GiB"])
    output = capsys.readouterr().out
    assert [length for length, _ in rows_of(output).values()] == [100] * 5
    assert "100 is all the model's positions" in output


class NeedsValues(lc.GPT):
    def forward(self, input_ids):
        return super().forward(input_ids[:, : int(self.embedding.weight.sum())])


def test_a_model_that_cannot_be_traced():
    with pytest.raises(SystemExit, match="cannot run on fake tensors"):
        plan.main(["--config", "long_ctx", "--model.model", f"{__name__}.NeedsValues", "--memory", "1GiB"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config long_ctx", "give --memory"),
        ("--config long_ctx --memory plenty", "a size such as 80GiB"),
        ("--config long_ctx --memory 1GiB --device tpu", "device must be one of"),
        ("--config fsdp2_tp --memory 1GiB", "tensor parallelism"),
        ("--config sequence_parallel --memory 1GiB --trainer.devices 3", "size=2 must divide"),
        ("--config ddp --memory 1GiB --trainer.strategy deepspeed_stage_2", "cannot estimate the strategy"),
        ("--config ddp --memory 1GiB --trainer.strategy FSDPStrategy --trainer.strategy.sharding_strategy HYBRID_SHARD",
         "not HYBRID_SHARD"),
    ],
)  # fmt: skip
def test_refusals(capsys, monkeypatch, flags, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        plan.main(flags.split())
    assert message in capsys.readouterr().err
