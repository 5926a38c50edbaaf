"""Logits that are recorded instead of computed, and the means to put them into one call of a model."""
