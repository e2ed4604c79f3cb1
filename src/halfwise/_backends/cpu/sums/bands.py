"""Sums over all the rows of a matrix, taken in bands so that threads can share them.

A band's size follows from the shape alone, as does the order of adding bands, so threads affect no sum.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...._internals.tensors import empty_on_cpu
from ...._sizes import ceil_div
from ...strides import Sizes, contiguous_layout
from ..jit import F32, Kernel, Launch, Matrix, Pointer, Record, Schedule, Value, constant, loop, minimum, when
from ..lines import reductions
from ..lines.walk import Shape

_MAX_BANDS = 64
# For each row of sums, which takes as much memory as two rows of halves.
_MIN_BAND_ROWS = 16
# Waking a thread takes about as long as adding this many elements.
_MIN_BAND_TERMS = 1 << 15


class Bands(NamedTuple):
    sums: int  # the address of sums × bands × columns in float32, or 0 if no sum is wanted
    rows: int
    columns: int
    bands: int
    band_rows: int
    task_rows: int  # whole bands


@functools.lru_cache(maxsize=256)
def plan(
    kernel: Kernel,
    rows: int,
    columns: int,
    count: int,
    threads: int,
    *variant: Any,
    scratch: tuple[tuple[str, int], ...] = (),
) -> tuple[Launch, int]:
    """For `count` sums of each column: a launch that takes `Bands.sums` last, and how many bands it has."""
    band_rows = max(_MIN_BAND_ROWS * count, _MIN_BAND_TERMS // (count * columns), ceil_div(rows, _MAX_BANDS))
    bands = ceil_div(rows, band_rows)
    # One stretch of rows a thread, as in the products on either side, so they stay in that core's cache.
    task_rows = ceil_div(bands, threads) * band_rows
    tasks = ceil_div(rows, task_rows)
    return kernel.bind(
        Schedule(tasks, tasks, dict(scratch)), (rows, columns, bands, band_rows, task_rows), *variant
    ), bands


def each_row(job: Record, task: Value, count: int) -> Iterator[tuple[Value, Matrix]]:
    """A loop over a task's rows, each with its band's sums, which start at zero."""
    for first in loop(task * job.task_rows, minimum((task + 1) * job.task_rows, job.rows), job.band_rows):
        sums = Matrix(Pointer(job.sums, F32) + first // job.band_rows * job.columns, job.bands * job.columns)
        with when(job.sums != 0):
            for number in range(count):
                for column in loop(0, job.columns):
                    sums.at(number)[column] = constant(0.0, F32)
        for row in loop(first, minimum(first + job.band_rows, job.rows)):
            yield row, sums


def new_sums(count: int, bands: int, columns: int) -> torch.Tensor:
    return empty_on_cpu((count, bands, columns), (bands * columns, columns, 1), torch.float32)


def total(sums: torch.Tensor, number: int, shape: Sizes, dtype: torch.dtype) -> torch.Tensor:
    """One of the sums, over all bands."""
    _, bands, columns = sums.shape
    first, out = (
        sums.data_ptr() + number * bands * columns * sums.itemsize,
        empty_on_cpu(*contiguous_layout(shape), dtype),
    )
    return reductions.sums(first, Shape(1, bands, columns), out)
