"""Products of a few rows, whose time is that of reading B. They read it once, in place, and never pack it.

`dots` takes B contiguous along K, as `linear` has its weights. `scaled_rows` takes B contiguous along N.
Both are compiled for the number of rows, and widen A a block at a time into the L1 cache.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...._sizes import ceil_div
from ..isa import Isa
from ..jit import (
    F32,
    I8,
    Matrix,
    Number,
    Pointer,
    Record,
    Scratch,
    Value,
    Variable,
    clear,
    constant,
    fma,
    kernel,
    loop,
    minimum,
    select,
    subroutine,
    when,
)
from .arguments import Call, Geometry, Partition, Rectangle, Variant, tasks
from .epilogue import finish
from .pack import Block, pack_runs

MAX_ROWS = 8
# Rows of B that `add_scaled_rows` adds between one load of a sum and its store.
ROWS_AT_ONCE = 4

# After each row of sums: room for a last, partial tile or vector. It also spreads rows over cache sets.
SUMS_PADDING = 48
# The cache that B is prefetched to. L2 keeps more misses in flight than L1, which counts when B is in memory.
_PREFETCH_LEVEL = 2
# How far ahead, in elements, along a run of whole rows.
_RUN_PREFETCH = 1536


class Widened(NamedTuple):
    """`rows` rows of A in float32, as `pack_runs` leaves them."""

    first: Pointer
    rows: int


def scratch_for(rows: int, partition: Partition) -> dict[str, int]:
    return {"widened": rows * partition.block_depth, "sums": rows * (partition.task_columns + SUMS_PADDING)}


def blocks(
    job: Record, number: Value, scratch: Scratch, rows: int, variant: Variant, isa: Isa
) -> Iterator[tuple[Block, Block, Matrix]]:
    """The loops of a kernel that reads B in place. Their body adds two blocks' product to the sums."""
    sums = Matrix(scratch.sums, (job.task_columns & -16) + SUMS_PADDING)
    for task in tasks(job, number, variant):
        clear(sums.first, sums.stride * rows, isa.lanes)
        for k in loop(0, job.depth, job.block_depth):
            depth = minimum(job.depth - k, job.block_depth)
            yield task.a_block(k, depth), task.b_block(k, depth, 0, task.columns), sums
        finish(task, Rectangle(constant(0), task.rows, constant(0), task.columns), sums, isa)


def widened(a: Block, scratch: Scratch, rows: int, run: int) -> Widened:
    pack_runs(a, scratch.widened, width=rows, run=run)
    return Widened(scratch.widened, rows)


