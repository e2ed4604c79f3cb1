"""The products inside attention: the blocked product's register tile, on operands that are in the cache."""

from typing import NamedTuple

import torch

from ..gemm.pack import RUN, pack_across, pack_runs, pack_transposing, padded
from ..gemm.tile import multiply_step, new_tile, store_tile
from ..isa import Isa
from ..jit import F32, Pointer, Value, constant, loop, subroutine

# Keys in a block, at most: a multiple of every tile's height and width. At a head width of 64, the packed
# keys and values take 96 KiB of the L2 cache, and a strip of scores under 10 KiB of the L1.
BLOCK_KEYS = 192
# From one query's scores to the next's: an odd number of cache lines, so that a column fills every set.
SCORES_STRIDE = BLOCK_KEYS + 16


class Steps(NamedTuple):
    """Through the left operand, in floats: to the next row, the next step of K, and the next run of K."""

    row: int
    depth: int
    run: int


BY_QUERY = Steps(SCORES_STRIDE, 1, RUN)
BY_KEY = Steps(1, SCORES_STRIDE, RUN * SCORES_STRIDE)


def packed_steps(isa: Isa) -> Steps:
    return Steps(RUN, 1, RUN * isa.tile_rows)


class Rows(NamedTuple):
    """Some rows of a head, in half, which can be packed for either side of a product."""

    first: Pointer
    stride: Value
    rows: Value
    width: Value
    dtype: torch.dtype

    def pack_left(self, to: Pointer, isa: Isa) -> None:
        """The strip that starts at row r is then at r × padded(width)."""
        block = (self.first, self.stride, constant(1), self.rows, self.width)
        pack_runs(*block, to, isa.tile_rows, RUN, True, self.dtype, isa)

    def pack_right(self, to: Pointer, isa: Isa) -> None:
        block = (self.first, constant(1), self.stride, self.width, self.rows)
        pack_across(*block, to, isa.tile_columns, True, self.dtype, isa)

    def pack_right_transposed(self, to: Pointer, isa: Isa) -> None:
        block = (self.first, self.stride, self.rows, self.width)
        pack_transposing(*block, to, isa.tile_columns, self.dtype, isa)


def carve(scratch: Pointer, width: Value, *layout: tuple[Value | int, int]) -> list[Pointer]:
    """Buffers one after another, each of so many rows of the padded head `width` plus so many of scores."""
    buffers = [scratch.to(F32)]
    for wide_rows, score_rows in layout:
        buffers.append(buffers[-1] + (width * wide_rows + SCORES_STRIDE * score_rows))
    return buffers


@subroutine
def multiply_strip(
    left: Pointer,
    right: Pointer,
    packed_depth: Value,
    depth: Value,
    columns: Value,
    sums: Pointer,
    sums_stride: Value,
    accumulate: Value,
    steps: Steps,
    isa: Isa,
) -> None:
    """A tile's height of `left`, times the first `depth` of the `packed_depth` rows of `right`."""
    whole = depth & -RUN
    for column in loop(0, columns, isa.tile_columns):
        panel = right + column * padded(packed_depth)
        tile = new_tile(isa.tile_rows, isa)
        for turn in loop(0, depth // RUN):
            a, b = left + turn * steps.run, panel + turn * (RUN * isa.tile_columns)
            for i in range(RUN):
                multiply_step(tile, a + i * steps.depth, steps.row, b + i * isa.tile_columns, isa)
        for k in loop(whole, depth):
            a = left + (depth // RUN * steps.run + (k - whole) * steps.depth)
            multiply_step(tile, a, steps.row, panel + k * isa.tile_columns, isa)
        store_tile(tile, sums + column, sums_stride, accumulate, isa)
