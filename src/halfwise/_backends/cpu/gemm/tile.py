"""The register tile of the blocked product, where nearly all of its time goes."""

from ..isa import Isa
from ..jit import F32, Pointer, Value, Variable, constant, either, fma, loop, subroutine
from .arguments import Order
from .pack import RUN


@subroutine
def multiply_tiles(
    a_panel: Pointer,
    b_panels: Pointer,
    columns: Value,
    depth: Value,
    sums: Pointer,
    accumulate: Value,
    rows: int,
    a_order: Order,
    isa: Isa,
) -> None:
    """`rows` rows of one panel of A times every panel of a block of B, stored in or added to `sums`."""
    whole = depth & -RUN
    a_row, a_step = (RUN, 1) if a_order is Order.ALONG_DEPTH else (1, isa.tile_rows)
    vectors = range(0, isa.tile_columns, isa.lanes)

    def step(tile: list[list[Variable]], a: Pointer, b: Pointer) -> None:
        b_vectors = [(b + offset).load(isa.lanes) for offset in vectors]
        for row, totals in enumerate(tile):
            a_value = a[row * a_row].splat(isa.lanes)
            for total, b_vector in zip(totals, b_vectors, strict=True):
                total.value = fma(a_value, b_vector, total.value)

    for column in loop(0, columns, isa.tile_columns):
        b_panel = b_panels + column * ((depth + (RUN - 1)) & -RUN)
        tile = [[Variable(constant(0.0, F32, isa.lanes)) for _ in vectors] for _ in range(rows)]
        for row in range(rows):
            for offset in range(0, isa.tile_columns, 16):
                (sums + (column + row * isa.block_columns + offset)).prefetch()
        for k in loop(0, whole, RUN):
            a, b = a_panel + k * isa.tile_rows, b_panel + k * isa.tile_columns
            for i in range(RUN):
                step(tile, a + i * a_step, b + i * isa.tile_columns)
        for k in loop(whole, depth):
            step(
                tile, a_panel + (whole * isa.tile_rows + (k - whole) * a_step), b_panel + k * isa.tile_columns
            )
        for adding in either(accumulate):
            for row, totals in enumerate(tile):
                for offset, total in zip(vectors, totals, strict=True):
                    slot = sums + (column + row * isa.block_columns + offset)
                    slot.store(total.value + slot.load(isa.lanes) if adding else total.value)
