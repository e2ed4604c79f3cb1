"""Who computes an attention: halfwise's kernels, or PyTorch."""

from collections.abc import Hashable

import torch

from ...._formats import HALF_DTYPES
from ...._internals import onednn
from ...operands import check_storages, unexpanded
from .. import isa
from ..native import Work, is_tuned
from . import launch
from .arguments import Attention
from .softmax import HUGE_MASK

# Generation has a new length at each step, whose plan all its layers share.
_MAX_PLANS = 64
_plans: dict[Hashable, launch.Plan] = {}


def forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, ...] | None:
    """The output and its log-sum-exp, or None to leave the call to PyTorch."""
    if dropout_p:
        return None
    tensors = (query, key, value, attn_mask)
    layouts = [None if x is None else (x.dtype, x.shape, x.stride()) for x in tensors]
    known = (*layouts, is_causal, isa.current(), torch.get_num_threads(), onednn.is_enabled())
    if plan := _plans.get(known):
        return launch.forward(plan, query, key, value, attn_mask, _scale(query, scale))
    call = checked(*tensors, is_causal, scale)
    is_pytorchs = call is not None and suits_matrix_unit(query.dtype, query.shape[2], is_causal)
    if call is None or (is_pytorchs and not _hides_a_query(call)):
        return None
    out = torch.empty_like(query)  # as PyTorch lays it out
    if is_pytorchs or any(x.stride(3) != 1 for x in (query, key, value, out)):  # no plan is kept
        result, logsumexp = launch.forward_once(call)
        return out.copy_(result), logsumexp
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    plan = _plans[known] = launch.plan_forward(call, out.stride())
    del out
    return launch.forward(plan, *tensors, call.scale)


def suits_matrix_unit(dtype: torch.dtype, queries: int, is_causal: bool) -> bool:
    """Whether PyTorch's forward pass wins. As for products, it does with more arithmetic than reading."""
    return is_tuned(Work.ATTENTION, dtype) and (queries > 4 or is_causal)


def _hides_a_query(call: Attention) -> bool:
    """Whether a huge, finite mask may cover all of some query's keys, which PyTorch's kernels get wrong."""
    if call.mask is None:
        return False
    mask = unexpanded(call.mask)
    # A causal query sees the first key, and perhaps no other.
    peaks = mask[..., 0] if call.causal else mask.amax(-1)
    return bool(peaks.nan_to_num(0, 0, 0).abs().max() > HUGE_MASK)


def _scale(query: torch.Tensor, given: float | None) -> float:
    return query.shape[3] ** -0.5 if given is None else given


def backward(
    grad: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, ...] | None:
    """The gradients of the query, key and value, or None to leave the call to PyTorch."""
    call = None if dropout_p else checked(query, key, value, attn_mask, is_causal, scale)
    if call is None or (is_tuned(Work.ATTENTION, query.dtype) and not _hides_a_query(call)):
        return None
    if any((x.dtype, x.shape) != (query.dtype, query.shape) for x in (grad, out)):
        return None
    if (logsumexp.dtype, logsumexp.shape) != (torch.float32, query.shape[:3]):
        return None
    check_storages(grad, out, logsumexp)
    return launch.backward(call, grad, out, logsumexp)


def checked(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Attention | None:
    """The call as the kernels take it, or None unless it is half, valid and not empty."""
    if not is_valid_half(query, key, value, mask):
        return None
    check_storages(query, key, value, mask)
    # A lazy zero tensor, or one from a hook on saved tensors, has other strides. PyTorch would misread it.
    query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value))
    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.shape[2])
    return Attention(query, key, value, mask, is_causal, _scale(query, scale))


def is_valid_half(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> bool:
    dtype = query.dtype
    if dtype not in HALF_DTYPES:
        return False
    if any(x.dtype is not dtype or x.dim() != 4 or not x.numel() for x in (query, key, value)):
        return False
    (batch, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    if not key.shape == value.shape == (batch, key_heads, keys, width) or heads % key_heads:
        return False
    if mask is None:
        return True
    sizes = zip(mask.shape[::-1], (keys, queries, heads, batch), strict=False)
    return (
        mask.dtype in (dtype, torch.float32)
        and mask.dim() in (2, 4)
        and all(n in (1, full) for n, full in sizes)
    )
