"""Chunked cross-entropy for PyTorch Lightning and Fabric."""

__version__ = "0.1.0"
