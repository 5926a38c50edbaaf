"""What the rewrites of a model share: one way each to patch, copy, try and replay it."""
