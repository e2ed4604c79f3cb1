"""`scaled_dot_product_attention` in training, or with dropout, where the whole call is taken over.

PyTorch's backward starts from the rounded output, and subtracts from it. Where the values share a large mean,
or one key takes all the weight, that leaves mostly error. Here backward gets the output in float32.

With dropout, PyTorch leaves its flash kernel for float32 operators that keep 12 bytes for each score. This
keeps one byte, drawn as PyTorch draws it, so a seed drops the same scores.
"""

import functools
import math
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._backends.cpu import attention
from .._backends.cpu.attention import Attention, launch
from .._backends.cpu.native import Work, is_tuned
from .._backends.operands import check_storages, unexpanded
from .._internals import autograd
from .._internals.dispatch import hide_from_dynamo
from .._internals.interception import hidden_from_modes, profiled_as_products
from .._internals.tracing import has_unknown_sizes
from . import fused, hooks, traced_attention, whole


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Attention, *inputs: torch.Tensor) -> torch.Tensor:
        out, logsumexp = _forward(call)
        fused.save_for_backward(ctx, *inputs, call.mask, call.kept, out, logsumexp)
        ctx.settings = call.causal, call.scale, call.kept_scale
        return out.to(call.query.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        query, key, value, mask, kept, out, logsumexp = saved = ctx.saved_tensors
        causal, scale, kept_scale = ctx.settings
        call = None
        if fused.can_fuse_backward(ctx, saved, [grad]):
            call = attention.checked(query, key, value, mask, causal, scale)
        if call is None:
            unfused = Attention(query, key, value, mask, causal, scale, kept, kept_scale)
            formula = functools.partial(_unfused, unfused)
            return None, *fused.gradients_of(ctx, formula, saved[:3], ctx.needs_input_grad[1:], [grad])
        with hidden_from_modes(), _profiled(call, products=4):
            call, results = call._replace(is_wide=True), []
            if kept is not None:
                call = call._replace(kept=kept.contiguous(), kept_scale=kept_scale)
                # PyTorch multiplies by the transposed keys, whose gradient stays so unless groups share it.
                order = (0, 1, 3, 2) if key.shape[1] == query.shape[1] else (0, 1, 2, 3)
                grad_key = torch.empty_permuted(key.shape, order, dtype=key.dtype, device="cpu")
                results = [query.new_empty(query.shape), grad_key, value.new_empty(value.shape)]
            return None, *launch.backward(call, grad, out, logsumexp.contiguous(), results)


hide_from_dynamo(_Attention.backward)


def _forward(call: Attention) -> tuple[torch.Tensor, torch.Tensor]:
    with _profiled(call, products=2):
        return launch.forward_once(call, traced_attention.new_output(call.query, call.kept, "meta").stride())


def _profiled(call: Attention, products: int) -> AbstractContextManager[object]:
    batch, heads, queries, width = call.query.shape
    return profiled_as_products(products * batch * heads, queries, width, call.key.shape[2])


def _unfused(
    call: Attention, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> list[torch.Tensor]:
    key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    with torch.autocast("cpu", enabled=False):
        scores = query.float() @ key.mT * call.scale + (0 if call.mask is None else call.mask)
        if call.causal:
            scores = scores + scores.new_full(scores.shape[2:], -math.inf).triu(1)
        blind = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        factors = 1 if call.kept is None else call.kept * call.kept_scale
        return [(weights * factors @ value).to(query.dtype)]


def _stands_for_flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether a call without dropout has a derivative, and would come to our kernels as flash attention."""
    if not (fused.needs_backward(query, key, value) and torch.backends.cuda.flash_sdp_enabled()):
        return False
    with hidden_from_modes():
        are_rows = all(
            x.layout is torch.strided and x.dim() == 4 and x.stride(3) == 1 for x in (query, key, value)
        )
        is_usual = are_rows and traced_attention.new_output(query, None, "meta").stride(3) == 1
    return is_usual and not (is_tuned(Work.ATTENTION, query.dtype) or torch.compiler.is_exporting())


def infer(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    """Where PyTorch would go on to flash attention, call its kernel at once. That spares a second hook."""
    if dropout_p:
        return attend(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and (is_causal or attn_mask.requires_grad or attn_mask.dtype is torch.bool):
        return None
    if not (query.stride()[3:] == key.stride()[3:] == value.stride()[3:] == (1,)):
        return None
    if not (torch.backends.cuda.flash_sdp_enabled() and (enable_gqa or key.size(1) == query.size(1))):
        return None
    results = attention.forward(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)
    return results[0] if results else None


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    if whole.is_traced(query) and has_unknown_sizes(query, key, value, attn_mask):
        return None
    if not dropout_p:
        if not _stands_for_flash(query, key, value):
            return None
    elif not (0 < dropout_p < 1 and torch.backends.cuda.math_sdp_enabled()) or (
        is_causal and attn_mask is not None
    ):
        return None
    if (attn_mask is not None and attn_mask.requires_grad) or not (
        enable_gqa or key.shape[1:2] == query.shape[1:2]
    ):
        return None
    if whole.is_traced(query) and not autograd.is_transformed():
        # Inductor draws its own random numbers.
        is_ours = hooks.is_serving() or not dropout_p
        return (
            traced_attention.attend(query, key, value, attn_mask, dropout_p, is_causal, scale)
            if is_ours
            else None
        )
    if not fused.can_fuse(query, key, value, attn_mask):
        return None
    with hidden_from_modes():
        check_storages(attn_mask)
        call = attention.checked(
            query, key, value, traced_attention.additive(attn_mask, query), is_causal, scale
        )
        if call is None:
            return None
        call = call._replace(is_wide=True)
        if not dropout_p:
            return _Attention.apply(call, query, key, value)
        kept = query.new_empty(*query.shape[:3], key.shape[2], dtype=torch.uint8).bernoulli_(1 - dropout_p)
        call = call._replace(kept=kept, kept_scale=1 / (1 - dropout_p))
        if not fused.needs_backward(query, key, value):
            return _forward(call)[0].to(query.dtype)
        # PyTorch saves float32 copies, and no mask.
        query, key, value = map(fused.copy_of, (query, key, value))
        mask = None if call.mask is None else unexpanded(call.mask).clone().expand_as(call.mask)
        return _Attention.apply(
            call._replace(query=query, key=key, value=value, mask=mask), query, key, value
        )
