"""Sums over a COO tensor's entries in an addition, where PyTorch adds each entry in half."""

from typing import Any

import torch
from torch import Tensor

from .._backends.operands import check_memory
from .._internals.aten import stored_entries


def _are_alike(*tensors: Tensor) -> bool:
    """Whether they have one dtype. It also checks their storages."""
    check_memory(*(part for x in tensors for part in (stored_entries(x) if x.is_sparse else [x])))
    return len({x.dtype for x in tensors}) == 1


def _add_sparse(x: Tensor, other: Tensor, alpha: Any, out: Tensor) -> Tensor | None:
    """PyTorch refuses compressed tensors, and COO ones with gaps in their values, as a sum's gradient has."""
    if not x.dtype is other.dtype is out.dtype:
        return None
    if x.is_sparse and all(stored_entries(each)[1].is_contiguous() for each in (x, other)):
        return None
    total = torch.add(x.float(), other.float(), alpha=alpha).to(x.dtype)
    return (out if out.is_sparse else out.resize_as_sparse_(total)).copy_(total)


def add(x: Tensor, other: Any, *, alpha: Any = 1, out: Tensor) -> Tensor | None:
    """A dense tensor plus repeated entries, as in `SGD`'s step on a sparse embedding."""
    if not isinstance(other, Tensor):
        return None
    if x.layout is other.layout is out.layout:
        return _add_sparse(x, other, alpha, out)
    if x.layout is not torch.strided or out.layout is not torch.strided or not other.is_sparse:
        return None
    if other.is_coalesced() or x.shape != other.shape or type(alpha) not in (int, float):
        return None
    if not (other.sparse_dim() and _are_alike(x, other, out)):
        return None
    summed = other.float().coalesce()
    places = tuple(summed.indices())
    results = x[places].float().add_(summed.values(), alpha=alpha).to(x.dtype)
    if not out.is_set_to(x):
        out.resize_as_(x).copy_(x)
    return out.index_put_(places, results)
