"""Products of a few vectors' worth of rows, as in batched decoding, with B contiguous along K.

The blocked product would transpose B, which with so few rows takes a quarter of the time. Here A's rows lie
across the lanes, so it is the small A that is transposed. B is read once, in place: each turn of the inner
loop widens the values that the next turn broadcasts.
"""

from ...._sizes import round_up
from ..isa import Isa
from ..jit import (
    F32,
    Matrix,
    Pointer,
    Record,
    Scratch,
    Value,
    Variable,
    clear,
    constant,
    fma,
    keep_loads_apart,
    kernel,
    loop,
    minimum,
    select,
    stack_array,
    subroutine,
    when,
)
from .arguments import Call, Geometry, Partition, Variant
from .pack import RUN, Block, pack_columns, padded
from .skinny import blocks

# Of a block of K. With 32 rows, A then takes 128 KiB of the L2 cache.
DEPTH = 1024


def tile_width(rows: int, isa: Isa) -> int:
    """Lines of B in the register tile, which is as high as `rows`."""
    return isa.tile_rows * isa.tile_vectors * isa.lanes // round_up(rows, isa.lanes)


@kernel(Call, Geometry, Partition)
def streamed(job: Record, number: Value, scratch: Scratch, isa: Isa, variant: Variant, rows: int) -> None:
    """out = activation(alpha · scale · A B + beta · addend), for at most `rows`, which are whole vectors."""
    for a, b, sums in blocks(job, number, scratch, rows, variant, isa):
        pack_columns(a, scratch.widened, rows, isa)
        clear(scratch.widened + a.depth * rows, (padded(a.depth) - a.depth) * rows, isa.lanes)
        for column in loop(0, b.lines, tile_width(rows, isa)):
            lines = b._replace(first=b.at(column), lines=b.lines - column)
            _add_tile(scratch.widened, lines, sums.corner(0, column), isa, rows=rows)


@subroutine
def _add_tile(a: Pointer, b: Block, sums: Matrix, isa: Isa, *, rows: int) -> None:
    width, lanes = tile_width(rows, isa), isa.lanes
    lines = [b.at(minimum(b.lines - 1, line)) for line in range(width)]
    tile = [[Variable(constant(0.0, F32, lanes)) for _ in range(0, rows, lanes)] for _ in lines]
    # Of each line, the run in use, the next, and a last one that ends in zeros. At the end, the tile.
    wide, whole = stack_array(F32, width * max(3 * RUN, rows)), b.depth & -RUN

    def step(k: Value, weights: list[Value]) -> None:
        vectors = [(a + (k * rows + first)).load(lanes) for first in range(0, rows, lanes)]
        pairs = [(line, row) for line in range(width) for row in range(len(vectors))]
        # The shorter side stays in registers.
        for line, row in pairs if len(vectors) <= width else sorted(pairs, key=lambda pair: pair[1]):
            tile[line][row].value = fma(weights[line].splat(lanes), vectors[row], tile[line][row].value)

    def run_at(k: Value) -> Pointer:
        return wide + select(k < whole, k & RUN, 2 * RUN) * width

    def widen(k: Value, count: Value | None = None) -> None:
        for line, start in enumerate(lines):
            (run_at(k) + line * RUN).store((start + k).load(RUN, count))

    with when(whole < b.depth):
        widen(whole, b.depth - whole)
    with when(whole > 0):
        widen(constant(0))
    for k in loop(0, b.depth, RUN):
        with when(k + RUN < whole):
            widen(k + RUN)
        with when(k % b.first.per_line == 0):
            for start in lines:  # the next tile's
                (start + (b.line_stride * width + k)).prefetch(level=2)
        for offset in range(RUN):
            keep_loads_apart()
            step(k + offset, [run_at(k)[line * RUN + offset] for line in range(width)])

    for line, totals in enumerate(tile):
        for vector, total in enumerate(totals):
            (wide + (line * rows + vector * lanes)).store(total.value)
    for row in loop(0, rows):
        for line in range(width):
            sums.at(row, line).store(sums.at(row, line).load() + wide[row + line * rows])
