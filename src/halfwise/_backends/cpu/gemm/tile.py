"""The register tile of the blocked product, where nearly all of its time goes, and the table of microkernels.

sums[i, j] = Σₖ A[i, k] · B[k, j], for MR = `isa.tile_rows` rows and NR = `isa.tile_columns` columns.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...._sizes import ceil_div
from ..isa import Isa
from ..jit import (
    F32,
    Matrix,
    Number,
    Pointer,
    Value,
    Variable,
    constant,
    either,
    fma,
    keep_loads_apart,
    loop,
    minimum,
    select,
    subroutine,
    switch,
)
from .pack import RUN, padded

Tile = list[list[Variable]]


def _broadcast(tile: Tile, a: Pointer, a_row: int, b: Pointer, isa: Isa) -> None:
    """A microkernel that loads each value of A into every lane of a register."""
    _add_outer_product(tile, lambda row: a[row * a_row], b, isa)


def _by_lane(tile: Tile, a: Pointer, a_row: int, b: Pointer, isa: Isa) -> None:
    """A microkernel that multiplies by one lane of a register, as Arm can.

    Neighbours in A share a register.
    """

    def in_pairs(row: int) -> Value:
        first = row - row % 2
        return (a + first).load(min(2, len(tile) - first))[row % 2]

    keep_loads_apart()  # LLVM's Arm scheduler would load so early that sums spill
    _add_outer_product(tile, in_pairs if a_row == 1 else lambda row: a[row * a_row], b, isa)


def _add_outer_product(tile: Tile, a_value: Callable[[int], Value], b: Pointer, isa: Isa) -> None:
    b_vectors = [(b + offset).load(isa.lanes) for offset in range(0, isa.tile_columns, isa.lanes)]
    for row, totals in enumerate(tile):
        factor = a_value(row).splat(isa.lanes)
        for total, b_vector in zip(totals, b_vectors, strict=True):
            total.value = fma(factor, b_vector, total.value)


# Each adds a column of A, whose values are `a_row` apart, times a row of B. An instruction set names its own.
MICROKERNELS = {"broadcast": _broadcast, "by lane": _by_lane}


class Strip(NamedTuple):
    """A tile's height of A, in float32, with the steps to the next row, step of K, and run of K."""

    first: Pointer
    row_step: int
    depth_step: int
    run_step: int


def packed_strip(panel: Pointer, is_along_depth: bool, isa: Isa) -> Strip:
    """The strip in a panel that `pack_a` has filled."""
    steps = (RUN, 1) if is_along_depth else (1, isa.tile_rows)
    return Strip(panel, *steps, RUN * isa.tile_rows)


class Panels(NamedTuple):
    """B as `pack_b` leaves it."""

    first: Pointer
    depth: Value


class Upcoming(NamedTuple):
    """The next block of B, as rows in memory, and the number of this block's tiles after this strip."""

    first: Pointer
    stride: Value
    length: Value
    rows: Value
    later_tiles: Number = 0


def tile_heights(rows: Value, isa: Isa) -> Iterator[int]:
    """Branches for three heights. The least that covers `rows` runs, so a last strip wastes little."""
    step = ceil_div(isa.tile_rows, 3)
    covering = minimum((rows + (step - 1)) // step * step, isa.tile_rows)
    return switch(covering, [*range(step, isa.tile_rows, step), isa.tile_rows])


@subroutine
def multiply_strip(
    a: Strip,
    b: Panels,
    sums: Matrix,
    isa: Isa,
    *,
    rows: int,
    columns: Value,
    depth: Value,
    accumulate: Value,
    prefetch_sums: bool = False,
    upcoming: Upcoming | None = None,
) -> None:
    """A B over the first `depth` steps of K, a tile at a time, stored in `sums` or added to them."""
    step, turns = MICROKERNELS[isa.microkernel], depth // RUN
    for column in loop(0, columns, isa.tile_columns):
        panel, targets = b.first + column * padded(b.depth), sums.corner(0, column)
        tile = [
            [Variable(constant(0.0, F32, isa.lanes)) for _ in range(isa.tile_vectors)] for _ in range(rows)
        ]
        for row in range(rows if prefetch_sums else 0):
            for offset in range(0, isa.tile_columns, sums.first.per_line):
                targets.at(row, offset).prefetch()
        fetched = upcoming and _share_to_prefetch(upcoming, column // isa.tile_columns, turns)
        for turn in loop(0, turns):
            if fetched:
                for line in range(_LINES_A_TURN):
                    fetched.at(turn, line * fetched.first.per_line).prefetch(level=2)
            a_run, b_run = a.first + turn * a.run_step, panel + turn * (RUN * isa.tile_columns)
            for k in range(RUN):
                step(tile, a_run + k * a.depth_step, a.row_step, b_run + k * isa.tile_columns, isa)
        for extra in loop(0, depth % RUN):
            a_column = a.first + (turns * a.run_step + extra * a.depth_step)
            step(tile, a_column, a.row_step, panel + (turns * RUN + extra) * isa.tile_columns, isa)
        for adding in either(accumulate):
            for row, totals in enumerate(tile):
                for vector, total in enumerate(totals):
                    slot = targets.at(row, vector * isa.lanes)
                    slot.store(total.value + slot.load(isa.lanes) if adding else total.value)


# Cache lines of the upcoming block that one turn of the inner loop prefetches.
_LINES_A_TURN = 2


def _share_to_prefetch(upcoming: Upcoming, tile: Value, turns: Value) -> Matrix:
    """A row for each turn of a tile's loop. A block's last tiles each take a slice of some rows of the next.

    With few rows of A, waiting for B would otherwise take as long as multiplying by it.
    """
    width = _LINES_A_TURN * upcoming.first.per_line
    share, slices = tile + upcoming.later_tiles, (upcoming.length + (width - 1)) // width
    first_row = share // slices * turns
    # A tile with nothing to fetch asks for one line again and again, which is cheaper than a branch.
    stride = select(first_row < upcoming.rows, upcoming.stride, 0)
    return Matrix(upcoming.first, stride).corner(first_row, share % slices * width)
