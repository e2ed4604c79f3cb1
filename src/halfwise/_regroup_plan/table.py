"""FBGEMM's table of permutes: writing one from keys, and reading one into a plan.

A row is: input, output, input offset, output offset, length, and a link to the key's next use.
"""

import functools
from collections.abc import Sequence

from .._internals.tracing import constant_while_tracing
from .keys import Lengths, Names, explain_unhashable, locate
from .plan import Plan, Run

COLUMNS = 6


@constant_while_tracing
def table_for(keys: Names, lengths: Lengths, groups: Names) -> tuple[tuple[int, ...], ...]:
    """The rows end to end, the inputs' widths and the outputs' widths."""
    try:
        located = locate(keys, lengths, groups, "first")
    except TypeError:
        explain_unhashable(keys, groups)
        raise
    rows: list[list[int]] = []
    uses: dict[str, list[int]] = {}
    for target, (names, places) in enumerate(zip(groups, located, strict=True)):
        column = 0
        for name, (source, offset, length) in zip(names, places, strict=True):
            uses.setdefault(name, []).append(len(rows))
            rows.append([source, target, offset, column, length, 0])
            column += length
    # The link is positive on a first use, negative on a later one, and past the end on the last.
    for first, *later in uses.values():
        if later:
            rows[first][-1] = later[0]
            for use, following in zip(later, [*later[1:], len(rows)], strict=True):
                rows[use][-1] = -following
    output_widths = tuple(sum(place.length for place in places) for places in located)
    return tuple(item for row in rows for item in row), tuple(map(sum, lengths)), output_widths


class Integers(bytes):
    """A snapshot of an int32 or int64 tensor, with its `struct` code first. It is hashed by a sample."""

    def __hash__(self) -> int:
        # An odd step, so that it does not land on the same byte of every integer.
        return hash(self[:: len(self) // 128 | 1])

    def tolist(self) -> list[int]:
        items = memoryview(self[1:])
        return (items.cast("i") if self.startswith(b"i") else items.cast("q")).tolist()


@functools.lru_cache(maxsize=64)
def plan_from_table(permutes: Integers, in_shapes: Integers, out_shapes: Integers) -> Plan:
    """The links are ignored: the gradient's plan follows from the other columns."""
    items, input_widths, output_widths = permutes.tolist(), in_shapes.tolist(), out_shapes.tolist()
    for name, widths in (("in_shapes", input_widths), ("out_shapes", output_widths)):
        if min(widths, default=0) < 0:
            raise ValueError(f"regroup: {name} holds a negative width: {widths}")
    writes: list[list[tuple[int, int, Run]]] = [[] for _ in output_widths]
    for row in range(len(items) // COLUMNS):
        source, target, offset, column, length, _ = items[row * COLUMNS : (row + 1) * COLUMNS]
        _check_inside(row, "reads", "input", input_widths, source, offset, length)
        _check_inside(row, "writes", "output", output_widths, target, column, length)
        if length:
            writes[target].append((column, row, Run(length, ((source, offset),))))
    return Plan(input_widths, (_tiled(i, width, writes[i]) for i, width in enumerate(output_widths)))


def _check_inside(
    row: int, verb: str, side: str, widths: Sequence[int], tensor: int, offset: int, length: int
) -> None:
    if not 0 <= tensor < len(widths):
        raise ValueError(f"regroup: permutes[{row}] {verb} {side} {tensor}, but there are {len(widths)}")
    if not 0 <= offset <= offset + length <= widths[tensor]:
        raise ValueError(
            f"regroup: permutes[{row}] {verb} columns {offset}:{offset + length} of {side} {tensor}, "
            f"which has {widths[tensor]}"
        )


def _tiled(target: int, width: int, writes: list[tuple[int, int, Run]]) -> list[Run]:
    """The runs of one output from left to right. They must cover each of its columns once."""
    runs, covered, previous = [], 0, 0
    for column, row, run in [*sorted(writes), (width, -1, Run(0, ()))]:
        if column > covered:
            raise ValueError(
                f"regroup: permutes leaves columns {covered}:{column} of output {target} unwritten"
            )
        if column < covered:
            raise ValueError(
                f"regroup: permutes[{previous}] and permutes[{row}] both write column {column} "
                f"of output {target}"
            )
        runs.append(run)
        covered, previous = column + run.length, row
    return runs
