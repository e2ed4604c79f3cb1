"""`index_add`, `index_reduce`, and `index_put_` and `put_` with accumulation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...operands import address, address_to_write, check_storages
from ...strides import extent, may_overlap_itself
from .rows import Combine, add_rows, are_rows, can_sort

INDEX_DTYPES = (torch.int64, torch.int32)

# PyTorch has its own rules for an `alpha` that is complex, or beyond the tensors' dtype.
_MAX_ALPHA = torch.finfo(torch.float16).max


def index_add(
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    *,
    alpha: Any = 1,
    out: torch.Tensor | None = None,
) -> torch.Tensor | None:
    if type(alpha) not in (int, float) or not abs(alpha) <= _MAX_ALPHA:
        return None
    return _along(x, dim, index, source, out, Combine.ADD, alpha)


def index_reduce(
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor | None:
    if (
        reduce == "prod"
        and source.dtype is x.dtype
        and (out is None or (out.dtype, out.shape) == (x.dtype, x.shape))
    ):
        check_storages(x, index, source, out)
        products = x.float().index_reduce(dim, index, source.float(), reduce, include_self=include_self)
        return products.to(x.dtype) if out is None else out.copy_(products)
    if reduce != "mean":
        return None
    return _along(x, dim, index, source, out, Combine.MEAN_WITH_TARGET if include_self else Combine.MEAN, 1)


def _along(
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    out: torch.Tensor | None,
    combine: Combine,
    alpha: float,
) -> torch.Tensor | None:
    if source.dtype is not x.dtype or index.dtype not in INDEX_DTYPES or index.dim() > 1:
        return None
    if not (-x.dim() <= dim < x.dim() and source.numel()):
        return None
    dim %= x.dim()
    if source.shape != (*x.shape[:dim], index.numel(), *x.shape[dim + 1 :]):
        return None
    check_storages(x, index, source)
    if out is not None and not _can_hold_result(out, x, index, source):
        return None
    if not are_rows(index, x.shape[dim]):
        return None
    if out is None:
        out = x.clone(memory_format=torch.contiguous_format)
    elif not out.is_set_to(x):
        out.copy_(x)
    _accumulate(out, range(dim, dim + 1), source, index, combine, alpha)
    return out


def _can_hold_result(out: torch.Tensor, x: torch.Tensor, *inputs: torch.Tensor) -> bool:
    fits = (out.dtype, out.shape) == (x.dtype, x.shape)
    return fits and _is_writable(out, inputs if out.is_set_to(x) else (x, *inputs))


def index_put_(
    x: torch.Tensor,
    indices: Sequence[torch.Tensor | None],
    values: torch.Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> torch.Tensor | None:
    if not accumulate or values.dtype is not x.dtype or not x.numel():
        return None
    given = [index for index in indices if index is not None]
    if not any(index.dtype in INDEX_DTYPES for index in given):
        return None  # masks alone name no element twice
    check_storages(values, *given)
    if not _is_writable(x, (values, *given)) or (by_dim := _integer_indices(x, indices)) is None:
        return None
    if (rows := _row_numbers(x, by_dim)) is None:
        return None
    # The indices' dimensions take the place of those that they index, or come first if those are apart.
    dims, target = list(by_dim), x
    if dims[-1] - dims[0] >= len(dims):
        target, dims = x.movedim(dims, list(range(len(dims)))), list(range(len(dims)))
    indexed = range(dims[0], dims[-1] + 1)
    shape = (*target.shape[: indexed.start], *rows.shape, *target.shape[indexed.stop :])
    sizes = zip(values.shape[::-1], shape[::-1], strict=False)
    if values.dim() > len(shape) or any(size not in (1, full) for size, full in sizes):
        return None
    if not can_sort(rows.numel(), x.numel()):
        return None
    _accumulate(target, indexed, values.expand(shape), rows)
    return x


def put_(
    x: torch.Tensor, index: torch.Tensor, source: torch.Tensor, accumulate: bool = False
) -> torch.Tensor | None:
    if not accumulate or source.dtype is not x.dtype:
        return None
    if index.dtype is not torch.int64 or index.numel() != source.numel():
        return None
    check_storages(index, source)
    if not _is_writable(x, (index, source)) or (rows := _from_start(index, x.numel())) is None:
        return None
    if not can_sort(rows.numel(), x.numel()):
        return None
    _accumulate(x, range(x.dim()), source, rows)
    return x


def _integer_indices(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None]
) -> dict[int, torch.Tensor] | None:
    """The indices, by the dimension that each indexes. A mask becomes one for each of its dimensions."""
    by_dim: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype in INDEX_DTYPES:
            by_dim.append(index)
        elif (
            index.dtype is torch.bool and index.dim() and index.shape == x.shape[len(by_dim) :][: index.dim()]
        ):
            by_dim.extend(index.nonzero().unbind(1))
        else:
            return None
    if len(by_dim) > x.dim():
        return None
    return {dim: index for dim, index in enumerate(by_dim) if index is not None}


def _row_numbers(x: torch.Tensor, by_dim: dict[int, torch.Tensor]) -> torch.Tensor | None:
    """The indices, broadcast, as one into the indexed dimensions flattened."""
    rows = None
    for dim, index in by_dim.items():
        if (positions := _from_start(index, x.shape[dim])) is None:
            return None
        if rows is None:
            rows = positions
            continue
        sizes = zip(rows.shape[::-1], index.shape[::-1], strict=False)
        if any(first != second and 1 not in (first, second) for first, second in sizes):
            return None
        rows = positions.add(rows, alpha=x.shape[dim])
    return rows


def _from_start(index: torch.Tensor, size: int) -> torch.Tensor | None:
    """The indices as int64, with no negative values. None if there are none, or any is out of range."""
    if not index.numel():
        return None
    lowest, highest = map(int, torch.aminmax(index))
    if lowest < -size or highest >= size:
        return None
    return index.long().remainder(size) if lowest < 0 else index.long()


def _is_writable(target: torch.Tensor, inputs: Sequence[torch.Tensor]) -> bool:
    if may_overlap_itself(target.shape, target.stride()):
        return False
    first, end = _span(target, address_to_write)
    return all(stop <= first or end <= start for start, stop in map(_span, inputs))


def _span(tensor: torch.Tensor, locate: Callable[[torch.Tensor, int], int] = address) -> tuple[int, int]:
    size = extent(tensor.shape, tensor.stride()) * tensor.element_size()
    first = locate(tensor, size)
    return first, first + size


def _accumulate(
    target: torch.Tensor,
    indexed: range,
    source: torch.Tensor,
    indices: torch.Tensor,
    combine: Combine = Combine.ADD,
    alpha: float = 1,
) -> None:
    """Add `source` into `target`. Dimensions before the `indexed` ones are slabs, and later ones columns."""
    slabs, columns = math.prod(target.shape[: indexed.start]), math.prod(target.shape[indexed.stop :])
    rows = target.reshape(slabs, -1, columns)
    if columns > 1 and rows.stride(2) != 1:
        rows = rows.contiguous()
    add_rows(rows, source.reshape(slabs, -1, columns), indices, combine=combine, scale=alpha)
    if rows.data_ptr() != target.data_ptr():
        target.copy_(rows.view(target.shape))
