"""An activation's backward and the bias gradient before it, in one pass."""

from typing import NamedTuple

import torch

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
    either,
    kernel,
    load_floats,
    loop,
    minimum,
    store_floats,
)
from .storage import address, extent

# A task's sums stay in the L1 cache. Its width is a multiple of a cache line, which no two tasks share.
_MAX_TASK_COLUMNS = 2048
_HALVES_PER_LINE = 32
# Waking a thread takes about as long as this many elements.
_ELEMENTS_PER_THREAD = 1 << 14


class _Arguments(NamedTuple):
    grad: int
    kept: int
    out: int
    column_sums: int
    rows: int
    columns: int
    task_columns: int


@kernel(_Arguments)
def slope_and_sum(
    job: Record, task: Value, scratch: Pointer, isa: Isa, dtype: torch.dtype, activation: str
) -> None:
    """A task takes some columns through every row, so the order of a sum does not depend on the threads."""
    first = task * job.task_columns
    columns = minimum(job.columns - first, job.task_columns)
    grad, kept, out, column_sums = (
        Pointer(at, I16) + first for at in (job.grad, job.kept, job.out, job.column_sums)
    )
    sums = scratch.to(F32)
    for column in loop(0, columns, isa.lanes):
        (sums + column).store(constant(0.0, F32, isa.lanes))
    for row in loop(0, job.rows):
        for column in loop(0, columns, isa.lanes):
            index = row * job.columns + column
            for whole in either(column + isa.lanes <= columns):
                count = None if whole else columns - column
                upstream, at = (load_floats(source + index, dtype, isa, count) for source in (grad, kept))
                result = times_slope(activation, upstream, at)
                store_floats(out + index, result, dtype, isa, count)
                (sums + column).store((sums + column).load(isa.lanes) + result)
    for column in loop(0, columns, isa.lanes):
        store_floats(column_sums + column, (sums + column).load(isa.lanes), dtype, isa, columns - column)


def activation_backward(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    """Of half CPU tensors of one shape and dtype, not empty."""
    for tensor in (grad, kept):
        address(tensor, 2 * extent(tensor.shape, tensor.stride()))
    grad, kept = grad.contiguous(), kept.contiguous()
    columns = grad.shape[-1]
    out, column_sums = torch.empty_like(grad), grad.new_empty(columns)
    workers = max(1, min(torch.get_num_threads(), grad.numel() // _ELEMENTS_PER_THREAD))
    task_columns = min(-(-columns // (workers * _HALVES_PER_LINE)) * _HALVES_PER_LINE, _MAX_TASK_COLUMNS)
    tasks = -(-columns // task_columns)
    addresses = (tensor.data_ptr() for tensor in (grad, kept, out, column_sums))
    slope_and_sum(isas.current(), grad.dtype, activation).launch(
        Schedule(tasks, min(workers, tasks), 4 * task_columns),
        (*addresses, grad.numel() // columns, columns, task_columns),
    )
    return [out, column_sums]
