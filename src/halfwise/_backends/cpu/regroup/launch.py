"""Running a regroup. What follows from the plan, dtypes, shapes and strides is worked out once."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...._formats import FLOAT32_AND_HALF
from ...._regroup_plan.plan import CACHE_SIZE, Plan
from ...._sizes import ceil_div
from ...operands import address
from ...strides import extent
from .. import isa
from ..jit import CACHE_LINE, Schedule
from ..pages import prefer_huge_pages
from .arguments import RUN_FIELDS, Partition, Variant, runs_and_terms
from .kernel import regroup_runs

# A task copies at least this much, which takes about as long as waking a thread.
_TASK_BYTES = 128 << 10
# Enough tasks that the others can take over most of a slow thread's share.
_TASKS_A_WORKER = 8
# A block of the outputs and what it is read from fit in the smallest L1 cache together.
_BLOCK_BYTES = 16 << 10
# Wide rows overflow it anyway. Taken singly, each key is a cache miss that the prefetchers cannot foresee.
_FEWEST_BLOCK_ROWS = 32
# From a transposed input, a block uses all of each cache line that it touches.
_STRIDED_BLOCK_ROWS = 64
# Outputs of this size would not stay in the caches, so they are written past them.
_STREAMED_BYTES = 8 << 20

# One element of the widest dtype. With strides of 0, it is the input of every run of zeros.
_ZEROS = array("q", [0, 0])

Layout = tuple[torch.dtype, torch.Size, tuple[int, ...]]


class _Launch(NamedTuple):
    run: (
        Callable[[int], None] | None
    )  # takes `Tables.addresses`; None if this back end does not take the call
    extents: tuple[int, ...]  # of the inputs, in bytes
    tables: tuple["array[int]", ...]  # `run` holds their addresses


def regroup(
    values: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], plan: Plan, key_dim: int
) -> bool:
    """Fill new, contiguous `outputs` of one dtype. The shapes of all these CPU tensors fit the plan.

    False means that nothing was written, because this kernel does not convert or add these dtypes.
    """
    layouts = tuple([(value.dtype, value.shape, value.stride()) for value in values])
    starts = [output.data_ptr() for output in outputs]
    aligned = not any(start % CACHE_LINE for start in starts)
    launch = _prepare(
        plan, layouts, outputs[0].dtype, key_dim, aligned, isa.current(), torch.get_num_threads()
    )
    # Ahead of any refusal: PyTorch's own kernels crash on a freed storage.
    addresses = array("q", map(address, values, launch.extents))
    if launch.run is None:
        return False
    addresses.append(_ZEROS.buffer_info()[0])
    addresses.extend(starts)
    for start, output in zip(starts, outputs, strict=True):
        prefer_huge_pages(start, output.nbytes)
    launch.run(addresses.buffer_info()[0])
    return True


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepare(
    plan: Plan,
    layouts: tuple[Layout, ...],
    dtype: torch.dtype,
    key_dim: int,
    aligned: bool,
    target: isa.Isa,
    threads: int,
) -> _Launch:
    extents = tuple(given.itemsize * extent(shape, strides) for given, shape, strides in layouts)
    dtypes = (dtype, *sorted({layout[0] for layout in layouts} - {dtype}, key=str))
    computes = plan.has_sums or len(dtypes) > 1
    rows, columns = layouts[0][1][1 - key_dim], sum(plan.output_widths)
    supported = not computes or dtypes == (torch.float64,) or FLOAT32_AND_HALF.issuperset(dtypes)
    if not (supported and rows and columns):
        return _Launch(None, extents, ())

    operands = array("q")
    for given, _, strides in layouts:
        operands.extend((*strides, dtypes.index(given)))
    operands.extend((0, 0, 0))
    for width in plan.output_widths:
        operands.extend((width if key_dim == 1 else rows, 1, 0))
    runs, terms = runs_and_terms(plan)
    strided = any(strides[1] > 1 and shape[1] > 1 for _, shape, strides in layouts)
    partition, schedule = _cut(len(runs) // RUN_FIELDS - 1, rows, columns, dtype, key_dim, strided, threads)
    streams = (
        rows * columns * dtype.itemsize >= _STREAMED_BYTES
        and aligned
        and not (computes or strided)
        and key_dim == partition.column_tasks == 1
        and all(run.length * dtype.itemsize % CACHE_LINE == 0 for output in plan.outputs for run in output)
    )
    variant = Variant(dtype.itemsize, dtypes if computes else (), plan.has_sums, key_dim, streams)
    tables = (operands, runs, terms)
    return _Launch(regroup_runs.bind(schedule, (*tables, *partition), target, variant), extents, tables)


def _cut(
    run_count: int, rows: int, columns: int, dtype: torch.dtype, key_dim: int, strided: bool, threads: int
) -> tuple[Partition, Schedule]:
    """Cut along the tensors' first dimension, and along the second only if that gives too few tasks."""
    most = 1 if threads == 1 else threads * _TASKS_A_WORKER
    wanted = max(1, min(most, rows * columns * dtype.itemsize // _TASK_BYTES))
    if key_dim == 1:
        task_rows = ceil_div(rows, wanted)
        task_columns = ceil_div(columns, ceil_div(wanted, rows))
        block_rows = max(_FEWEST_BLOCK_ROWS, _BLOCK_BYTES // (task_columns * dtype.itemsize))
    else:
        task_columns = ceil_div(columns, wanted)
        block_rows = task_rows = ceil_div(rows, ceil_div(wanted, columns))
    if strided:
        block_rows = _STRIDED_BLOCK_ROWS
    column_tasks = ceil_div(columns, task_columns)
    tasks = ceil_div(rows, task_rows) * column_tasks
    partition = Partition(run_count, rows, columns, task_rows, task_columns, column_tasks, block_rows)
    return partition, Schedule(tasks, min(tasks, threads))
