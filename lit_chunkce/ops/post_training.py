"""The public functions for reinforcement learning, and for distillation from a teacher's top k."""

from collections.abc import Callable
from typing import Literal, Unpack, overload

import torch
from torch import Tensor

from lit_chunkce.ops.checks import check_sparse_targets, check_tensors
from lit_chunkce.ops.functional import linear_head
from lit_chunkce.ops.options import HeadKeywords, ObjectiveKeywords, ReductionKeywords, options_for
from lit_chunkce.ops.request import Request, Targets
from lit_chunkce.ops.score import score
from lit_chunkce.ops.sharding import whole
from lit_chunkce.ops.stats import TokenStats


# fmt: off
@overload
def token_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, objective: Callable[..., Tensor], *per_token: Tensor,
    with_entropy: bool = False, return_stats: Literal[False] = False, **options: Unpack[ObjectiveKeywords],
) -> Tensor: ...
@overload
def token_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, objective: Callable[..., Tensor], *per_token: Tensor,
    with_entropy: bool = False, return_stats: Literal[True], **options: Unpack[ObjectiveKeywords],
) -> tuple[Tensor, TokenStats]: ...
# fmt: on
def token_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    objective: Callable[..., Tensor],
    *per_token: Tensor,
    with_entropy: bool = False,
    temperature: float = 1.0,
    banned: Tensor | None = None,
    bias: Tensor | None = None,
    token_weights: Tensor | None = None,
    return_stats: bool = False,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    **options: Unpack[ReductionKeywords],
) -> Tensor | tuple[Tensor, TokenStats]:
    """Your own function of each label's log-probability as a loss, at the cost of the plain cross-entropy.

    Args:
        hidden: The final hidden states, [..., D].
        weight: The head's weight, [V, D].
        labels: Each position's vocabulary entry or ``ignore_index``, [...]. Nothing is shifted.
        objective: ``objective(logprobs, *per_token)`` gives each token's loss, element by element, in plain torch. It
            is called several times, on flat vectors of some of the tokens.
        *per_token: Tensors shaped like the labels, such as advantages or an older policy's log-probabilities. They get
            gradients if they need them.
        with_entropy: Call ``objective(logprobs, entropy, *per_token)``, with each position's differentiable entropy.
        temperature: Divides the final logits.
        banned: A bool mask of the entries that get probability 0, [V].
        bias: The head's bias, [V].
        token_weights: Multiplies each token's loss, [...]. "mean" divides by their sum.
        return_stats: Also return the ``TokenStats`` of the same pass, at ``temperature``.
        vocab_group: As in ``linear_cross_entropy``.
        **options: ``reduction``, ``z_loss``, ``extra_stats``, and the head and chunk options of ``LossOptions``.

    Returns:
        The loss: a scalar, or [...] with ``reduction="none"``. With ``return_stats``, (loss, stats).

    Raises:
        ValueError: If the objective mixes tokens, or closes over a tensor that needs a gradient.

    Example:
        >>> hidden, weight, labels = torch.ones(2, 8), torch.zeros(100, 8), torch.tensor([3, 4])
        >>> advantages = torch.tensor([1.0, 3.0])
        >>> token_loss(hidden, weight, labels, lambda logprobs, a: -a * logprobs, advantages)  # 2 · log(100)
        tensor(9.2103)
    """
    request = Request(
        "token_loss", options_for("token_loss", ReductionKeywords, options), stats=bool(return_stats),
        vocab_group=vocab_group, temperature=temperature, banned=banned, entropy=bool(with_entropy),
        objective=objective,
    )  # fmt: skip
    result = score(linear_head("weight", hidden, weight, bias), Targets(labels, token_weights, per_token), request)
    return result.value if result.stats is None else (result.value, result.stats)


