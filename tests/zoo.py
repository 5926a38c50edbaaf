"""Parts of a block that treat tokens together in ways that a few tokens, one mode or the first weights would not show.

Each takes and gives [batch, tokens, width]. ``MIXING`` has, for each, the kind of finding that it has to get, and
``TOKEN_WISE`` has those that only look suspicious. What they do shows on rows of ``LONG`` tokens, in train mode, after
``wake`` has moved the weights that start at zero.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

import lit_chunkce as lc

VOCAB, WIDTH, LONG = 41, 8, 150
FAR = 64  # further than any row that is followed
EXPERTS = 4
MIXING, TOKEN_WISE = {}, {}


def part(kind=None):
    def register(function):
        (TOKEN_WISE if kind is None else MIXING)[function.__name__] = kind
        return function

    return register


class Part(nn.Module):
    """A feed-forward layer with the function of this name in it. It has what any of them needs."""

    def __init__(self, name, width=WIDTH):
        super().__init__()
        self.name, self.up, self.down = name, nn.Linear(width, width), nn.Linear(width, width)
        self.gate = nn.Parameter(torch.zeros(()))
        self.table = nn.Parameter(torch.zeros(2 * LONG, width))
        self.conv = nn.Conv1d(width, width, 2, dilation=FAR)
        self.router = nn.Parameter(torch.zeros(width, EXPERTS))
        self.experts = nn.Parameter(torch.randn(EXPERTS, width, width) / width**0.5)
        self.batch_norm = nn.BatchNorm1d(width)
        self.calls, self.generator = nn.Buffer(torch.zeros(())), random.Random(0)

    def forward(self, x):
        return self.down(globals()[self.name](self, self.up(x).tanh()))


def wake(model):
    """As if it had been trained for a while."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if not parameter.any():
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator))
    return model


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv = attend, nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, position_ids):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        if self.attend == "documents":
            return lc.document_attention(q, k, v, position_ids)[:, 0]
        documents = (position_ids == 0).cumsum(1)
        return F.scaled_dot_product_attention(q, k, v, (documents[:, :, None] == documents[:, None]).tril()[:, None])[
            :, 0
        ]


class Block(nn.Module):
    def __init__(self, name, attend):
        super().__init__()
        self.attention, self.norm, self.part = Attention(attend), nn.LayerNorm(WIDTH), Part(name)

    def forward(self, x, position_ids):
        x = x + self.attention(x, position_ids)
        return x + self.part(self.norm(x))


