import sys

from benchmarks import gpu_check


def test_each_section_is_written_at_once_and_no_failure_stops_the_rest(tmp_path):
    output = tmp_path / "report.md"
    programs = {
        "crashes": (300, "raise SystemExit('out of memory')"),
        "hangs": (1, "import time; time.sleep(60)"),
        "works": (300, f"print(open({str(output)!r}).read().count('FAILED'), 'so far')"),
    }
    sections = {name: (share, [sys.executable, "-c", code]) for name, (share, code) in programs.items()}
    assert gpu_check.run_sections("Title", sections, output, seconds=100) == 2
    assert all(part in output.read_text() for part in ("out of memory", "not finished after", "## works\n\n2 so far"))
