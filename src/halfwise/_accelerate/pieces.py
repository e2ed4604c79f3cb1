"""Widening a batch a few items at a time, so that a half call takes less memory than a float32 one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.cpu.pages import prefer_huge_pages
from .._backends.strides import is_dense
from .._formats import HALF_DTYPES
from .._internals.tensors import suggested_format
from .._sizes import even_block

# Of the inputs in a piece, unless that would leave a thread without an item.
ELEMENTS = 1 << 20


def _items_at_once(tensors: Sequence[Tensor]) -> int:
    items, elements = len(tensors[0]), sum(x.numel() for x in tensors)
    most = max(torch.get_num_threads(), ELEMENTS * items // max(elements, 1))
    return even_block(items, most, 1) if items > most else items


def part_of(argument: Any, piece: Any) -> Any:
    """A piece of a tensor, widened. Anything else is unchanged."""
    if not isinstance(argument, Tensor):
        return argument
    part = argument[piece] if argument.dim() else argument
    if part.dtype not in HALF_DTYPES:
        return part.to(torch.complex64) if part.dtype is torch.complex32 else part
    # Results follow the memory format that an input suggests, which closing its gaps could change.
    has_gaps = not is_dense(part.shape, part.stride())
    return part.to(torch.float32, memory_format=suggested_format(part) if has_gaps else torch.preserve_format)


def joined(compute: Callable[[slice], Any], tensors: Sequence[Tensor], dtype: torch.dtype) -> Any:
    """The results for all pieces of the tensors' first dimension, with floats rounded to `dtype`.

    None if one piece would do, or the results are not item by item.
    """
    items, at_once = len(tensors[0]), _items_at_once(tensors)
    if at_once == items:
        return None
    results: list[Any] = []
    for first in range(0, items, at_once):
        piece = slice(first, min(first + at_once, items))
        computed = compute(piece)
        parts = computed if isinstance(computed, tuple) else (computed,)
        if not all(_is_absent(part) or _is_by_item(part, piece.stop - first) for part in parts):
            return None
        results = results or [_for_all(part, items, dtype) for part in parts]
        if list(map(_is_absent, parts)) != list(map(_is_absent, results)):
            return None
        for place in range(len(parts)):
            if not _is_absent(parts[place]):
                results[place][piece] = parts[place]
        is_tuple = computed is parts
        del computed, parts  # before the next piece is made
    return tuple(results) if is_tuple else results[0]


def _is_absent(part: Tensor | None) -> bool:
    """Such as a gradient that was not asked for, or the empty tensor that stands for unwanted factors."""
    return part is None or part.shape == (0,)


def _is_by_item(part: Tensor, items: int) -> bool:
    return part.shape[:1] == (items,) and (items == 1 or part.stride(0) * items >= part.numel())


def _for_all(part: Any, items: int, dtype: torch.dtype) -> Tensor | None:
    """Room for every item, each laid out as those of `part` are."""
    if part is None:
        return None
    dtype = dtype if part.is_floating_point() else part.dtype
    if _is_absent(part):
        return part.to(dtype)
    item = torch.empty_like(part[0], device="meta")
    result = part.new_empty_strided((items, *item.shape), (item.numel(), *item.stride()), dtype=dtype)
    prefer_huge_pages(result.data_ptr(), result.nbytes)
    return result
