"""The mathematics: checks, the chunk plan, the pass over the head and its back ends."""
