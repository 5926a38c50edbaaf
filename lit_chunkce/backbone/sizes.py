"""The default size of a chunk. Each chunk costs a fixed time, so it is as large as its activations allow."""

from torch import Tensor

from lit_chunkce.backbone.chunks import token_shape
from lit_chunkce.model.replay import batch_tokens
from lit_chunkce.ops.device_profile import planned_device

_MOST_TOKENS = 8192  # more gain no speed
_FEWEST_CHUNKS, _CHUNKS_OF_A_NORM, _COMPILED_CHUNKS = 16, 4, 4


def default_chunk_size(hidden: Tensor, growth: float, is_norm: bool, is_compiled: bool = False) -> int:
    """Tokens in a chunk of ``hidden``, for a part that saves ``growth`` times its input for backward.

    A chunk's activations then take about as much room as the whole input. That is what attention's backward takes
    anyway, so smaller chunks would not lower the step's peak. A compiled chunk costs more to call and saves less, so
    there are fewer.
    """
    tokens, width = token_shape(hidden).numel(), hidden.shape[-1]
    if is_norm and growth < 1.5:  # a fused kernel saves only its input, so chunks would add a pass and free nothing
        return tokens
    chunks = _CHUNKS_OF_A_NORM if is_norm else _COMPILED_CHUNKS if is_compiled else max(round(growth), _FEWEST_CHUNKS)
    # Fewer tokens would leave the device's matmuls short of work, or spend their time on reading the weights.
    fewest = max(width, 256 if planned_device(hidden.device).type == "cpu" else 2048)
    # With shared prefixes, attention takes room for the whole batch's keys. There are still two chunks, since a
    # checkpoint of another library's does not know this when it runs a part again, and must see the same calls.
    shared = min(batch_tokens.get() // chunks, tokens // 2)
    return max(min(max(-(-tokens // chunks), shared), _MOST_TOKENS), fewest)
