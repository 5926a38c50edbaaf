"""Moved to ``model``."""

from lit_chunkce.model.override import OnRead, is_call_overridden, overriding, plain_type
from lit_chunkce.model.trial import without_dropout

__all__ = ["OnRead", "is_call_overridden", "overriding", "plain_type", "without_dropout"]