def dot_tile(rows: int, columns: int, isa: Isa) -> tuple[int, int]:
    """Rows and columns of the register tile. Three columns share each load of A; four hide FMA latency."""
    passes = ceil_div(rows, isa.dot_accumulators // 3)
    height = ceil_div(rows, passes)
    return height, min(4 if height <= 2 else 3, columns)


@kernel(Call, Geometry, Partition)
def dots(
    job: Record, number: Value, scratch: Scratch, isa: Isa, variant: Variant, rows: int, tile: tuple[int, int]
) -> None:
    """out = activation(alpha · scale · A B + beta · addend), with each element as one dot product."""
    width = tile[1]
    for block, b, sums in blocks(job, number, scratch, rows, variant, isa):
        a = widened(block, scratch, rows, isa.lanes)
        # Short lines that are read side by side share pages, which defeats the CPU's own prefetcher. So where
        # lines are read whole, each column of the tile walks through a long run of them by itself.
        tiles, one_block = (b.lines + (width - 1)) // width, b.depth == job.depth
        apart, onward = select(one_block, tiles, 1), select(one_block, 1, width)
        for tile_number in loop(0, tiles):
            column = tile_number * onward
            # From this tile's lines to the next one's, which after the last are the first of the next block.
            ahead = select(tile_number + 1 < tiles, job.b_column * onward, b.depth - column * job.b_column)
            lines, prefetch = b._replace(first=b.at(column), lines=b.lines - column), Prefetch(ahead)
            add_dots(a, lines, sums.corner(0, column), isa, tile=tile, apart=apart, prefetch=prefetch)


class Prefetch(NamedTuple):
    """How many elements ahead of each that is read, and to which cache."""

    distance: Number
    level: int = _PREFETCH_LEVEL


def add_dots(
    a: Widened, b: Block, sums: Matrix, isa: Isa, *, tile: tuple[int, int], apart: Number, prefetch: Prefetch
) -> None:
    """Add to `sums` the dot products of every row of A with a tile's width of B's lines, which lie `apart`.

    A is packed in runs of one vector.
    """
    height, width = tile
    for top in range(0, a.rows, height):
        band, size = Widened(a.first + top * isa.lanes, a.rows), (min(height, a.rows - top), width)
        _add_tile(band, b, sums.corner(top), isa, tile=size, apart=apart, prefetch=None if top else prefetch)


@subroutine
def _add_tile(
    a: Widened,
    b: Block,
    sums: Matrix,
    isa: Isa,
    *,
    tile: tuple[int, int],
    apart: Number,
    prefetch: Prefetch | None,
) -> None:
    (height, width), lanes, per_line = tile, isa.lanes, b.first.per_line
    lines = [b.at(minimum(b.lines - 1, apart * column)) for column in range(width)]
    totals = [[Variable(constant(0.0, F32, lanes)) for _ in lines] for _ in range(height)]

    def step(k: Value, count: Value | None = None, vectors: int = 1) -> None:
        weights = [(line + k).load(vectors * lanes, count) for line in lines]
        for first in range(0, vectors * lanes, lanes):
            for row in range(height):
                values = (a.first + ((k + first) * a.rows + row * lanes)).load(lanes)
                for total, weight in zip(totals[row], weights, strict=True):
                    total.value = fma(values, weight.part(first, lanes), total.value)

    whole_lines, whole = b.depth & -per_line, b.depth & -lanes
    for k in loop(0, whole_lines, per_line):
        if prefetch:
            for line in lines:
                (line + (prefetch.distance + k)).prefetch(prefetch.level)
        # With every register in use, LLVM would spill sums if this were unrolled.
        is_full = height * width == isa.dot_accumulators
        # float8 is widened by way of float16, of which a register holds two vectors' worth.
        span = 2 * lanes if b.first.element is I8 and not is_full else lanes
        for offset in loop(0, per_line, span) if is_full else range(0, per_line, span):
            step(k + offset, vectors=span // lanes)
    for k in loop(whole_lines, whole, lanes):
        step(k)
    with when(whole < b.depth):
        step(whole, b.depth - whole)
    for row in range(height):
        for column, total in enumerate(totals[row]):
            slot = sums.at(row, apart * column)
            slot.store(slot.load() + total.value.sum())


@kernel(Call, Geometry, Partition)
def scaled_rows(job: Record, number: Value, scratch: Scratch, isa: Isa, variant: Variant, rows: int) -> None:
    """out = activation(alpha · scale · A B + beta · addend), with each row as a weighted sum of B's rows."""
    for a, b, sums in blocks(job, number, scratch, rows, variant, isa):
        add_scaled_rows(widened(a, scratch, rows, ROWS_AT_ONCE), b, sums, isa)


def add_scaled_rows(
    a: Widened, b: Block, sums: Matrix, isa: Isa, level: int = _PREFETCH_LEVEL, in_runs: bool = False
) -> None:
    """Add A B to `sums`, whose rows are padded to a whole vector. A is packed in runs of `ROWS_AT_ONCE`.

    The rows of B that are added at once are neighbours, or with `in_runs` each walks through a run by itself.
    """
    apart: Number = (b.depth // ROWS_AT_ONCE) & -ROWS_AT_ONCE if in_runs else 1
    whole = apart * ROWS_AT_ONCE if in_runs else b.depth & -ROWS_AT_ONCE
    together = loop(0, apart) if in_runs else loop(0, whole, ROWS_AT_ONCE)
    for steps, firsts in ((ROWS_AT_ONCE, together), (1, loop(whole, b.depth))):
        ahead = _RUN_PREFETCH if in_runs else b.depth_stride * (2 * steps)
        for k in firsts:
            scales = a._replace(first=a.first + ((k & -ROWS_AT_ONCE) * a.rows + k % ROWS_AT_ONCE))
            rows, prefetch = Matrix(b.at(0, k), b.depth_stride * apart), Prefetch(ahead, level)
            scales_apart = apart * a.rows if in_runs else 1
            _add_rows(scales, rows, sums, isa, size=(steps, b.lines), apart=scales_apart, prefetch=prefetch)


@subroutine
def _add_rows(
    a: Widened,
    b: Matrix,
    sums: Matrix,
    isa: Isa,
    *,
    size: tuple[int, Value],
    apart: Number,
    prefetch: Prefetch,
) -> None:
    (steps, columns), lanes = size, isa.lanes
    lines = [b.at(k) for k in range(steps)]

    def add(starts: list[Value], count: Value | None = None) -> None:
        weights = [[(line + start).load(lanes, count) for start in starts] for line in lines]
        for row in range(a.rows):
            slots = [sums.at(row, start) for start in starts]
            totals = [slot.load(lanes) for slot in slots]
            for k, vectors in enumerate(weights):
                scale = a.first[apart * k + row * ROWS_AT_ONCE].splat(lanes)
                totals = [fma(scale, weight, total) for weight, total in zip(vectors, totals, strict=True)]
            for slot, total in zip(slots, totals, strict=True):
                slot.store(total)

    turn = max(b.first.per_line, 2 * lanes)
    whole_turns, whole = columns & -turn, columns & -lanes
    for column in loop(0, whole_turns, turn):
        for line in lines:
            (line + (prefetch.distance + column)).prefetch(prefetch.level)
        for offset in range(0, turn, 2 * lanes):
            add([column + offset, column + offset + lanes])
    for column in loop(whole_turns, whole, lanes):
        add([column])
    with when(whole < columns):
        add([whole], columns - whole)
