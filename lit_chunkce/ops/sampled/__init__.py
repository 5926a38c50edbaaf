"""The experimental sampled gradient of ``gradient_tolerance``."""
