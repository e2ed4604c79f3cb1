"""Summing a COO tensor's repeated entries, of which a sparse embedding gradient has one for each lookup."""

import math

import torch

from ...._internals.aten import stored_entries
from ...operands import check_storages
from .rows import add_rows, all_below, can_sort


def coalesce(x: torch.Tensor) -> torch.Tensor | None:
    if (rows := _rows(x)) is None:
        return None
    indices, values = stored_entries(x)
    distinct_rows, ranks = rows.unique(return_inverse=True)
    sums = values.new_zeros(len(distinct_rows), *values.shape[1:])
    add_rows(sums.view(1, len(sums), -1), values.reshape(1, len(values), -1), ranks)
    distinct = indices.new_empty(len(indices), len(sums)).index_copy_(1, ranks, indices)
    return torch.sparse_coo_tensor(
        distinct, sums, x.shape, device="cpu", check_invariants=False, is_coalesced=True
    )


def to_dense(
    x: torch.Tensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None
) -> torch.Tensor | None:
    if dtype is not None or (rows := _rows(x)) is None:
        return None
    values = stored_entries(x)[1]
    dense, source = values.new_zeros(x.shape), values.reshape(1, len(values), -1)
    add_rows(dense.view(1, -1, source.shape[2]), source, rows)
    return dense


def _rows(x: torch.Tensor) -> torch.Tensor | None:
    """Each entry's index, with the sparse dimensions flattened. None if there is nothing to sum."""
    if not x.is_sparse or x.is_coalesced() or not x.sparse_dim():
        return None
    indices, values = stored_entries(x)
    sizes = x.shape[: x.sparse_dim()]
    check_storages(indices, values)
    if not values.numel() or indices.shape != (len(sizes), len(values)):
        return None
    if values.shape[1:] != x.shape[len(sizes) :] or not all(map(all_below, indices, sizes)):
        return None
    rows = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        rows = index.add(rows, alpha=size)
    return rows if can_sort(len(rows), math.prod(sizes)) else None
