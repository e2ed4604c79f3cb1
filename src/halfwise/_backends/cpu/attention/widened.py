"""Half attention through PyTorch's float32 flash kernel, a few heads at a time.

PyTorch's half kernel calls its slow products from C++, where no override reaches. Attention does far more
arithmetic than it has inputs, so widening them costs little, and each result is rounded once.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...._internals.dispatch import OpOverload, cpu_kernel

# Of queries, keys and values in a piece, unless that would leave a thread without a head.
_PIECE_ELEMENTS = 1 << 20


def in_pieces(
    op: OpOverload,
    tensors: Sequence[torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    is_causal: bool,
    mask: torch.Tensor | None,
    scale: float | None,
) -> tuple[torch.Tensor, ...]:
    """`op`'s results on the checked `tensors`, among which are `query` and `key`."""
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
