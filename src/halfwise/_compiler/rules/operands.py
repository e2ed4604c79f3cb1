"""Bringing a node's operands to one shape, and storing those that fusing would compute again and again."""

import math
from collections.abc import Sequence
from typing import Any

from torch import fx

from ..formulas import Formula, Pieces, Product
from ..lowering import Lowering
from ..sizes import Shape, typical

# One thread takes a whole row after its reductions. So few rows, if they are long, would idle others.
_FEW_ROWS, _LONG_ROW = 16, 1 << 14


def broadcast(low: Lowering, x: Formula, shape: Shape) -> Formula:
    if len(x.shape) > len(shape):  # as in an assignment, where leading ones are dropped
        x = x.picked(x.shape[len(x.shape) - len(shape) :], range(len(x.shape) - len(shape), len(x.shape)))
    pairs = [pair for pair in zip(x.shape[::-1], shape[::-1], strict=False) if pair[0] != 1]
    low.assume_equal(tuple(own for own, _ in pairs), tuple(wanted for _, wanted in pairs))
    return x.expanded(shape)


def operands(low: Lowering, nodes: Sequence[fx.Node], shape: Shape, strides: Shape) -> list[Any]:
    """Formulas of a result's shape, or pieces that all have the same cuts."""
    values = {node: low.value(node) for node in nodes}
    cuts = {value.cuts for value in values.values() if isinstance(value, Pieces)}
    long_dims = [dim for dim, size in enumerate(shape) if size != 1]
    innermost = min(long_dims, key=lambda dim: typical(strides[dim]), default=None)
    results: dict[fx.Node, Any] = {}
    for node, value in values.items():
        if isinstance(value, Pieces) and len(cuts) == 1 and value.shape == shape and not _reduces(value):
            results[node] = value
            continue
        x = broadcast(low, low.settle(node) if isinstance(value, Pieces | Product) else value, shape)
        results[node] = broadcast(low, low.settle(node), shape) if _would_repeat(x, innermost) else x

    formulas = {node: x for node, x in results.items() if isinstance(x, Formula)}
    reducing = {node: dims for node, x in formulas.items() for dims in x.dims_of_reductions()}
    finest = max(reducing.values(), key=len, default=None)
    for node, dims in reducing.items():
        if dims != finest or (len(formulas) < len(results) and formulas[node].dims_of_terms()[-1] == dims):
            results[node] = broadcast(low, low.settle(node), shape)
    return [results[node] for node in nodes]


def _reduces(value: Pieces) -> bool:
    return any(access.inner for access in value.accesses)


def _would_repeat(x: Formula, innermost: int | None) -> bool:
    """What does not change along the innermost loop is computed outside it, so only the rest is repeated."""
    dims = x.dims_of_terms()[-1]
    repeats = math.prod(typical(size) for dim, size in enumerate(x.shape) if dim not in dims)
    if x.reduces:
        return repeats > _LONG_ROW and math.prod(typical(x.shape[dim]) for dim in dims) < _FEW_ROWS
    return repeats > 1 and innermost in dims and not x.is_cheap
