"""Where pickles of release 0.1.0 look for the monitor."""

from lit_chunkce.callbacks.memory.monitor import BackwardMemoryMonitor

__all__ = ["BackwardMemoryMonitor"]
