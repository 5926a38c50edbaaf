"""What the module and the mixin do around a training step."""
