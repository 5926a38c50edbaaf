"""Compile csrc/ against the installed torch, once for each version of either."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent.resolve()  # without importing it


def why_unavailable():
    """Why this machine cannot have the stand-in, or "" if it can."""
    if sys.platform != "linux":
        return "the stand-in CUDA device needs Linux"
    if any((torch_folder() / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip")):
        return "the stand-in CUDA device needs the CPU build of torch: a GPU build has registered 'cuda' already"
    return "" if shutil.which("g++") else "the stand-in CUDA device needs g++"


def build():
    """The path of the shared library. The first call takes about half a minute; other processes wait for it."""
    torch = torch_folder()
    digest = hashlib.sha256(f"{torch} {importlib.metadata.version('torch')}".encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lit_chunkce_standin")
    cache.mkdir(parents=True, exist_ok=True)
    library = cache / f"{digest.hexdigest()[:16]}.so"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            compile_flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{torch}/include"]
            link_flags = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run(["g++", *compile_flags, SOURCES / "library.cpp", *link_flags, "-o", partial], check=True)
            partial.replace(library)
    return library
