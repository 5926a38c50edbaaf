"""Measuring and drawing the memory of a training step."""
