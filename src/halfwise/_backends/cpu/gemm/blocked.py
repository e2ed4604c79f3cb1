"""The blocked product, for all but a few rows.

Each task owns a rectangle of the output and packs its own operands, so threads never wait for each other.
For each block of K it packs its rows of A, and then B a block at a time. That block stays in the L2 cache
while every panel of A passes over it. Sums wait in float32 for the last block of K.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from ...._sizes import ceil_div
from ..isa import Isa
from ..jit import (
    Matrix,
    Pointer,
    Record,
    Scratch,
    Value,
    constant,
    kernel,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from .arguments import Call, Geometry, Order, Partition, Rectangle, Task, Variant, tasks
from .epilogue import finish
from .pack import pack_a, pack_b, padded
from .tile import Panels, Upcoming, multiply_strip, packed_strip, tile_heights


class Operands(Protocol):
    """Where a task's A and B come from. Rows and columns count from the corner of its rectangle."""

    def pack_a(self, k: Value, depth: Value, panels: Pointer) -> None: ...

    def pack_b(
        self, k: Value, depth: Value, column: Value, columns: Value, panels: Pointer
    ) -> Upcoming | None:
        """Returns what to prefetch meanwhile."""

    def a_is_along_depth(self) -> Iterable[bool]:
        """One answer, or a branch for each."""


def scratch_for(depth: int, rows: int, columns: int, block_depth: int, isa: Isa) -> dict[str, int]:
    """The buffers for a task of `rows` × `columns`. With one block of K, one strip of sums is enough."""
    sum_rows = isa.tile_rows if depth <= block_depth else rows * ceil_div(columns, isa.block_columns)
    return {
        "packed_b": isa.block_columns * block_depth,
        "packed_a": rows * block_depth,
        "sums": sum_rows * isa.block_columns,
    }


def strips(
    job: Record, operands: Operands, height: Value, width: Value, scratch: Scratch, isa: Isa
) -> Iterator[tuple[Rectangle, Matrix]]:
    """The loops of the product. Their body gets each strip of the rectangle, with its finished sums."""
    for k in loop(0, job.depth, job.block_depth):
        depth = minimum(job.depth - k, job.block_depth)
        operands.pack_a(k, depth, scratch.packed_a)
        for column in loop(0, width, isa.block_columns):
            columns = minimum(width - column, isa.block_columns)
            upcoming = operands.pack_b(k, depth, column, columns, scratch.packed_b)
            panels = (columns + (isa.tile_columns - 1)) // isa.tile_columns
            for row in loop(0, height, isa.tile_rows):
                rows = minimum(height - row, isa.tile_rows)
                place = select(
                    job.depth > job.block_depth, column * job.task_rows + row * isa.block_columns, 0
                )
                sums, later = (
                    Matrix(scratch.sums + place, isa.block_columns),
                    (height - row - 1) // isa.tile_rows,
                )
                for is_along_depth in operands.a_is_along_depth():
                    for tile_rows in tile_heights(rows, isa):
                        multiply_strip(
                            packed_strip(scratch.packed_a + row * padded(depth), is_along_depth, isa),
                            Panels(scratch.packed_b, depth),
                            sums,
                            isa,
                            rows=tile_rows,
                            columns=columns,
                            depth=depth,
                            accumulate=k > 0,
                            prefetch_sums=True,
                            upcoming=upcoming and upcoming._replace(later_tiles=later * panels),
                        )
                with when(k + depth == job.depth):
                    yield Rectangle(row, rows, column, columns), sums


class _Matrices(NamedTuple):
    task: Task
    isa: Isa

    def pack_a(self, k: Value, depth: Value, panels: Pointer) -> None:
        pack_a(self.task.a_block(k, depth), panels, self.isa)

    def pack_b(self, k: Value, depth: Value, column: Value, columns: Value, panels: Pointer) -> Upcoming:
        task, job, width = self.task, self.task.job, self.isa.block_columns
        pack_b(task.b_block(k, depth, column, columns), panels, self.isa)
        wraps = column + width >= task.columns
        k, column = select(wraps, k + job.block_depth, k), select(wraps, 0, column + width)
        depth, columns = minimum(job.depth - k, job.block_depth), minimum(task.columns - column, width)
        block = task.b_block(k, depth, column, columns)
        if block.is_along_depth:
            return Upcoming(block.first, job.b_column, maximum(depth, 1), select(depth > 0, columns, 0))
        return Upcoming(block.first, job.b_depth, columns, depth if block.is_across_depth else constant(0))

    def a_is_along_depth(self) -> Iterable[bool]:
        return [self.task.variant.a_order is Order.ALONG_DEPTH]


@kernel(Call, Geometry, Partition)
def blocked(job: Record, number: Value, scratch: Scratch, isa: Isa, variant: Variant) -> None:
    """out = activation(alpha · scale · A B + beta · addend)"""
    for task in tasks(job, number, variant):
        for strip, sums in strips(job, _Matrices(task, isa), task.rows, task.columns, scratch, isa):
            finish(task, strip, sums, isa)
