import importlib.util
import sys

from benchmarks import gpu_check


def test_output_is_written_as_it_comes_and_no_failure_stops_the_rest(tmp_path):
    output = tmp_path / "report.md"
    programs = {
        "crashes": (300, "raise SystemExit('out of memory')"),
        "hangs": (3, "import subprocess; print('a first figure'); subprocess.run(['sleep', '600'])"),
        "works": (300, f"print(open({str(output)!r}).read().count('FAILED'), 'so far')"),
    }
    sections = {name: (limit, [sys.executable, "-uSc", code]) for name, (limit, code) in programs.items()}
    assert gpu_check.run_sections("Title", sections, output, seconds=100) == 2
    expected = ("out of memory", "a first figure\n\nFAILED: not finished after 3 s", "## works\n\n2 so far")
    assert all(part in output.read_text() for part in expected)


def test_what_is_left_out_is_named(tmp_path, monkeypatch):
    output = tmp_path / "report.md"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    sections = {"tests": (100, gpu_check.command_of("tests", standin=False))}
    assert gpu_check.run_sections("Title", sections, output, seconds=100) == 0
    assert "Skipped: pytest is not installed" in output.read_text()
    assert gpu_check.run_sections("Title", sections, output, seconds=0) == 1
    assert "the time is up" in output.read_text()
