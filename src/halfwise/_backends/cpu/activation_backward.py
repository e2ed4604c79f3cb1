"""An activation's backward and the bias gradient before it, in one pass."""

from typing import NamedTuple

import torch

from ..._sizes import ceil_div
from ..operands import address
from . import isa as isas
from .activations import times_slope
from .isa import Isa
from .jit import (
    F32,
    I16,
    Pointer,
    Record,
    Schedule,
    Value,
    constant,
    kernel,
    loop,
    minimum,
    narrow,
    select,
    vectors,
    widen,
)

# Rows are summed in bands, whose size follows from the shape alone, so threads do not affect any sum.
_MAX_BANDS = 32
_MIN_BAND_ROWS = 16
# Waking a thread takes about as long as this many elements.
_MIN_BAND_ELEMENTS = 1 << 15


class _Arguments(NamedTuple):
    grad: int
    kept: int
    out: int
    sums: int  # a row of float32 for each band
    rows: int
    columns: int
    band_rows: int
    task_rows: int  # whole bands


@kernel(_Arguments)
def slope_and_sum(
    job: Record, task: Value, scratch: Pointer, isa: Isa, dtype: torch.dtype, activation: str
) -> None:
    grad, kept, out = (Pointer(at, I16) for at in (job.grad, job.kept, job.out))
    step = 2 * isa.lanes  # a whole register of halves

    def add(sums: Pointer, row: Value, column: Value, count: Value | None) -> None:
        index = row * job.columns + column
        upstream, at = (grad + index).load(step, count), widen((kept + index).load(step, count), dtype, isa)
        if activation == "relu":  # it passes bits on, and has nothing to round
            rounded = select(at <= 0.0, 0, upstream)
            result = widen(rounded, dtype, isa)
        else:
            result = times_slope(activation, widen(upstream, dtype, isa), at)
            rounded = narrow(result, dtype, isa)
        (out + index).store(rounded, count)
        (sums + column).store((sums + column).load(step, count) + result, count)

    for first in loop(task * job.task_rows, minimum((task + 1) * job.task_rows, job.rows), job.band_rows):
        sums = Pointer(job.sums, F32) + first // job.band_rows * job.columns
        for column in loop(0, job.columns):
            sums[column] = constant(0.0, F32)
        for row in loop(first, minimum(first + job.band_rows, job.rows)):
            for column, count in vectors(job.columns, step):
                add(sums, row, column, count)


def activation_backward(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    """Of checked half CPU tensors of one shape and dtype, not empty."""
    grad, kept = grad.contiguous(), kept.contiguous()
    columns = grad.shape[-1]
    rows = grad.numel() // columns
    band_rows = max(_MIN_BAND_ROWS, _MIN_BAND_ELEMENTS // columns, ceil_div(rows, _MAX_BANDS))
    bands = ceil_div(rows, band_rows)
    # One stretch of rows a thread, as in the products on either side, so they stay in that core's cache.
    task_rows = ceil_div(bands, torch.get_num_threads()) * band_rows
    tasks = ceil_div(rows, task_rows)
    out, sums = grad.new_empty(grad.shape), grad.new_empty(bands, columns, dtype=torch.float32)
    addresses = map(address, (grad, kept, out, sums))
    slope_and_sum(isas.current(), grad.dtype, activation).launch(
        Schedule(tasks, workers=tasks), (*addresses, rows, columns, band_rows, task_rows)
    )
    return [out, sums.sum(0).to(grad.dtype)]
