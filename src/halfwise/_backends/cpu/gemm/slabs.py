"""A few rows by a large B that is contiguous along N, as GPT-2 has its weights.

Two threads that each read half of every row of B get little more from memory than one does. Here a task takes
a slab of whole rows, and the slabs' sums are added at the end. The cuts follow from the shape alone.
"""

from ...._sizes import ceil_div, share
from ..isa import Isa
from ..jit import Matrix, Record, Schedule, Scratch, Value, clear, constant, kernel, loop, minimum
from .arguments import Call, Geometry, Partition, Rectangle, Variant, tasks
from .epilogue import finish
from .skinny import ROWS_AT_ONCE, SUMS_PADDING, add_scaled_rows, widened

_MOST_ROWS = 4
# A shallower slab spends too much of its time on its own sums.
_LEAST_DEPTH = 256
# Floats in one slab's sums, which stay in the L1 cache, and in those of all slabs.
_MOST_SUMS, _MOST_PARTS = 1 << 12, 1 << 16


def suits(g: Geometry) -> bool:
    is_large = g.depth >= 2 * _LEAST_DEPTH and g.columns >= 256
    return is_large and g.batches == 1 and g.rows <= _MOST_ROWS and g.rows * g.columns <= _MOST_SUMS


def cut(g: Geometry, workers: int) -> tuple[Partition, Schedule]:
    most = max(1, min(g.depth // _LEAST_DEPTH, _MOST_PARTS // (g.rows * g.columns)))
    depth = share(g.depth, 1 << (most.bit_length() - 1), ROWS_AT_ONCE**2)  # a power of two shares evenly
    count = ceil_div(g.depth, depth)
    columns = share(g.columns, ceil_div(workers, count), 32)
    across = ceil_div(g.columns, columns)
    scratch = {"widened": g.rows * depth, "sums": count * across * g.rows * (columns + SUMS_PADDING)}
    schedule = Schedule(count * across, min(workers, count * across), scratch)
    return Partition(1, g.rows, columns, 1, across, depth), schedule


def _sums(job: Record, number: Value, scratch: Scratch, rows: int) -> Matrix:
    stride = job.task_columns + SUMS_PADDING
    return Matrix(scratch.shared.sums + number * (stride * rows), stride)


def _add_up(job: Record, scratch: Scratch, isa: Isa, variant: Variant, rows: int) -> None:
    count = (job.depth + job.block_depth - 1) // job.block_depth
    for part in loop(0, job.column_tasks):
        totals = _sums(job, part, scratch, rows)
        for slab in loop(1, count):
            sums = _sums(job, slab * job.column_tasks + part, scratch, rows)
            for place in loop(0, totals.stride * rows, isa.lanes):
                total = totals.first + place
                total.store(total.load(isa.lanes) + (sums.first + place).load(isa.lanes))
        for task in tasks(job, part, variant):
            finish(task, Rectangle(constant(0), task.rows, constant(0), task.columns), totals, isa)


@kernel(Call, Geometry, Partition, then=_add_up)
def slabs(job: Record, number: Value, scratch: Scratch, isa: Isa, variant: Variant, rows: int) -> None:
    """The product of `arguments`. A task gives one slab's share of some columns."""
    sums, k = _sums(job, number, scratch, rows), number // job.column_tasks * job.block_depth
    depth = minimum(job.depth - k, job.block_depth)
    clear(sums.first, sums.stride * rows, isa.lanes)
    for task in tasks(job, number % job.column_tasks, variant):
        a = widened(task.a_block(k, depth), scratch, rows, ROWS_AT_ONCE)
        add_scaled_rows(a, task.b_block(k, depth, 0, task.columns), sums, isa, in_runs=True)
