"""Operators that move elements: lookups, scatters, concatenation, and writing to an input."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..._internals.compiler import larger, smaller
from .. import steps, updates
from ..formulas import Formula, Pieces, Product, Unsupported, apply, by_pieces, number
from ..lowering import Lowering, Rule
from ..sizes import is_negative, typical
from ..usage import traced
from .elementwise import converted, filled
from .operands import broadcast, operands

Indices = Sequence[fx.Node | None]


def _checked(table: Formula, indices: Mapping[int, Formula], may_be_negative: bool) -> dict[int, Formula]:
    return {
        dim: apply("checked", index.cast(torch.int64), table.shape[dim], detail=may_be_negative)
        for dim, index in indices.items()
    }


def _offsets(table: Formula, checked: Mapping[int, Formula]) -> Formula:
    """The indices' share of each element's offset in a stored table."""
    first, *others = (index * table.access.strides[dim] for dim, index in checked.items())
    return sum(others, first)


def _index_formulas(low: Lowering, indices: Indices) -> dict[int, Formula]:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(traced(index).dtype not in (torch.int64, torch.int32) for index in given.values()):
        raise Unsupported("it indexes with a mask")
    # An index may serve a whole row, and would be computed again for each of that row's tasks.
    return {
        dim: x if (x := low.formula(index)).is_cheap else low.settle(index) for dim, index in given.items()
    }


def _indexed(
    low: Lowering, table: Formula, indices: Mapping[int, Formula]
) -> tuple[Formula, dict[int, Formula]]:
    """As NumPy indexes: the table without its indexed dimensions, and the indices, in the result's shape."""
    rank = max(len(index.shape) for index in indices.values())
    padded = [(1,) * (rank - len(index.shape)) + index.shape for index in indices.values()]
    common = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded, strict=True))
    at = min(indices) if max(indices) - min(indices) + 1 == len(indices) else 0
    kept = [dim for dim in range(len(table.shape)) if dim not in indices]
    sizes = [table.shape[dim] for dim in kept]
    shape = (*sizes[:at], *common, *sizes[at:])
    places = [*[None] * at, *range(rank), *[None] * (len(kept) - at)]
    spread = {dim: broadcast(low, index, common).picked(shape, places) for dim, index in indices.items()}
    return table.picked(shape, [*kept[:at], *[None] * rank, *kept[at:]]), spread


def _looked_up(rows: Formula, offsets: Formula) -> Formula:
    return offsets.then("load", rows.access, rows.dtype)


def _index(low: Lowering, node: fx.Node, source: fx.Node, indices: Indices, negative: bool = True) -> Formula:
    formulas, table = _index_formulas(low, indices), low.stored(source)
    if len(indices) > len(table.shape):
        raise Unsupported("it indexes a tensor without dimensions")
    rows, spread = _indexed(low, table, _checked(table, formulas, negative))
    result = _looked_up(rows, _offsets(table, spread))
    if (reshaped := result.reshaped(low.layout(node).shape)) is None:
        raise Unsupported("its shapes do not match")
    return reshaped


def _along(source: fx.Node, dim: int, index: fx.Node) -> Indices:
    return [*[None] * (dim % max(traced(source).dim(), 1)), index]


def _gather(
    low: Lowering, node: fx.Node, source: fx.Node, dim: int, index: fx.Node, **options: Any
) -> Formula:
    table, shape = low.stored(source), low.layout(node).shape
    if not shape or len(shape) != len(table.shape):
        raise Unsupported("it indexes a tensor without dimensions")
    dim %= len(shape)
    for other, (size, held) in enumerate(zip(shape, table.shape, strict=True)):
        low.positive.add(1 if other == dim else held - size + 1)
    rows = table.picked(shape, [None if each == dim else each for each in range(len(shape))])
    return _looked_up(rows, _offsets(table, _checked(table, {dim: _index_formulas(low, [index])[0]}, False)))


def _index_put(
    low: Lowering,
    node: fx.Node,
    base: fx.Node,
    indices: Indices,
    source: fx.Node,
    accumulate: bool = False,
    negative: bool = True,
) -> None:
    if accumulate:
        raise Unsupported("it adds at repeated indices")
    layout = low.layout(node)
    if len(indices) > len(layout.shape):
        raise Unsupported("it indexes a tensor without dimensions")
    formulas = _index_formulas(low, indices)
    value = low.settle(source) if (value := low.formula(source)).reduces else value
    shape = _indexed(low, number(0, layout.shape), formulas)[0].shape
    if not negative and len(shape) < len(value.shape):  # index_copy takes an index without dimensions
        raise Unsupported("its index has no dimensions")
    broadcast(low, value, shape)
    table = updates.updatable(low, node, base)
    updates.prepare_to_write(low, node)
    # In a step of their own, so that a bad index stops the run before anything is written.
    checked = {dim: low.temporary(index) for dim, index in _checked(table, formulas, negative).items()}
    rows, spread = _indexed(low, table, checked)
    value = broadcast(low, converted(updates.apart(low, value, table, elementwise=False), table.dtype), shape)
    low.driver.add(steps.store(value, rows, _offsets(table, spread)))


