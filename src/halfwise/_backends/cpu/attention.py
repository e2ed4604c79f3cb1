"""Half attention through PyTorch's float32 flash kernel, a few heads at a time.

PyTorch's half kernel calls its slow products from C++, where no override reaches. Attention does far more
arithmetic than it has inputs, so widening them costs little, and each result is rounded once.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._formats import HALF_DTYPES
from ..._internals import onednn
from ..._internals.attention import BACKWARD, FORWARD
from ..._internals.dispatch import OpOverload, cpu_kernel
from .gemm import has_native_product
from .storage import check_storage

# With fewer queries than this, widening the keys and values takes longer than using them.
_MIN_QUERIES = 8
# Of queries, keys and values in a piece, unless that would leave a thread without a head.
_PIECE_ELEMENTS = 1 << 20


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
    if dropout_p or not _is_ours(query, key, value, attn_mask) or query.shape[2] < _MIN_QUERIES:
        return None
    return _in_pieces(FORWARD, (query, key, value), query, key, is_causal, attn_mask, scale)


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
    if dropout_p or not _is_ours(query, key, value, attn_mask):
        return None
    if any((x.dtype, x.shape) != (query.dtype, query.shape) for x in (grad, out)):
        return None
    if (logsumexp.dtype, logsumexp.shape) != (torch.float32, query.shape[:3]):
        return None
    return _in_pieces(
        BACKWARD, (grad, query, key, value, out, logsumexp), query, key, is_causal, attn_mask, scale
    )


def _is_ours(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Whether the call is half, plainly valid, and slow in PyTorch."""
    dtype = query.dtype
    if dtype not in HALF_DTYPES or (onednn.is_enabled() and has_native_product(dtype)):
        return False
    # The float32 kernel follows this flag, which must not cost float16 its precision.
    if onednn.reduces_float32_products():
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


def _in_pieces(
    op: OpOverload,
    tensors: Sequence[torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    is_causal: bool,
    mask: torch.Tensor | None,
    scale: float | None,
) -> tuple[torch.Tensor, ...]:
    for tensor in (*tensors, mask):
        if tensor is not None:
            check_storage(tensor)
    layouts = _output_layouts(op, *((x.dtype, x.shape, x.stride()) for x in tensors))
    results = [
        torch.empty_strided(shape, strides, dtype=dtype, device="cpu") for dtype, shape, strides in layouts
    ]
    key_heads = key.shape[1]

    def cut(x: torch.Tensor, batches: slice, heads: range) -> torch.Tensor:
        group = x.shape[1] // key_heads
        return x[batches, heads.start * group : heads.stop * group]

    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.shape[2])
    for piece in _pieces(query, key):
        widened = [cut(x, *piece).float() for x in tensors]
        piece_mask = None if mask is None else _widened_without_expanding(cut(mask, *piece))
        parts = cpu_kernel(op)(*widened, 0.0, is_causal, attn_mask=piece_mask, scale=scale)
        for result, part in zip(results, parts, strict=True):
            cut(result, *piece).copy_(part)
    return tuple(results)


@functools.lru_cache(maxsize=256)
def _output_layouts(op: OpOverload, *inputs: Any) -> list[Any]:
    """As the meta kernel has them, since compiled code relies on those strides."""
    metas = [
        torch.empty_strided(shape, strides, dtype=dtype, device="meta") for dtype, shape, strides in inputs
    ]
    return [(x.dtype, x.shape, x.stride()) for x in op(*metas, 0.0, False)]


def _pieces(query: torch.Tensor, key: torch.Tensor) -> Iterator[tuple[slice, range]]:
    """Some batch items and some key heads. A head's gradient is summed within its piece."""
    batch, heads = key.shape[:2]
    threads = torch.get_num_threads()
    head_elements = (query.numel() + 2 * key.numel()) // (batch * heads)
    at_once = max(1, _PIECE_ELEMENTS // (head_elements * threads)) * threads
    items = -(-at_once // heads)
    for item, head in itertools.product(range(0, batch, items), range(0, heads, at_once)):
        yield slice(item, item + items), range(head, head + at_once)


def _widened_without_expanding(mask: torch.Tensor) -> torch.Tensor:
    distinct = tuple(slice(None) if stride else slice(1) for stride in mask.stride())
    return mask[distinct].float()
