"""Measuring, drawing and estimating the memory of a training step."""
