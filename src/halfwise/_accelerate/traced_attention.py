"""The attention of `attention.py` as two operators, for a compiler to trace."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._backends.cpu import attention
from .._backends.cpu.attention import Attention, launch
from .._internals import dispatch

_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? kept, bool causal, float? scale, float p"
)


def _call(query: Tensor, key: Tensor, value: Tensor, mask: Any, kept: Any, *settings: Any) -> Attention:
    causal, scale, p = settings
    call = attention.checked(query, key, value, mask, causal, scale)
    scores = torch.uint8, (*query.shape[:3], key.shape[2])
    if call is None or (kept is not None and (kept.dtype, kept.shape) != scores):
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise RuntimeError(f"halfwise: attention cannot take a query, key and value of shapes {shapes}")
    return call._replace(
        kept=None if kept is None else kept.contiguous(), kept_scale=1 / (1 - p), is_wide=True
    )


def new_output(query: Tensor, kept: Tensor | None, device: Any) -> Tensor:
    """Laid out as PyTorch's is: like the query, or with dropout contiguous."""
    layout = torch.preserve_format if kept is None else torch.contiguous_format
    return torch.empty_like(query, dtype=torch.float32, device=device, memory_format=layout)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _call(*arguments)
    return launch.forward_once(call, new_output(call.query, call.kept, "meta").stride())


def _forward_results(query: Tensor, key: Tensor, value: Tensor, mask: Any, kept: Any, *settings: Any) -> Any:
    return new_output(query, kept, query.device), query.new_empty(*query.shape[:3], 2, dtype=torch.float32)


def _backward(grad: Tensor, out: Tensor, logsumexp: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    results = _backward_results(grad, out, logsumexp, *arguments)
    return launch.backward(_call(*arguments), grad, out, logsumexp.contiguous(), results)


def _backward_results(grad: Tensor, out: Tensor, logsumexp: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """With the heads of a token side by side, as the layer that made them wants their gradients."""
    return tuple(
        torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=x.dtype, device=x.device) for x in arguments[:3]
    )


@functools.cache
def _operators() -> Any:
    library = dispatch.lasting_library("halfwise_graph", "FRAGMENT")
    saved = "Tensor grad, Tensor out, Tensor logsumexp"
    for schema, kernel, fake in (
        (f"attention({_CALL}) -> (Tensor, Tensor)", _forward, _forward_results),
        (
            f"attention_backward({saved}, {_CALL}) -> (Tensor, Tensor, Tensor)",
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
        out, logsumexp = _operators().attention(*arguments)
        ctx.save_for_backward(out, logsumexp, *arguments[:5])
        ctx.settings = arguments[5:]
        return out.to(arguments[0].dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_operators().attention_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


def additive(mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return query.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool,
    scale: float | None,
) -> Tensor | None:
    mask = additive(mask, query)
    if not attention.is_valid_half(query, key, value, mask):
        return None
    kept = (
        torch.bernoulli(query.new_empty(*query.shape[:3], key.shape[2], dtype=torch.uint8), 1 - p)
        if p
        else None
    )
    return _Traced.apply(query, key, value, mask, kept, causal, scale, p)