class Model(nn.Module):
    """A language model around a part. Its attention keeps documents apart, by a "mask" or by "documents"."""

    def __init__(self, name, attend="mask", layers=1):
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(2 * LONG, WIDTH)
        self.blocks = nn.ModuleList(Block(name, attend) for _ in range(layers))
        self.lm_head = nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, position_ids=None):
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
        x = self.embed(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            x = block(x, position_ids)
        return self.lm_head(x)


# At a distance


@part("mixes")
def dilated_convolution(self, x):
    return self.conv(F.pad(x.mT, (FAR, 0))).mT


@part("mixes")
def far_shift(self, x):
    return x + torch.cat([x.new_zeros(x.shape[0], FAR, x.shape[2]), x], 1)[:, : x.shape[1]]


@part("mixes")
def far_write(self, x):
    y = x.clone()
    y[:, FAR:] += x[:, :-FAR]
    return y


@part("place")
def far_gather(self, x):
    places = torch.arange(x.shape[1], device=x.device)
    return x[:, torch.where(places >= FAR, places - FAR, places)]


@part("mixes")
def first_tokens_only(self, x):
    y = x.clone()
    y[:, :FAR] *= 2
    return y


@part("length")
def block_memory(self, x):
    y = x.clone()
    for start in range(FAR, x.shape[1], FAR):
        y[:, start : start + FAR] += x[:, start - FAR : start].mean(1, keepdim=True)
    return y


@part("mixes")
def memory_over_pieces(self, x):
    memory, pieces = 0, []
    for piece in x.split(FAR, 1):
        pieces.append(piece + memory)
        memory = piece.mean(1, keepdim=True)
    return torch.cat(pieces, 1)


# Through weights that start at zero


@part("place")
def table_of_places(self, x):
    return x + self.table[: x.shape[1]]


@part("place")
def lookup_of_places(self, x):
    return x + F.embedding(torch.arange(x.shape[1], device=x.device), self.table)


@part("length")
def places_from_the_end(self, x):
    return x + self.table[-x.shape[1] :]


@part("mixes")
def counted_places(self, x):
    return x + self.gate * torch.ones_like(x).cumsum(1) / LONG


@part("mixes")
def gated_running_sum(self, x):
    return x + self.gate * x.cumsum(1) / LONG


@part("mixes")
def linear_attention(self, x):
    return x + self.gate * (x @ (x.mT @ x)) / LONG


@part("mixes")
def across_rows(self, x):
    return x + self.gate * x.mean(0)


@part("value")
def once_the_gate_opens(self, x):
    return x.cumsum(1) / LONG if self.gate != 0 else x


@part("unknown")
def selected_tokens(self, x):
    y, is_selected = x.clone(), x[..., 0] * self.gate > 0
    y[is_selected] = x[is_selected].cumsum(0)
    return y


# In one mode, or at some lengths


@part("mixes")
def batch_norm(self, x):
    return self.batch_norm(x.mT).mT


@part("mixes")
def only_in_training(self, x):
    return x - x.mean(1, keepdim=True) if self.training else x


@part("length")
def only_when_long(self, x):
    return x - x.mean(1, keepdim=True) if x.size(1) > FAR else x


@part("length")
def scaled_when_long(self, x):
    return x * (0.5 if x.numel() // x.shape[-1] > FAR else 1.0)


@part("length")
def between_two_lengths(self, x):
    return x * 2 if FAR < x.shape[1] <= 2 * LONG else x


@part("length")
def after_two_comparisons(self, x):
    is_long, is_longer = x.shape[1] > FAR, x.shape[1] > 2 * FAR
    return x * 2 if is_long and is_longer else x


@part("length")
def other_weight_when_long(self, x):
    return x * (self.up.bias if x.shape[1] > FAR else self.down.bias)


@part("length")
def scaled_by_length(self, x):
    return x * max(1.0, math.log(x.shape[1], FAR))


@part("length")
def divided_by_length(self, x):
    return x * LONG / x.shape[1]


@part("value")
def rescaled_when_large(self, x):
    return x / 2 if x.abs().max() > 0.9 else x


@part("value")
def through_numpy(self, x):
    return x + torch.from_numpy(x.detach().cpu().numpy().cumsum(1)).to(x) / LONG


@part("unknown")
def operation_without_a_rule(self, x):
    return x - x.nanmedian(1, keepdim=True).values


# In the gradient alone


class _CenteredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(1, keepdim=True)


class _AddedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class _ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


@part("mixes")
def clipped_weight_gradient(self, x):
    return x * _ClippedGradient.apply(self.table[0])


@part("mixes")
def centered_gradient(self, x):
    return _CenteredGradient.apply(x)


@part("mixes")
def loss_through_backward(self, x):
    return _AddedLoss.apply(x, x.mean((0, 1)).square().sum())


@part("unknown")
def gradient_hook(self, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient - gradient.mean(1, keepdim=True))
    return x


# Effects and draws


@part("state")
def counts_in_a_buffer(self, x):
    self.calls += 1
    return x * self.calls.clone()


@part("state")
def counts_in_a_new_buffer(self, x):
    self.calls = self.calls + 1
    return x * self.calls


@part("state")
def keeps_a_loss(self, x):
    if self.training:
        self.loss = x.square().mean()
    return x


@part("random")
def drops_rows(self, x):
    return x * torch.rand(x.shape[0], 1, 1, device=x.device) if self.training else x


@part("random")
def draws_in_python(self, x):
    return x * random.random()


@part("random")
def draws_from_its_own_generator(self, x):
    return x * self.generator.random()


# Mixtures of experts


def _route(self, x, k=2):
    x = x.flatten(0, 1)
    return x, *(x @ self.router).softmax(-1).topk(k)


def _loop(self, x, keep=lambda tokens: tokens):
    flat, weights, chosen = _route(self, x)
    y = torch.zeros_like(flat)
    for expert in range(EXPERTS):
        tokens, ranks = map(keep, torch.where(chosen == expert))
        y.index_add_(0, tokens, flat[tokens] @ self.experts[expert] * weights[tokens, ranks, None])
    return y.view_as(x)


def _sorted(self, x):
    flat, weights, chosen = _route(self, x, 1)
    order = chosen.flatten().argsort()
    groups = flat[order].split(torch.bincount(chosen.flatten(), minlength=EXPERTS).tolist())
    return torch.cat([group @ expert for group, expert in zip(groups, self.experts, strict=True)]) * weights[
        order
    ], order


@part()
def experts_in_a_loop(self, x):
    return _loop(self, x)


@part()
def sorted_experts(self, x):
    y, order = _sorted(self, x)
    return y[order.argsort()].view_as(x)


@part()
def masked_experts(self, x):
    flat, weights, chosen = _route(self, x, 1)
    y = torch.zeros_like(flat)
    for expert in range(EXPERTS):
        if (is_chosen := chosen[:, 0] == expert).any():
            y[is_chosen] = flat[is_chosen] @ self.experts[expert]
    return (y * weights).view_as(x)


@part("mixes")
def experts_left_sorted(self, x):
    return _sorted(self, x)[0].view_as(x)


@part("mixes")
def fixed_capacity(self, x):
    return _loop(self, x, lambda tokens: tokens[:FAR])


@part("mixes")
def capacity_in_training(self, x):
    flat, weights, chosen = _route(self, x, 1)
    sent = F.one_hot(chosen[:, 0], EXPERTS)
    if self.training:
        sent = sent * (sent.cumsum(0) <= FAR // 2)
    return torch.einsum("te,td,edf->tf", sent * weights, flat, self.experts).view_as(x)


@part("mixes")
def scaled_by_load(self, x):
    _, _, chosen = _route(self, x, 1)
    return x * FAR / torch.bincount(chosen.flatten(), minlength=EXPERTS)[chosen].view(*x.shape[:2], 1)


@part("mixes")
def experts_choose(self, x):
    scores = (x @ self.router)[..., 0]
    return x * torch.zeros_like(scores).scatter(1, scores.topk(2, dim=1).indices, 1.0)[..., None]


# Token-wise, whatever they look like


@part()
def nothing(self, x):
    return x


@part()
def along_the_features(self, x):
    rows, length, width = x.shape
    heads = x.reshape(rows * length, 2, width // 2).softmax(-1).cumsum(-1).flip(1)
    return F.pad(heads[..., 1:], (1, 0)).view(rows, length, -1).roll(1, -1)


@part()
def channels_first(self, x):
    return F.conv1d(x.mT, self.experts[0][..., None]).mT


@part()
def guarded_length(self, x):
    if x.shape[1] > 2 * LONG:
        raise ValueError("The row is too long.")
    return x + self.table[0].repeat(*x.shape[:2], 1)


@part()
def complex_pairs(self, x):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * 1j).flatten(-2)


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.mark_non_differentiable(signs := x > 0)
        return x * x, signs

    @staticmethod
    def backward(ctx, gradient, _):
        return 2 * ctx.saved_tensors[0] * gradient


@part()
def own_derivative(self, x):
    return _Square.apply(x)[0] * _Square.apply(self.up.bias)[0]
