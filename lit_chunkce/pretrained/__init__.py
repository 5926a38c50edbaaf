"""Models for the command line: a small GPT, and pretrained ones by name."""