def _write(low: Lowering, node: fx.Node, source: fx.Node, target: Formula) -> None:
    value = low.value(source)
    if (
        isinstance(value, Formula)
        and value.is_stored
        and (value.access, value.shape) == (target.access, target.shape)
    ):
        return  # it was computed there
    updates.prepare_to_write(low, node)
    (value,) = operands(low, [source], target.shape, target.access.strides)
    low.store(updates.apart(low, by_pieces(lambda x: converted(x, target.dtype), value), target), target)


def _wrapped(low: Lowering, index: Any, size: Any) -> Any:
    """An index from the start. A symbolic one is assumed to keep the sign that it typically has."""
    if is_negative(index):
        low.positive.add(-index)
        return index + size
    low.positive.add(index + 1)
    return index


def _bound(low: Lowering, index: Any, size: Any) -> Any:
    """A slice's start or end, as Python wraps and clamps it."""
    if isinstance(index, int) and isinstance(size, int):
        return slice(index, None).indices(size)[0]
    if isinstance(index, int) and (index == 0 or index >= sys.maxsize):
        return index and size
    return smaller(size, larger(0, _wrapped(low, index, size)))


def _slice_scatter(
    low: Lowering,
    node: fx.Node,
    base: fx.Node,
    source: fx.Node,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> None:
    shape, given = low.layout(node).shape, [low.number(each) for each in (start or 0, end, step)]
    dim %= len(shape)
    first = _bound(low, given[0], shape[dim])
    last = shape[dim] if end is None else _bound(low, given[1], shape[dim])
    length = last - first if step == 1 else (last - first + given[2] - 1) // given[2]
    written = low.layout(source).shape[dim : dim + 1]
    low.assume_equal((length,), written)
    _scatter(low, node, base, source, lambda whole: whole.sliced(dim, first, written[0], given[2]))


def _select_scatter(
    low: Lowering, node: fx.Node, base: fx.Node, source: fx.Node, dim: int, index: Any
) -> None:
    shape, index = low.layout(node).shape, low.number(index)
    dim %= len(shape)
    index = _wrapped(low, index, shape[dim])
    low.positive.update((index + 1, shape[dim] - index))
    _scatter(low, node, base, source, lambda whole: whole.selected(dim, index))


def _scatter(
    low: Lowering, node: fx.Node, base: fx.Node, source: fx.Node, part: Callable[[Formula], Formula]
) -> None:
    low.assume_equal(low.layout(source).shape, part(number(0, low.layout(base).shape)).shape)
    _write(low, node, source, part(updates.updatable(low, node, base)))


def _copy_to_input(low: Lowering, node: fx.Node, target: fx.Node, source: fx.Node, *others: Any) -> None:
    broadcast(low, number(0, low.layout(source).shape), low.layout(target).shape)
    _write(low, node, source, updates.in_place(low, node, target))


def _cat(low: Lowering, node: fx.Node, sources: Sequence[fx.Node], dim: int = 0) -> Formula | Pieces:
    dtype, shape, _ = low.layout(node)
    dim %= len(shape)
    parts = []
    for source in sources:
        if 0 not in (own := low.layout(source).shape):
            low.assume_equal(own[:dim] + own[dim + 1 :], shape[:dim] + shape[dim + 1 :])
            value = low.value(source)
            value = low.settle(source) if isinstance(value, Product) else value
            parts.append(by_pieces(lambda x: converted(x, dtype), value))
    return Pieces(shape, dtype, dim, tuple(parts)) if len(parts) > 1 else parts[0]


def _pad(
    low: Lowering, node: fx.Node, source: fx.Node, widths: Sequence[Any], value: Any = 0
) -> Formula | Pieces:
    if any(isinstance(each, fx.Node) for each in widths):
        raise Unsupported("it pads by a width that is known only at the call")
    x, filler = low.formula(source), filled(low, node, value)
    sides = {len(x.shape) - 1 - place: widths[2 * place : 2 * place + 2] for place in range(len(widths) // 2)}
    for dim, (before, after) in sides.items():  # a negative width cuts
        x = x.sliced(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
    if min(map(typical, x.shape), default=1) <= 0:
        raise Unsupported("it has an empty tensor")
    low.positive.update(x.shape)
    result: Formula | Pieces = x
    for dim, pair in sides.items():
        shape, sizes = result.shape, [max(width, 0) for width in pair]
        before, after, whole = (
            (*shape[:dim], n, *shape[dim + 1 :]) for n in (*sizes, sum(sizes) + shape[dim])
        )
        parts = (replace(filler, shape=before), result, replace(filler, shape=after))
        result = Pieces(whole, x.dtype, dim, tuple(part for part in parts if 0 not in part.shape))
    return result


RULES = {
    "index.Tensor": Rule(_index),
    "embedding": Rule(lambda low, node, table, index, *others: _index(low, node, table, [index], False)),
    "index_select": Rule(lambda low, node, x, dim, index: _index(low, node, x, _along(x, dim, index), False)),
    "gather": Rule(_gather),
    "index_put": Rule(_index_put),
    "index_copy": Rule(
        lambda low, node, x, dim, index, source: _index_put(
            low, node, x, _along(x, dim, index), source, negative=False
        )
    ),
    "slice_scatter": Rule(_slice_scatter),
    "select_scatter": Rule(_select_scatter),
    "copy_": Rule(_copy_to_input),
    "cat": Rule(_cat),
    "constant_pad_nd": Rule(_pad),
}
