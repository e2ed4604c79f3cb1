"""Sums and extremes along any dimensions, as formulas."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..formulas import Formula, number
from ..lowering import Lowering, Rule
from ..sizes import typical
from .elementwise import converted

# A reduction to fewer results than this, each of more elements than this, goes in two stages to use threads.
_FEW_RESULTS, _MANY_ELEMENTS = 16, 1 << 16
_MOST_PARTS = 256


def _reduce(
    name: str,
    low: Lowering,
    node: fx.Node,
    source: fx.Node,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    **options: Any,
) -> Formula:
    result, x = low.layout(node), low.formula(source)
    rank = len(x.shape)
    given = [dim] if isinstance(dim, int) else dim
    is_all = given is None or (not given and name not in ("any", "all"))
    dims = sorted(range(rank) if is_all or not rank else (each % rank for each in given or ()))
    kept = [each for each in range(rank) if each not in dims]
    # A reduction that it already has must be computed just once for each of the results.
    if x.dims_of_reductions() - {frozenset(x.dims_of_terms()[-1].difference(dims))}:
        x = low.settle(source)
    count = math.prod(x.shape[each] for each in dims)
    x = x.cast(torch.bool) if name in ("any", "all") else converted(x, result.dtype)
    op = {"mean": "sum", "any": "amax", "all": "amin"}.get(name, name)
    if op == "sum":
        x = x.promoted(torch.float32 if result.dtype.is_floating_point else torch.int64)
    if typical(math.prod(result.shape)) < _FEW_RESULTS and typical(count) > _MANY_ELEMENTS and not x.reduces:
        x = _partly_reduced(low, x, op, dims)
    x = x.reduced(op, dims).picked(result.shape, range(rank) if keepdim else kept)
    if name == "mean":
        x /= number(count, x.shape).cast(torch.float32)
    return x.promoted(result.dtype)


def _partly_reduced(low: Lowering, x: Formula, op: str, dims: Sequence[int]) -> Formula:
    """Stored, with all of `dims` reduced but the longest's outer part. The cut ignores the thread count."""
    dim = max(dims, key=lambda each: typical(x.shape[each]))
    size = x.shape[dim]
    parts = max(n for n in range(1, _MOST_PARTS + 1) if size % n == 0) if isinstance(size, int) else size
    rest = size // parts if isinstance(size, int) else 1
    split = x.reshaped((*x.shape[:dim], parts, rest, *x.shape[dim + 1 :]))
    if split is None or parts == 1 or (rest == 1 and sum(x.shape[each] != 1 for each in dims) == 1):
        return x
    partial = split.reduced(op, [each + (each >= dim) for each in dims])
    others = [each for each in range(len(split.shape)) if each != dim + 1]
    return low.temporary(partial.picked(tuple(partial.shape[each] for each in others), others))


_NAMES = {
    "sum": ("sum", "sum.dim_IntList"),
    "mean": ("mean", "mean.dim"),
    "amax": ("amax", "max"),
    "amin": ("amin", "min"),
    "any": ("any", "any.dim", "any.dims"),
    "all": ("all", "all.dim", "all.dims"),
}
RULES = {each: Rule(functools.partial(_reduce, name)) for name, names in _NAMES.items() for each in names}
