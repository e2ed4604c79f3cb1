"""Attention with dropout as two operators, for halfwise's compile back end to trace.

PyTorch would trace float32 operators that keep 12 bytes for each score. These two become native steps.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._backends.cpu import attention
from .._backends.cpu.attention import Attention, launch
from .._internals import dispatch

_CALL = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor kept, bool causal, float scale, float p"


def _call(query: Tensor, key: Tensor, value: Tensor, mask: Any, kept: Tensor, *settings: Any) -> Attention:
    causal, scale, p = settings
    call = attention.checked(query, key, value, mask, causal, scale)
    if call is None or (kept.dtype, kept.shape) != (torch.uint8, (*query.shape[:3], key.shape[2])):
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise RuntimeError(f"halfwise: attention cannot take a query, key and value of shapes {shapes}")
    return call._replace(kept=kept.contiguous(), kept_scale=1 / (1 - p))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return launch.contiguous_forward(_call(*arguments))


def _forward_results(query: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(
        query.new_empty(shape, dtype=torch.float32) for shape in (query.shape, (*query.shape[:3], 2))
    )


def _backward(grad: Tensor, out: Tensor, logsumexp: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    results = _backward_results(grad, out, logsumexp, *arguments)
    return launch.backward(_call(*arguments), grad, out, logsumexp.contiguous(), results)


def _backward_results(grad: Tensor, out: Tensor, logsumexp: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[:3])


@functools.cache
def _operators() -> Any:
    library = dispatch.lasting_library("halfwise_graph", "FRAGMENT")
    saved = "Tensor grad, Tensor out, Tensor logsumexp"
    for schema, kernel, fake in (
        (f"dropped_attention({_CALL}) -> (Tensor, Tensor)", _forward, _forward_results),
        (
            f"dropped_attention_backward({saved}, {_CALL}) -> (Tensor, Tensor, Tensor)",
            _backward,
            _backward_results,
        ),
    ):
        name = library.define(schema)
        dispatch.register_kernel(library, name, kernel, "CPU")
        torch.library.register_fake(f"halfwise_graph::{name}", fake, lib=library)
    return torch.ops.halfwise_graph


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        out, logsumexp = _operators().dropped_attention(*arguments)
        ctx.save_for_backward(out, logsumexp, *arguments[:5])
        ctx.settings = arguments[5:]
        return out.to(arguments[0].dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_operators().dropped_attention_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


def with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool,
    scale: float | None,
) -> Tensor | None:
    if mask is not None and mask.dtype is torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
    if not attention.is_valid_half(query, key, value, mask) or (causal and mask is not None):
        return None
    scale = int(query.shape[3]) ** -0.5 if scale is None else scale
    kept = torch.bernoulli(query.new_empty(*query.shape[:3], key.shape[2], dtype=torch.uint8), 1 - p)
    return _Traced.apply(query, key, value, mask, kept, causal, scale, p)
