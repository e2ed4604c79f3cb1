"""Who computes an attention: the kernel for a few queries, float32 in pieces, or PyTorch."""

import torch

from ...._formats import HALF_DTYPES
from ...._internals import onednn
from ...._internals.attention import BACKWARD, FORWARD
from ..gemm import has_native_product
from ..gemm.skinny import MAX_ROWS
from ..storage import check_storages
from . import few_queries
from .widened import in_pieces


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
    if dropout_p or not _is_valid_half(query, key, value, attn_mask):
        return None
    check_storages(query, key, value, attn_mask)
    queries = query.shape[2]
    # As for products, half instructions win once there is more arithmetic than reading.
    if queries <= (4 if _is_native(query.dtype) else MAX_ROWS) and _suits_few_queries(
        query, key, attn_mask, is_causal
    ):
        return few_queries.forward(query, key, value, attn_mask, scale)
    if queries <= MAX_ROWS or not _should_widen(query.dtype, attn_mask, is_causal):
        return None
    return in_pieces(FORWARD, (query, key, value), query, key, is_causal, attn_mask, scale)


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
    if dropout_p or not (
        _is_valid_half(query, key, value, attn_mask) and _should_widen(query.dtype, attn_mask, is_causal)
    ):
        return None
    if any((x.dtype, x.shape) != (query.dtype, query.shape) for x in (grad, out)):
        return None
    if (logsumexp.dtype, logsumexp.shape) != (torch.float32, query.shape[:3]):
        return None
    check_storages(grad, query, key, value, out, logsumexp, attn_mask)
    return in_pieces(
        BACKWARD, (grad, query, key, value, out, logsumexp), query, key, is_causal, attn_mask, scale
    )


def _is_native(dtype: torch.dtype) -> bool:
    return onednn.is_enabled() and has_native_product(dtype)


def _should_widen(dtype: torch.dtype, mask: torch.Tensor | None, is_causal: bool) -> bool:
    if is_causal and mask is not None:
        return False
    # The float32 kernel follows the precision flags, which must not cost float16 its bits.
    return not (_is_native(dtype) or onednn.reduces_float32_products())


def _suits_few_queries(
    query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, is_causal: bool
) -> bool:
    # The output is laid out as the query is, and the kernel needs both contiguous along a row.
    if is_causal or 0 in query.stride() or query.stride()[:3].count(1):
        return False
    return mask is None or (mask.shape[-1] == key.shape[2] and mask.stride(-1) == 1)


def _is_valid_half(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> bool:
    dtype = query.dtype
    if dtype not in HALF_DTYPES:
        return False
    if any(
        x.dtype is not dtype or x.dim() != 4 or not x.numel() or x.stride(3) != 1 for x in (query, key, value)
    ):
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
