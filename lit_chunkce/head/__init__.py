"""Making an existing model's head chunked, without changing the model's code."""
