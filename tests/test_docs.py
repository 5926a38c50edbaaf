"""Today's manual runs, and so does that of each earlier release.

A page's Python blocks run in order, as one program. stored/manual-<version> holds a release's code blocks, by page, and
its examples. What is still the same today is tested only once. ``make docs`` checks the links.
"""

import math
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import yaml

from tests.commands import ROOT, _cache, in_process, pretrained  # noqa: F401

TODAY = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PAGES = [*TODAY, *sorted(ROOT.glob("tests/stored/manual-*/*.md"))]


def name_of(path):
    return f"{path.parent.name}/{path.name}" if "stored" in path.parts[-3:] else path.name


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def distinct(texts):
    """One test for each text, named by the first page that has it."""
    first = {}
    for text, page in texts:
        first.setdefault(text, name_of(page))
    return [pytest.param(text, id=name) for text, name in first.items() if text]


@pytest.mark.parametrize("program", distinct(("\n".join(blocks(page, "python")), page) for page in PAGES))
def test_the_code_runs(program):
    exec(compile(program, "the page", "exec"), {"__name__": "docs"})


@pytest.mark.parametrize(
    "text",
    distinct(
        (block, page) for page in PAGES for block in blocks(page, "yaml") if block.startswith(("model:", "trainer:"))
    ),
)
def test_the_yaml_is_accepted(text, in_process, capsys):  # noqa: F811
    Path("mine.yaml").write_text(text)
    with pytest.raises(SystemExit, match="0"):
        in_process("fit", "-c", "finetune", "-c", "mine.yaml", "--print_config")
    assert yaml.safe_load(capsys.readouterr().out)["config_version"] == 1


COMMANDS = {
    shlex.join(argument for argument in shlex.split(line, comments=True) if argument != "--print_config")
    for page in PAGES
    for block in blocks(page, "bash")
    for line in block.replace("\\\n", " ").splitlines()
    if line.startswith("lightning ") and not re.search("runs/|CHECKPOINT", line)  # test_cli.py makes a run to use
}


@pytest.mark.parametrize("line", sorted(COMMANDS))
def test_the_commands_are_accepted(line, in_process, capsys):  # noqa: F811
    with pytest.raises(SystemExit, match="0"):
        in_process(*shlex.split(line)[1:], "--print_config")
    assert yaml.safe_load(capsys.readouterr().out)["config_version"] == 1


def has_changed(example):
    today = ROOT / "examples" / example.name
    return not today.exists() or today.read_bytes() != example.read_bytes()


@pytest.mark.parametrize("path", filter(has_changed, sorted(ROOT.glob("tests/stored/manual-*/*.py"))), ids=name_of)
def test_an_earlier_releases_example_runs(path, request):
    example = runpy.run_path(path)
    if path.stem == "fabric_finetune":
        request.getfixturevalue("pretrained")
        options = {"steps": 4, "seq_len": 32, "learning_rate": 0.03, "accelerator": "cpu"}
        history = example["finetune"]("notes.jsonl", "tiny", "tuned", **options)
        assert history[-1]["MeanLoss"] < history[0]["MeanLoss"] < math.inf
    elif path.stem == "memory_picture":
        assert example["main"](Path("memory.png"), tokens=64, vocab_size=256, steps=1)
    elif path.stem == "distill":
        request.getfixturevalue("pretrained")
        module = example["Distiller"](example["load_pretrained"]("tiny").eval(), teacher="tiny")
        assert module.chunked_loss(torch.arange(8)[None]).loss < 1e-5  # the student is the teacher
    else:
        assert example["main"]()
