import json
import os
import sys

import pytest

from lit_chunkce.cli import preview

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, hf_tokenizer):
    """Preview the finetune config on a model folder that holds a tokenizer and no weights."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    hf_tokenizer.chat_template = TEMPLATE
    hf_tokenizer.save_pretrained("model")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho", "reasoning": "so"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}) + '\n{"text": ""}\n')
    (tmp_path / "notes.txt").write_text("\x1b[2J" + "x" * 995)

    def run(*more, sources='{"chat[en]": "chat.jsonl", "notes": "notes.txt"}'):
        data = [f"--data.sources={sources}", "--data.seq_len=600", "--data.val_fraction=0"]
        data.append("--data.allow_template_drops=true")
        preview.main(["--config", "finetune", "--model.model.name=model", *data, *more])
        return capsys.readouterr().out

    return run


def test_rows_are_marked_and_totals_are_right(run):
    out = run()
    assert "<|im_start|>user↵\nHi<|im_end|><|im_start|>assistant↵\n⟦Ho<|im_end|>⟧\n" in out
    assert "== chat[en] (train) ==\n1 document, 1 row, 22 tokens, 3 scored (13.6%), padding 96.3%\n" in out
    assert "== notes (train) ==\n1 document, 2 rows, 1,001 tokens, 1,001 scored (100.0%), padding 16.6%\n" in out
    for part in ("! left out 1 of 2 records", "leaves out the reasoning", "longer than seq_len=600", "characters …"):
        assert out.count(part) == 1
    assert "\x1b" not in out
    assert out.endswith("stop at <|im_end|>, <|endoftext|>\n")


def test_colour_on_a_terminal_and_a_test_split(run, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = run("--chars=0", "--data.allow_overlap=true", '--data.test_sources={"notes": "notes.txt"}')
    assert "\x1b[32m⟦Ho<|im_end|>⟧\x1b[0m" in out
    assert "x" * 590 in out
    assert "== notes (test) ==\n1 document, 2 rows, 1,200 tokens, 1,000 scored" in out


def test_a_config_that_only_evaluates(run):
    out = run('--data.test_sources={"notes": "notes.txt"}', sources="null")
    assert (out.count("=="), out.count("(test)"), out.count("⟦")) == (2, 1, 3)


def test_mistakes_end_with_a_message(run, capsys):
    with pytest.raises(SystemExit, match=r"missing\.txt: found no file"):
        run(sources='{"a": "missing.txt"}')
    mistakes = {
        "at least 0": ["--rows=-1"],
        "Set --data.tokenizer": ["--data=lit_chunkce.TextDataModule", '--data.sources={"a": "notes.txt"}'],
        "reads a TextDataModule": ["--data=lightning.pytorch.demos.boring_classes.BoringDataModule"],
    }
    for message, arguments in mistakes.items():
        with pytest.raises(SystemExit):
            preview.main(arguments)
        assert message in capsys.readouterr().err