def top_logprobs(
    hidden: Tensor,
    weight: Tensor,
    k: int,
    *,
    temperature: float = 1.0,
    banned: Tensor | None = None,
    bias: Tensor | None = None,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    **options: Unpack[HeadKeywords],
) -> tuple[Tensor, Tensor]:
    """Each position's k most likely vocabulary entries, without the logits.

    Args:
        hidden: The final hidden states, [..., D].
        weight: The head's weight, [V, D].
        k: How many entries, from 1 to V.
        temperature: Divides the final logits.
        banned: A bool mask of the entries that get probability 0, [V].
        bias: The head's bias, [V].
        vocab_group: As in ``linear_cross_entropy``.
        **options: The head and chunk options of ``LossOptions``.

    Returns:
        (log-probabilities, indices), both [..., k], the most likely first. Ties come in any order, as in ``topk``.
        The log-probabilities are those of the whole softmax, and are differentiable.

    Example:
        >>> logprobs, indices = top_logprobs(torch.ones(1), torch.tensor([[0.1], [0.6], [0.3]]).log(), k=2)
        >>> logprobs.exp(), indices
        (tensor([0.6000, 0.3000]), tensor([1, 2]))
    """
    own = options_for("top_logprobs", HeadKeywords, options)
    own.ignore_index = -100  # every position counts
    check_tensors(hidden, hidden=hidden)
    request = Request(
        "top_logprobs", own, stats=False, vocab_group=vocab_group, temperature=temperature, banned=banned, k=k
    )
    labels = torch.zeros(hidden.shape[:-1], dtype=torch.int64, device=hidden.device)
    result = score(linear_head("weight", hidden, weight, bias), Targets(labels), request)
    assert result.indices is not None
    return result.value, result.indices


# fmt: off
@overload
def soft_cross_entropy(
    hidden: Tensor, weight: Tensor, indices: Tensor, probabilities: Tensor, *, return_stats: Literal[False] = False,
    **options: Unpack[ObjectiveKeywords],
) -> Tensor: ...
@overload
def soft_cross_entropy(
    hidden: Tensor, weight: Tensor, indices: Tensor, probabilities: Tensor, *, return_stats: Literal[True],
    **options: Unpack[ObjectiveKeywords],
) -> tuple[Tensor, TokenStats]: ...
# fmt: on
def soft_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    indices: Tensor,
    probabilities: Tensor,
    *,
    temperature: float = 1.0,
    banned: Tensor | None = None,
    bias: Tensor | None = None,
    token_weights: Tensor | None = None,
    return_stats: bool = False,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    **options: Unpack[ReductionKeywords],
) -> Tensor | tuple[Tensor, TokenStats]:
    """-Σ probabilities · log p[indices] for each position, without the logits.

    Args:
        hidden: The final hidden states, [..., D].
        weight: The head's weight, [V, D].
        indices: Each position's target entries, [..., k]. One that equals ``ignore_index`` is skipped, and a position
            with no other does not count.
        probabilities: Their weights, [..., k]. They may not be negative, and need not sum to 1.
        temperature: Divides the final logits.
        banned: A bool mask of the entries that get probability 0, [V].
        bias: The head's bias, [V].
        token_weights: Multiplies each position's loss, [...]. "mean" divides by their sum.
        return_stats: Also return ``TokenStats``, whose label is each position's most probable target.
        vocab_group: As in ``linear_cross_entropy``.
        **options: ``reduction``, ``z_loss``, ``extra_stats``, and the head and chunk options of ``LossOptions``.

    Returns:
        The mean over the positions that count, or what ``reduction`` says. With ``return_stats``, (loss, stats).

    Example:
        >>> indices, probabilities = torch.tensor([[3, 7]]), torch.tensor([[0.3, 0.2]])
        >>> soft_cross_entropy(torch.ones(1, 8), torch.zeros(100, 8), indices, probabilities)  # log(100) / 2
        tensor(2.3026)
    """
    own = options_for("soft_cross_entropy", ReductionKeywords, options)
    check_tensors(hidden, hidden=hidden, indices=indices, probabilities=probabilities)
    check_sparse_targets(indices, probabilities, hidden.shape[:-1])
    indices, probabilities = whole(indices, "indices"), whole(probabilities, "probabilities")
    labels = labels_of(indices, probabilities, own.ignore_index)
    request = Request(
        "soft_cross_entropy", own, stats=bool(return_stats), vocab_group=vocab_group, temperature=temperature,
        banned=banned,
    )  # fmt: skip
    targets = Targets(labels, token_weights, indices=indices, probabilities=probabilities)
    result = score(linear_head("weight", hidden, weight, bias), targets, request)
    return result.value if result.stats is None else (result.value, result.stats)


def labels_of(indices: Tensor, probabilities: Tensor, ignore_index: int) -> Tensor:
    """Each position's most probable target, or ``ignore_index`` if it has none."""
    indices = indices.long()
    order = probabilities.detach().clamp(min=0).masked_fill(indices == ignore_index, -1)
    return indices.gather(-1, order.argmax(-1, keepdim=True)).squeeze(-1)
