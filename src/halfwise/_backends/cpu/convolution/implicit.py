"""Convolution as a blocked product whose operands are gathered, a block at a time, as they are packed.

The loops, panels and register tile are those of `gemm`. Layouts are told apart at run time, once for each
block, so that one compiled kernel serves every convolution and both of its gradients.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ...._sizes import ceil_div, even_block
from ..gemm import blocked
from ..gemm.arguments import Rectangle
from ..gemm.pack import Block, pack_a, pack_b, padded
from ..gemm.partition import task_size, worker_count
from ..isa import Isa
from ..jit import (
    Matrix,
    Pointer,
    Record,
    Schedule,
    Scratch,
    Value,
    either,
    kernel,
    loop,
    minimum,
    select,
    when,
)
from .epilogue import finish
from .gather import PITCH_MULTIPLE, gather
from .operand import Call, Group, group_of, place_of, plain_offset
from .shapes import Target

# Gathering and packing a value takes about the time of this many multiply-adds.
_COST_OF_A_READ = 12


class Product(NamedTuple):
    """For each group, A is rows × depth and B is depth × columns. A task is a rectangle of one group."""

    rows: int
    columns: int
    depth: int
    a_sums_pixels: int  # whether K counts the operand's pixels, or else its window positions
    b_sums_pixels: int
    task_rows: int
    task_columns: int
    block_depth: int


def cut(
    groups: int, rows: int, columns: int, depth: int, sums_pixels: tuple[bool, bool], target: Target
) -> tuple[Product, Schedule]:
    """Cut the product into tasks. K is never cut between them, so threads affect no sum."""
    isa = target.isa
    work = groups * depth * max(rows, isa.tile_rows) * max(columns, isa.tile_columns)
    workers = worker_count(work, target.threads)
    task_rows, task_columns = task_size(groups, rows, columns, workers, isa, _COST_OF_A_READ)
    product = Product(rows, columns, depth, *sums_pixels, task_rows, task_columns, block_depth(depth, isa))
    tasks = groups * ceil_div(rows, task_rows) * ceil_div(columns, task_columns)
    return product, Schedule(tasks, min(workers, tasks), scratch_for(product, target))


def block_depth(depth: int, isa: Isa) -> int:
    return even_block(depth, isa.depth, PITCH_MULTIPLE)


def scratch_for(p: Product, target: Target) -> dict[str, int]:
    """What `gemm` needs, and room for a gathered block either way round, with its rows at `_pitch`."""
    isa = target.isa
    scratch = blocked.scratch_for(p.depth, p.task_rows, p.task_columns, p.block_depth, isa)
    scratch["sums"] += isa.lanes  # the epilogue may read a vector past them
    elements = (isa.block_columns + 2 * PITCH_MULTIPLE) * (isa.depth + 2 * PITCH_MULTIPLE)
    return scratch | {"gathered": elements * target.dtype.itemsize // 4}


def _pitch(length: Value) -> Value:
    """An odd number of cache lines, so that rows spread over the cache's sets."""
    return padded(length, PITCH_MULTIPLE) | PITCH_MULTIPLE


class _Side(NamedTuple):
    """A or B, in generated code. Its lines are rows of A or columns of B."""

    group: Group
    sums_pixels: Value

    @property
    def is_along_depth(self) -> Value:
        return self.group.described.channels_inner != self.sums_pixels

    def block(
        self, line: Value, lines: Value, k: Value, depth: Value, room: Pointer, isa: Isa
    ) -> Iterator[Block]:
        """A branch for each way that the block may lie. It is in the tensor, or else gathered in `room`."""
        (d, start), summed = self.group, self.sums_pixels != 0
        pairs = zip((k, depth, line, lines), (line, lines, k, depth), strict=True)
        part = Rectangle(*(select(summed, *pair) for pair in pairs))  # pixels by window positions
        place = place_of(d, part.top)
        in_tensor = (d.is_matrix != 0) & (place[3] + part.height <= d.pixels3)
        pitch = _pitch(select(self.is_along_depth, depth, lines))
        with when(in_tensor == 0):
            gather(self.group, d.channels, part, Matrix(room, pitch), isa)
        corner = start + (plain_offset(d, place) + part.left * d.channel_stride)
        first = Pointer(select(in_tensor, Value(corner.llvm), Value(room.llvm)).llvm, start.kind)
        stride = select(in_tensor, select(d.channels_inner != 0, d.stride3, d.channel_stride), pitch)
        for along in either(self.is_along_depth):
            yield Block(first, stride, 1, lines, depth) if along else Block(first, 1, stride, lines, depth)


class _Gathered(NamedTuple):
    """A task's operands, as `blocked.strips` takes them."""

    a: _Side
    b: _Side
    task: Rectangle
    room: Pointer
    isa: Isa

    def pack_a(self, k: Value, depth: Value, panels: Pointer) -> None:
        task, isa = self.task, self.isa
        most = isa.block_columns // isa.tile_rows * isa.tile_rows
        for row in loop(0, task.height, most):
            for block in self.a.block(
                task.top + row, minimum(task.height - row, most), k, depth, self.room, isa
            ):
                pack_a(block, panels + row * padded(depth), isa)

    def pack_b(self, k: Value, depth: Value, column: Value, columns: Value, panels: Pointer) -> None:
        for block in self.b.block(self.task.left + column, columns, k, depth, self.room, self.isa):
            pack_b(block, panels, self.isa)

    def a_is_along_depth(self) -> Iterable[bool]:
        return either(self.a.is_along_depth)


def strips(
    job: Record, group: Value, task: Rectangle, scratch: Scratch, dtype: torch.dtype, isa: Isa
) -> Iterator[tuple[Rectangle, Matrix]]:
    """A loop over a rectangle's finished sums, a strip at a time."""
    a, b = (_Side(group_of(job, name, group, dtype), getattr(job, f"{name}_sums_pixels")) for name in "ab")
    operands = _Gathered(a, b, task, scratch.gathered, isa)
    for strip, sums in blocked.strips(job, operands, task.height, task.width, scratch, isa):
        yield strip._replace(top=task.top + strip.top, left=task.left + strip.left), sums


@kernel(Call, Product)
def implicit(job: Record, number: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype) -> None:
    """For each group, out = A B + bias."""
    across = (job.columns + job.task_columns - 1) // job.task_columns
    down = (job.rows + job.task_rows - 1) // job.task_rows
    group = number // across // down
    top, left = number // across % down * job.task_rows, number % across * job.task_columns
    height, width = minimum(job.rows - top, job.task_rows), minimum(job.columns - left, job.task_columns)
    for strip, sums in strips(job, group, Rectangle(top, height, left, width), scratch, dtype, isa):
        finish(job, group, group_of(job, "out", group, dtype), strip, sums, isa)
