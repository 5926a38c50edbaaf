"""The code that reads and overwrites a tile of logits, in torch operations or in Triton."""
