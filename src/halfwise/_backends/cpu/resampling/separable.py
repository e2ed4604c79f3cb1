"""The kernel. It blends rows by whole vectors, but columns one by one unless channels are last.

So where the output has many more rows than the input, it blends the columns first.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..isa import Isa
from ..jit import (
    F32,
    I64,
    Pointer,
    Record,
    Scratch,
    Value,
    Variable,
    constant,
    fma,
    kernel,
    loop,
    minimum,
    when,
)
from ..lines.walk import Line, Step


class Variant(NamedTuple):
    dtype: torch.dtype
    channels_last: bool
    is_paired: bool  # whether a pixel is whole vectors of bfloat16, whose lanes may then be in any order
    columns_first: bool


class _Arguments(NamedTuple):
    x: int
    out: int
    row_starts: int
    row_sources: int
    row_weights: int
    column_starts: int
    column_sources: int
    column_weights: int
    height: int
    width: int
    new_height: int
    new_width: int
    channels: int  # in a pixel: 1, unless they are last
    rows: int  # of all planes of the output
    task_rows: int
    slots: int  # for rows whose columns are blended: a power of two, and at least what an output row spans


def _blended(
    job: Record, axis: str, line: Value, source: Callable[[Value], Value], lanes: int | None
) -> Value:
    """Σ weight · source(index), over one line of an axis's matrix."""
    total = Variable(constant(0.0, F32, lanes))
    for index, weight in _entries(job, axis, line):
        total.value = fma(source(index), weight, total.value)
    return total.value


def _entries(job: Record, axis: str, line: Value) -> Iterator[tuple[Value, Value]]:
    starts, sources = (Pointer(getattr(job, f"{axis}_{name}"), I64) for name in ("starts", "sources"))
    for entry in loop(starts[line], starts[line + 1]):
        yield sources[entry], Pointer(getattr(job, f"{axis}_weights"), F32)[entry]


@kernel(_Arguments)
def resample(job: Record, task: Value, scratch: Scratch, isa: Isa, variant: Variant) -> None:
    across, new_across = job.width * job.channels, job.new_width * job.channels
    x, tags = Pointer(job.x, variant.dtype), scratch.tags.to(I64)

    def steps(length: Value) -> Iterator[Step]:
        return Line.row(length, isa, variant.dtype if variant.is_paired else torch.float32).steps()

    def blend(axis: str, line: Value, step: Step, source: Callable[[Value], Pointer]) -> Value:
        def read(index: Value) -> Value:
            at = source(index)
            return step.kept(at) if at.kind is F32 else step.load(at)

        return _blended(job, axis, line, read, step.lanes.width)

    def blend_columns(to: Pointer) -> None:
        for column in loop(0, job.new_width):
            to[column] = _blended(job, "column", column, scratch.wide.__getitem__, None)

    def rows_first(top: Value, line: Value, out: Pointer) -> None:
        for step in steps(across):
            step.keep(scratch.wide, blend("row", line, step, lambda row: x + (top + row) * across))
        if variant.channels_last:
            for column in loop(0, job.new_width):
                for step in steps(job.channels):
                    pixel = blend("column", column, step, lambda index: scratch.wide + index * job.channels)
                    step.store(out + column * job.channels, pixel)
        else:
            blend_columns(scratch.blended)
            for step in steps(new_across):
                step.store(out, step.kept(scratch.blended))

    def columns_first(top: Value, line: Value, out: Pointer) -> None:
        for row, _ in _entries(job, "row", line):
            slot = row & (job.slots - 1)
            with when(tags[slot] != top + row):
                tags[slot] = top + row
                for step in steps(across):
                    step.keep(scratch.wide, step.load(x + (top + row) * across))
                blend_columns(scratch.blended + slot * new_across)
        for step in steps(new_across):
            step.store(
                out,
                blend("row", line, step, lambda row: scratch.blended + (row & (job.slots - 1)) * new_across),
            )

    for slot in loop(0, job.slots):
        tags[slot] = constant(-1)
    for row in loop(task * job.task_rows, minimum((task + 1) * job.task_rows, job.rows)):
        place = (
            row // job.new_height * job.height,
            row % job.new_height,
            Pointer(job.out, variant.dtype) + row * new_across,
        )
        (columns_first if variant.columns_first else rows_first)(*place)
