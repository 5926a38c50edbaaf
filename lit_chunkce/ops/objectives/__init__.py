"""The losses, each as a few sums over the vocabulary per token."""
