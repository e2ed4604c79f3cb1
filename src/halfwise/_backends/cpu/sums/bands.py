"""Sums over all the rows of a matrix, taken in bands so that threads can share them.

A band's size follows from the shape alone, and bands are added in order, so threads do not affect any sum.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...._sizes import ceil_div
from ..jit import F32, Kernel, Launch, Matrix, Pointer, Record, Schedule, Value, constant, loop, minimum, when

_MAX_BANDS = 64
# For each row of sums, which takes as much memory as two rows of halves.
_MIN_BAND_ROWS = 16
# Waking a thread takes about as long as adding this many elements.
_MIN_BAND_TERMS = 1 << 15


class Bands(NamedTuple):
    sums: int  # the address of each band's rows of float32, or 0 if no sum is wanted
    rows: int
    columns: int
    band_rows: int
    task_rows: int  # whole bands


@functools.lru_cache(maxsize=256)
def plan(
    kernel: Kernel, rows: int, columns: int, count: int, threads: int, *variant: Any
) -> tuple[Launch, int]:
    """For `count` sums of each column: a launch that takes `Bands.sums` last, and how many bands it has."""
    band_rows = max(_MIN_BAND_ROWS * count, _MIN_BAND_TERMS // (count * columns), ceil_div(rows, _MAX_BANDS))
    bands = ceil_div(rows, band_rows)
    # One stretch of rows a thread, as in the products on either side, so they stay in that core's cache.
    task_rows = ceil_div(bands, threads) * band_rows
    tasks = ceil_div(rows, task_rows)
    return kernel.bind(Schedule(tasks, tasks), (rows, columns, band_rows, task_rows), *variant), bands


def each_row(job: Record, task: Value, count: int) -> Iterator[tuple[Value, Matrix]]:
    """A loop over a task's rows, each with its band's sums, which start at zero."""
    for first in loop(task * job.task_rows, minimum((task + 1) * job.task_rows, job.rows), job.band_rows):
        sums = Matrix(Pointer(job.sums, F32), job.columns).corner(first // job.band_rows * count)
        with when(job.sums != 0):
            for column in loop(0, job.columns * count):
                sums.first[column] = constant(0.0, F32)
        for row in loop(first, minimum(first + job.band_rows, job.rows)):
            yield row, sums


def totals(sums: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
    """Each sum over all bands. NumPy adds them in order, where PyTorch's order can follow the threads."""
    with np.errstate(all="ignore"):  # gradients overflow routinely under a loss scaler
        return [total.to(dtype, copy=True) for total in torch.from_numpy(sums.numpy().sum(0))]
