"""Each page's Python blocks run in order, as one program, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from lit_chunkce import cli

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_resolve(page, monkeypatch, tmp_path):
    monkeypatch.setenv("LIT_CHUNKCE_CACHE", str(tmp_path))
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "docs"})
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_yaml_is_accepted(monkeypatch, capsys):
    Path("mine.yaml").write_text(blocks(ROOT / "docs/command-line.md", "yaml")[0])
    monkeypatch.setattr(sys, "argv", ["lightning", "fit", "-c", "finetune", "-c", "mine.yaml", "--print_config"])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["memory_budget"] == "256MiB"


COMMANDS = [
    line
    for page in PAGES
    for block in blocks(page, "bash")
    for line in block.splitlines()
    if line.startswith("lightning ") and "runs/" not in line  # test_cli.py makes a run, and uses its files
]


@pytest.mark.parametrize("line", COMMANDS)
def test_the_commands_are_accepted(line, monkeypatch, capsys):
    arguments = [argument for argument in shlex.split(line, comments=True) if argument != "--print_config"]
    monkeypatch.setattr(sys, "argv", [*arguments, "--print_config"])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert yaml.safe_load(capsys.readouterr().out)["config_version"] == 1
