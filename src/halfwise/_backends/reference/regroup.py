"""Regroup in plain PyTorch: other devices, and the conversions and sums that no kernel has."""

import functools
from collections.abc import Sequence

import torch

from ..._formats import round_once
from ..._internals.dispatch import without_autocast
from ..._regroup_plan import Plan


def regroup(
    values: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], plan: Plan, key_dim: int
) -> None:
    """Fill `outputs`. The shapes of all these tensors fit the plan."""
    with without_autocast():  # under it, `cat` refuses the other half dtype
        for output, runs in zip(outputs, plan.outputs, strict=True):
            if output.numel() == 0:
                continue
            parts = output.split([run.length for run in runs], key_dim)
            pieces = [
                _total([values[source].narrow(key_dim, at, length) for source, at in terms], part)
                for (length, terms), part in zip(runs, parts, strict=True)
            ]
            if all(piece.dtype == output.dtype for piece in pieces):
                torch.cat(pieces, key_dim, out=output)
            else:  # `cat` would convert twice, or refuse to narrow
                for part, piece in zip(parts, pieces, strict=True):
                    part.copy_(piece)


def _total(terms: Sequence[torch.Tensor], part: torch.Tensor) -> torch.Tensor:
    """The sum of `terms`, in a dtype from which a copy into `part` rounds at most once."""
    if not terms:
        return part.new_zeros(()).expand(part.shape)
    if not part.is_complex():  # the gradient of a real input that was promoted
        terms = [term.real if term.is_complex() else term for term in terms]
    if len(terms) > 1:
        terms = [term.to(_sum_dtype(term.dtype)) for term in terms]
    total = functools.reduce(torch.add, terms)
    return round_once(total, part.dtype) if total.dtype is torch.float64 else total


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype is torch.complex32:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
