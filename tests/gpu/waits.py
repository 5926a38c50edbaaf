"""Count how often the host waits for the device, on a GPU or on the stand-in."""

import contextlib
import traceback
import warnings
from pathlib import Path

import torch


@contextlib.contextmanager
def count_waits():
    """Yields a list that gains a short call stack for each wait, so that a failed assertion shows who waited."""
    waits = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def record(message, *args, **kwargs):
            if "called a synchronizing" not in str(message):
                return show(message, *args, **kwargs)
            frames = [frame for frame in traceback.extract_stack()[:-1] if Path(frame.filename).name != "warnings.py"]
            waits.append(" < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-7:-1]))

        warnings.showwarning = record
        warnings.filterwarnings("always", ".*called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
