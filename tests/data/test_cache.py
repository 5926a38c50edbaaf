"""The token cache is used when it is right, and never otherwise."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

from lit_chunkce.data import TextDataModule, cache, encoding, sources

RECORDS = [{"text": "one"}, {"text": "two"}]
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def builds(monkeypatch):
    """One entry for each time that a source is tokenized."""
    calls, encode = [], encoding.Encoder.encode
    monkeypatch.setattr(encoding.Encoder, "encode", lambda *args: calls.append(1) or encode(*args))
    return calls


def test_cache_follows_content_tokenizer_and_settings(tmp_path, make, scored, byte_tokenizer):
    def entries(data):
        return len(list(data.cache_dir.iterdir()))

    path = tmp_path / "x.txt"
    path.write_text("one")
    assert entries(make(path)) == entries(make(path, seq_len=9, packing=False, seed=1)) == 1
    before = path.stat()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert scored(make(path, "test").test_dataloader()) == ["two\n"]
    assert entries(make(path, add_eos=False)) == 3
    byte_tokenizer.add_tokens(["tw"])
    assert entries(make(path)) == 4


@pytest.mark.parametrize("name", ["tokens.bin", "scored.bin", "documents.bin", "hashes.u64", "summary.json"])
@pytest.mark.parametrize("damage", ["zeroed", "cut", "deleted"])
def test_a_damaged_cache_is_rebuilt(name, damage, make, scored):
    path = next(make(RECORDS).cache_dir.glob(f"*/{name}"))
    content = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(content[:2] + (b"\0" * 7 + content[9:] if damage == "zeroed" else b""))
    assert scored(make(RECORDS, "test").test_dataloader()) == ["one", "two"]
    assert path.read_bytes() == content


@pytest.mark.parametrize("saved_back", [False, True])
def test_a_source_saved_between_hashing_and_reading(saved_back, tmp_path, make, scored, monkeypatch):
    path, read_lines = tmp_path / "x.txt", sources.read_lines
    path.write_text("old")

    def save_then_read(*args):
        monkeypatch.setattr(sources, "read_lines", read_lines)
        path.write_text("new")
        yield from read_lines(*args)
        if saved_back:
            path.write_text("old")
            os.utime(path, (1, 1))  # file times may be coarser than this test is quick

    monkeypatch.setattr(sources, "read_lines", save_then_read)
    assert scored(make(path, "test").test_dataloader()) == ["old\n" if saved_back else "new\n"]
    path.write_text("old")
    assert scored(make(path, "test").test_dataloader()) == ["old\n"]


def test_a_source_that_never_stays_still(tmp_path, make, scored, monkeypatch):
    class Counting:
        passes = 0

        def __iter__(self):
            self.passes += 1
            yield {"text": str(self.passes)}

    assert scored(make(Counting(), "test").test_dataloader()) == ["3"]
    assert scored(make([{"text": "1"}], "test").test_dataloader()) == ["1"]

    path, read_lines = tmp_path / "x.txt", sources.read_lines
    path.write_text("a")
    monkeypatch.setattr(sources, "read_lines", lambda *a: path.write_text(path.read_text() + "a") and read_lines(*a))
    with pytest.raises(ValueError, match="still being written"):
        make(path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_build_killed_half_way_is_not_used_and_is_cleared_away(tmp_path, make, scored):
    child = os.fork()
    if child == 0:
        cache.os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        try:
            make(RECORDS)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert [path.name[:4] for path in (tmp_path / "cache").iterdir() if path.is_dir()] == [".v3-"]
    assert scored(make(RECORDS, "test").test_dataloader()) == ["one", "two"]
    assert [path.name[:3] for path in (tmp_path / "cache").iterdir()] == ["v3-"]


def test_of_racing_builders_one_builds(tmp_path):
    target, writes, barrier = tmp_path / "folder", [], threading.Barrier(4, timeout=30)
    waited = threading.local()

    def is_whole(folder):
        if not hasattr(waited, "done"):  # all four see the folder missing
            waited.done = barrier.wait()
            return False
        return (folder / "file").exists()

    def write(scratch):
        writes.append((scratch / "file").write_text("a"))

    threads = [threading.Thread(target=cache.build_folder, args=(target, write, is_whole)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(writes), (target / "file").read_text()) == (1, "a")


def test_a_cache_that_cannot_be_written(tmp_path, make):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Set cache_dir"):
        make(RECORDS, cache_dir=tmp_path / "file" / "cache")


def test_400_sources_at_1024_open_files(make, scored, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[0]), limits[1]))
    try:
        data = make({str(number): [{"text": str(number)}] for number in range(400)}, add_eos=False)
        assert sorted(map(int, scored(data.train_dataloader()))) == list(range(400))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def prepared(source, cache_dir):
    data = TextDataModule({"notes": source}, tokenizer=STORED / "v1" / "tokenizer.json", cache_dir=cache_dir)
    data.prepare_data()
    (folder,) = cache_dir.glob("v3-*")
    # Earlier caches do not know each record's line, which only reports use.
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "origins.idx"}


@pytest.mark.parametrize("version", ["cache-v2", "cache-v3"])
def test_the_cache_is_what_its_version_promises(version, tmp_path, builds):
    """If this fails, raise CACHE_VERSION and store a new example."""
    source = STORED / "v1" / "notes.jsonl"
    shutil.copytree(STORED / version, tmp_path / "stored")
    stored = prepared(source, tmp_path / "stored")
    assert not builds
    assert stored == prepared(source, tmp_path / "fresh")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.jsonl", '{"system": "Be brief.", "prompt": "a", "completion": "b"}'),
        ("x.jsonl", '{"messages": [{"role": "assistant", "content": "a"}, {"role": "assistant", "content": "b", '
         '"loss_mask": 0}]}'),
        ("x.jsonl", '{"instruction": "<|endoftext|>", "output": "b"}'),
        ("x.jsonl", '{"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2]}'),
        ("x.csv", "text\nwell,"),
        ("damaged.jsonl", '{"text": "a"}'),
    ],
)  # fmt: skip
def test_a_second_version_cache_that_may_be_wrong_is_rebuilt(name, content, tmp_path, builds, monkeypatch):
    shutil.copytree(STORED / "cache-v2", tmp_path / "old")
    (old,), key = (tmp_path / "old").iterdir(), cache.cache_key
    monkeypatch.setattr(cache, "cache_key", lambda *parts, version=3: old.name if version == 2 else key(*parts))
    if name.startswith("damaged"):
        (old / "scored.bin").write_bytes(bytes(164))
    (tmp_path / name).write_text(content)
    assert prepared(tmp_path / name, tmp_path / "old") == prepared(tmp_path / name, tmp_path / "fresh")
    assert len(builds) == 2


def test_a_first_version_cache_with_a_chat_is_rebuilt(tmp_path, builds):
    shutil.copytree(STORED / "v1" / "cache", tmp_path / "old")
    prepared(STORED / "v1" / "notes.jsonl", tmp_path / "old")
    assert len(builds) == 1


@pytest.mark.parametrize("damaged", [None, "tokens.bin", "scored.bin", "documents.bin"])
def test_a_first_version_cache_of_plain_text_is_taken_over_if_it_is_whole(damaged, tmp_path, builds):
    shutil.copytree(STORED / "cache-v1-text" / "cache", tmp_path / "old")
    if damaged:
        path = next(tmp_path.glob(f"old/*/{damaged}"))
        path.write_bytes(path.read_bytes()[:8] + bytes(8) + path.read_bytes()[16:])
    found = prepared(STORED / "cache-v1-text" / "text", tmp_path / "old")
    assert len(builds) == bool(damaged)
    assert found == prepared(STORED / "cache-v1-text" / "text", tmp_path / "fresh")
