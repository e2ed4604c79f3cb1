"""What the product kernels are told.

For each matrix, out = activation(alpha · scale · A B + beta · addend).
The scale multiplies element by element.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..jit import Number, Pointer, Record, Value, as_factor, loop, minimum
from .pack import Block


class Call(NamedTuple):
    """What may differ between calls with one plan."""

    a: int
    b: int
    out: int
    addend: int  # 0 if there is none, and then nothing is read
    scale: int  # read only if the variant has one
    unactivated: int  # 0, or where to also write the result before its activation, laid out as `out`
    alpha: float
    beta: float


class Geometry(NamedTuple):
    """Sizes, and strides in elements. A is rows × depth and B is depth × columns. A batch has two levels."""

    outer_batches: int
    inner_batches: int
    rows: int
    columns: int
    depth: int
    a_outer: int
    a_inner: int
    a_row: int
    a_depth: int
    b_outer: int
    b_inner: int
    b_depth: int
    b_column: int
    out_outer: int
    out_inner: int
    out_row: int
    out_column: int
    addend_outer: int
    addend_inner: int
    addend_row: int
    addend_column: int
    scale_outer: int
    scale_inner: int
    scale_row: int
    scale_column: int

    @property
    def batches(self) -> int:
        return self.outer_batches * self.inner_batches

    def as_computed(self, transposed: bool) -> "Geometry":
        """As a kernel takes it. One column counts as contiguous, whatever its stride."""
        g = self.transposed() if transposed else self
        return g._replace(out_column=1, addend_column=1, scale_column=0) if g.columns == 1 else g

    def transposed(self) -> "Geometry":
        """The same product as outᵀ = Bᵀ Aᵀ."""
        return Geometry(
            *(self.outer_batches, self.inner_batches, self.columns, self.rows, self.depth),
            *(self.b_outer, self.b_inner, self.b_column, self.b_depth),
            *(self.a_outer, self.a_inner, self.a_depth, self.a_row),
            *(self.out_outer, self.out_inner, self.out_column, self.out_row),
            *(self.addend_outer, self.addend_inner, self.addend_column, self.addend_row),
            *(self.scale_outer, self.scale_inner, self.scale_column, self.scale_row),
        )


class Partition(NamedTuple):
    """How the work is cut into tasks. Only the shape decides a cut of K, so threads affect no sum."""

    task_batches: int
    task_rows: int
    task_columns: int
    row_tasks: int
    column_tasks: int
    block_depth: int


class Order(enum.Enum):
    """Which way an operand's neighbours in memory lie."""

    ALONG_DEPTH = "along K"
    ACROSS_DEPTH = "across K"
    STRIDED = "neither"


class Variant(NamedTuple):
    """What a kernel is compiled for. Each operand has its own storage type, and the addend the output's."""

    a: torch.dtype
    b: torch.dtype
    out: torch.dtype
    a_order: Order
    b_order: Order
    activation: str = "none"
    scale: torch.dtype | None = None


class Rectangle(NamedTuple):
    top: Value
    height: Value
    left: Value
    width: Value


class Task(NamedTuple):
    """A rectangle of one output matrix, in generated code. The pointers are at its first row and column."""

    job: Record
    variant: Variant
    a: Pointer
    b: Pointer
    out: Pointer
    addend: Pointer
    scale: Pointer
    rows: Value
    columns: Value

    def a_block(self, k: Value, depth: Value) -> Block:
        strides = _known(self.variant.a_order, self.job.a_row, self.job.a_depth)
        return Block(self.a + k * self.job.a_depth, *strides, self.rows, depth)

    def b_block(self, k: Value, depth: Value, column: Number, columns: Value) -> Block:
        strides = _known(self.variant.b_order, self.job.b_column, self.job.b_depth)
        return Block(self.b + (k * self.job.b_depth + column * self.job.b_column), *strides, columns, depth)


def _known(order: Order, line_stride: Value, depth_stride: Value) -> tuple[Number, Number]:
    return (
        1 if order is Order.ACROSS_DEPTH else line_stride,
        1 if order is Order.ALONG_DEPTH else depth_stride,
    )


def tasks(job: Record, number: Value, variant: Variant) -> Iterator[Task]:
    """A loop over the rectangles of task `number`: one for each of its matrices."""
    column = number % job.column_tasks * job.task_columns
    row = number // job.column_tasks % job.row_tasks * job.task_rows
    first = number // job.column_tasks // job.row_tasks * job.task_batches
    dtypes = {
        "a": as_factor(variant.a)[0],
        "b": as_factor(variant.b)[0],
        "out": variant.out,
        "addend": variant.out,
    }
    dtypes["scale"] = variant.scale or variant.out
    for batch in loop(first, minimum(first + job.task_batches, job.outer_batches * job.inner_batches)):
        outer, inner = batch // job.inner_batches, batch % job.inner_batches
        a, b, out, addend, scale = (
            Pointer(getattr(job, name), dtype)
            + (outer * getattr(job, f"{name}_outer") + inner * getattr(job, f"{name}_inner"))
            for name, dtype in dtypes.items()
        )
        yield Task(
            job,
            variant,
            a=a + row * job.a_row,
            b=b + column * job.b_column,
            out=out + (row * job.out_row + column * job.out_column),
            addend=addend + (row * job.addend_row + column * job.addend_column),
            scale=scale + (row * job.scale_row + column * job.scale_column),
            rows=minimum(job.rows - row, job.task_rows),
            columns=minimum(job.columns - column, job.task_columns),
        )
