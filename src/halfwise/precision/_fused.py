"""PyTorch's fused CPU kernels, step by step, so that their products can be rounded.

Each function takes the product to use and then its ATen operator's arguments.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Of two matrices, or of two stacks of them.
Multiply = Callable[[Tensor, Tensor], Tensor]


def attention(
    multiply: Multiply,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    scores = _scores(multiply, query, key, is_causal, attn_mask, scale)
    logsumexp = scores.logsumexp(-1)
    output = multiply(_weights(scores), _per_query_head(value, query))
    return output, logsumexp.masked_fill_(logsumexp.isneginf(), 0)


def attention_backward(
    multiply: Multiply,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    grad = grad.flatten(0, 1)
    weights = _weights(_scores(multiply, query, key, is_causal, attn_mask, scale))
    grad_scores = multiply(grad, _per_query_head(value, query).mT)
    grad_scores.sub_((grad_scores * weights).sum(-1, keepdim=True)).mul_(weights).mul_(_scale(query, scale))

    def per_key_head(gradient: Tensor) -> Tensor:
        return gradient.unflatten(0, (*key.shape[:2], -1)).sum(2)

    return (
        multiply(grad_scores, _per_query_head(key, query)),
        per_key_head(multiply(grad_scores.mT, query.flatten(0, 1))),
        per_key_head(multiply(weights.mT, grad)),
    )


def _scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _per_query_head(shared: Tensor, query: Tensor) -> Tensor:
    """A stack with one matrix of keys or values for each head of each item."""
    group = query.shape[1] // shared.shape[1]
    return shared.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(0, 2)


def _scores(
    multiply: Multiply, query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None
) -> Tensor:
    scores = multiply(query.flatten(0, 1), _per_query_head(key, query).mT).mul_(_scale(query, scale))
    if mask is not None:
        scores.unflatten(0, query.shape[:2]).add_(mask)
    if is_causal:
        scores.masked_fill_(scores.new_ones(scores.shape[1:], dtype=torch.bool).triu_(1), -math.inf)
    return scores


def _weights(scores: Tensor) -> Tensor:
    """The softmax of the scores. A query that may see no key gets zeros, as in PyTorch."""
    return scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True).isneginf(), 0)


class _Step(NamedTuple):
    time: int
    hidden_before: Tensor
    cell_before: Tensor
    gates: tuple[Tensor, Tensor, Tensor, Tensor]  # input, forget, candidate, output
    cell: Tensor
    hidden: Tensor


def _unrolled(multiply: Multiply, layer: tuple[Tensor, ...], reverse: bool, biased: bool) -> list[_Step]:
    sequence, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = layer
    driven = multiply(sequence.flatten(0, 1), input_weight.t()).unflatten(0, sequence.shape[:2])
    if biased:
        driven += input_bias + hidden_bias
    hidden, cell = hidden.flatten(0, -2), cell.flatten(0, -2)
    steps = []
    for time in range(len(sequence))[:: -1 if reverse else 1]:
        sums = (driven[time] + multiply(hidden, hidden_weight.t())).chunk(4, 1)
        admit, keep, candidate, emit = sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()
        new_cell = keep * cell + admit * candidate
        new_hidden = emit * new_cell.tanh()
        steps.append(_Step(time, hidden, cell, (admit, keep, candidate, emit), new_cell, new_hidden))
        hidden, cell = new_hidden, new_cell
    return steps


def lstm(multiply: Multiply, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """One direction of one layer. The sequence arrives with time first, whatever `batch_first` says."""
    layer, (reverse, _, _, _, _, biased, *_) = arguments[:7], arguments[7:]
    steps = _unrolled(multiply, layer, reverse, biased)
    in_time_order = steps[::-1] if reverse else steps
    return torch.stack([step.hidden for step in in_time_order]), steps[-1].hidden, steps[-1].cell


def lstm_backward(multiply: Multiply, *arguments: Any) -> tuple[Tensor, ...]:
    layer, (grad_output, grad_hidden, grad_cell, reverse, _, _, _, biased, *_) = arguments[:7], arguments[10:]
    sequence, input_weight, hidden_weight = layer[:3]
    steps = _unrolled(multiply, layer, reverse, biased)
    zero = torch.zeros_like(steps[0].hidden)
    grad_hidden, grad_cell = (zero if x is None else x.reshape_as(zero) for x in (grad_hidden, grad_cell))
    grad_sums = zero.new_empty(len(steps), len(zero), len(input_weight))
    hidden_before = zero.new_empty(len(steps), *zero.shape)
    for step in reversed(steps):
        admit, keep, candidate, emit = step.gates
        if grad_output is not None:
            grad_hidden = grad_hidden + grad_output[step.time]
        squashed = step.cell.tanh()
        grad_cell = grad_cell + grad_hidden * emit * (1 - squashed**2)
        by_gate = (
            grad_cell * candidate * admit * (1 - admit),
            grad_cell * step.cell_before * keep * (1 - keep),
            grad_cell * admit * (1 - candidate**2),
            grad_hidden * squashed * emit * (1 - emit),
        )
        grad_sums[step.time], hidden_before[step.time] = torch.cat(by_gate, 1), step.hidden_before
        grad_hidden, grad_cell = multiply(grad_sums[step.time], hidden_weight), grad_cell * keep
    rows = grad_sums.flatten(0, 1)
    grad_bias = rows.sum(0)
    return (
        multiply(rows, input_weight),
        multiply(rows.t(), sequence.flatten(0, 1)),
        multiply(rows.t(), hidden_before.flatten(0, 1)),
        grad_bias,
        grad_bias,
        grad_hidden,
        grad_cell,
    )
