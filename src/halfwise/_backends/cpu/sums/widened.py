"""The rarer sums, through PyTorch's float32 kernels, a few items of the batch at a time."""

from collections.abc import Sequence
from typing import Any

import torch

from ...._formats import HALF_DTYPES
from ...._internals.dispatch import cpu_kernel, without_autocast
from ...._internals.operators import OpOverload
from ...._internals.tensors import suggested_format
from ...storage import check_storages
from ...strides import is_dense

# Of the inputs in a piece, unless that would leave a thread without an item.
_PIECE_ELEMENTS = 1 << 20


def in_float32(op: OpOverload, arguments: Sequence[Any], keywords: dict[str, Any], batched: bool) -> Any:
    """`op`'s results, rounded once. If `batched`, items along every tensor's first dimension are separate."""
    dtype = arguments[0].dtype
    tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.Tensor)]
    if any(not x.numel() or (x.is_floating_point() and x.dtype is not dtype) for x in tensors):
        return None
    check_storages(*tensors)
    batched = batched and all(x.dim() and len(x) == len(tensors[0]) for x in tensors)
    items = len(tensors[0]) if batched else 1
    at_once = max(torch.get_num_threads(), _PIECE_ELEMENTS * items // sum(x.numel() for x in tensors))
    results: list[torch.Tensor | None] = []
    for first in range(0, items, at_once):
        piece = slice(first, first + at_once) if items > at_once else ...
        try:
            with without_autocast():
                parts = cpu_kernel(op)(*(_widened(x, piece) for x in arguments), **keywords)
        except (RuntimeError, IndexError, ValueError):
            return None  # for PyTorch to raise, about the call as it was made
        parts = parts if isinstance(parts, tuple) else (parts,)
        if piece is ...:
            results = [None if part is None else part.to(dtype) for part in parts]
            break
        results = results or [None if part is None else _for_all(part, items, dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            if result is not None:
                result[piece] = part
    return results[0] if len(results) == 1 else tuple(results)


def _widened(argument: Any, piece: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    part = argument[piece]
    if part.dtype not in HALF_DTYPES:
        return part
    # Results follow the memory format that an input suggests, which closing its gaps could change.
    has_gaps = not is_dense(part.shape, part.stride())
    return part.to(torch.float32, memory_format=suggested_format(part) if has_gaps else torch.preserve_format)


def _for_all(part: torch.Tensor, items: int, dtype: torch.dtype) -> torch.Tensor:
    """Room for every item, each laid out as those of `part` are."""
    item = torch.empty_like(part[0], device="meta")
    return part.new_empty_strided((items, *item.shape), (item.numel(), *item.stride()), dtype=dtype)
