"""The module, the mixin, the Fabric hook, the callbacks and resuming."""
