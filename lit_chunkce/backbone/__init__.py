"""Activation checkpointing by block, and the token-wise parts of each block in chunks."""
