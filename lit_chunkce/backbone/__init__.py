"""The model below its head: packed rows, activation checkpointing, and feed-forward parts in chunks."""
