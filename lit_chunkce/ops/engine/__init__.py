"""One pass over the head: its plan, its tokens and operands, and the chunk loops."""
