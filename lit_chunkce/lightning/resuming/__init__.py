"""Stopping a run, saving it, and resuming it."""
