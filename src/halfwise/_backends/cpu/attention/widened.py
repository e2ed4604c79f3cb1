"""Half attention through PyTorch's float32 flash kernel, a few heads at a time.

PyTorch's half kernel calls its slow products from C++, where no override reaches. Attention does far more
arithmetic than it has inputs, so widening them costs little, and each result is rounded once.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...._internals.attention import BACKWARD, FORWARD
from ...._internals.dispatch import OpOverload, cpu_kernel

# Of queries, keys and values in a piece, unless that would leave a thread without a head.
_PIECE_ELEMENTS = 1 << 20
# The float32 kernel takes queries in blocks of at least this many.
_MIN_BAND = 32
# Where the key and the value are among each operator's tensors. The others have a row for each query.
_BY_KEY = {FORWARD: (1, 2), BACKWARD: (2, 3)}


def in_pieces(
    op: OpOverload,
    tensors: Sequence[torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    is_causal: bool,
    mask: torch.Tensor | None,
    scale: float | None,
) -> tuple[torch.Tensor, ...]:
    """`op`'s results on the checked `tensors`, among which are `query` and `key`.

    A mask may cut the queries into bands, so it cannot come with `is_causal`, which counts from the first.
    """
    layouts = _output_layouts(op, *((x.dtype, x.shape, x.stride()) for x in tensors))
    results = [
        torch.empty_strided(shape, strides, dtype=dtype, device="cpu") for dtype, shape, strides in layouts
    ]
    key_heads, queries = key.shape[1], query.shape[2]

    def cut(x: torch.Tensor, batches: slice, heads: range) -> torch.Tensor:
        group = x.shape[1] // key_heads
        return x[batches, heads.start * group : heads.stop * group]

    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.shape[2])
    for piece in _pieces(query, key):
        widened = [cut(x, *piece).float() for x in tensors]
        piece_mask = None if mask is None else _distinct(cut(mask, *piece))
        band = _band(piece_mask, queries)
        sums: list[torch.Tensor] = []  # the keys' and values' gradients
        for first in range(0, queries, band):
            rows = slice(first, first + band)
            inputs = [x if i in _BY_KEY[op] else x[:, :, rows] for i, x in enumerate(widened)]
            band_mask = (
                None
                if piece_mask is None
                else (piece_mask[:, :, rows] if band < queries else piece_mask).float()
            )
            parts = cpu_kernel(op)(*inputs, 0.0, is_causal, attn_mask=band_mask, scale=scale)
            by_query = len(parts) if op is FORWARD else 1
            for result, part in zip(results, parts[:by_query], strict=False):
                cut(result, *piece)[:, :, rows] = part
            sums = list(map(torch.Tensor.add_, sums, parts[by_query:]) if sums else parts[by_query:])
        for result, total in zip(results[1:], sums, strict=False):
            cut(result, *piece).copy_(total)
    return tuple(results)


def _band(mask: torch.Tensor | None, queries: int) -> int:
    """How many queries to take at once. A whole mask, widened, would take memory quadratic in the length."""
    if mask is None or mask.dtype is torch.float32 or mask.shape[2] == 1:
        return queries
    return max(_MIN_BAND, _PIECE_ELEMENTS * queries // mask.numel())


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


def _distinct(mask: torch.Tensor) -> torch.Tensor:
    """With one entry along each expanded dimension but the keys'."""
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:3])]
