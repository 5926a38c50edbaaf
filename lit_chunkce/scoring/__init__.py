"""From a batch to a result: read it, keep its documents apart, and run the model with its head chunked."""
