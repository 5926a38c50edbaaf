"""Text files to batches."""

from lit_chunkce.data.python_text import PythonTextDataModule
from lit_chunkce.data.text import TextDataModule

__all__ = ["PythonTextDataModule", "TextDataModule"]
