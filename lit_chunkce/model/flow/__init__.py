"""Follow the tokens through the operations that a model really runs, and report what crosses between them.

The answer rests on which operations run along which axes, and never on comparing values. So it holds for weights that
start at zero, and for rows far longer than the one that is followed.

- ``labels`` keeps, beside each tensor, the token that each of its elements belongs to.
- ``rules`` and ``indexing`` say how each operator passes those on. An operator without a rule proves nothing.
- ``lengths`` follows the number of tokens through Python's arithmetic and comparisons.
- ``operators`` and ``functions`` watch one call and feed a ``tracer``. ``follow`` makes the calls.
"""

from lit_chunkce.model.flow.findings import Finding
from lit_chunkce.model.flow.follow import attention_stand_in, follow_tokens, trace_width
from lit_chunkce.model.flow.operation import tensors_in
from lit_chunkce.model.flow.tracer import is_following, not_followed

__all__ = [
    "Finding",
    "attention_stand_in",
    "follow_tokens",
    "is_following",
    "not_followed",
    "tensors_in",
    "trace_width",
]
