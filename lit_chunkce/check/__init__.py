"""``check_module``: a module's loss and gradients against plain PyTorch, on the user's own weights and batch."""
