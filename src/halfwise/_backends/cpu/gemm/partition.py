"""Cutting a product into tasks. Only `block_depth` affects a result, and it ignores the thread count."""

from ...._sizes import ceil_div, even_block, round_up, share
from ..isa import Isa
from ..jit import Schedule
from . import blocked, skinny, slabs, streamed
from .arguments import Geometry, Partition
from .route import Route

# Waking a thread takes a few microseconds, about the time of this many multiply-adds.
_WORK_PER_THREAD = 1 << 17
# Packing a value, or reading it from memory, takes about the time of this many multiply-adds.
_COST_OF_A_READ = 8
# The side of the largest task. Its sums take 1 MiB. Twice the side halves the packing, but is no faster.
_MAX_TASK_SIDE = 512
_MAX_DOT_COLUMNS = 1024
# Blocks are multiples of this many elements: whole vectors, and whole cache lines of halves.
BLOCK_MULTIPLE = 32
# What the skinny kernels keep in the L1 cache: half of the smallest one.
_L1_FLOATS = 4096
# A shorter block of K costs more in broken streams of B than it saves by keeping A in that cache.
_LEAST_DEPTH = 2048
# Of A in the dots, which gain more from reading B's lines whole. It fits the smallest L2 cache.
_DOT_FLOATS = 48 << 10


def worker_count(multiply_adds: int, threads: int) -> int:
    return max(1, min(threads, multiply_adds // _WORK_PER_THREAD))


def cut(g: Geometry, route: Route, threads: int, isa: Isa) -> tuple[Partition, Schedule]:
    work = g.depth * (g.rows * g.columns + _COST_OF_A_READ * (g.rows + g.columns))
    work += _COST_OF_A_READ * g.rows * g.columns
    workers = worker_count(g.batches * work, threads)
    if route is Route.SLABS:
        return slabs.cut(g, workers)
    if route is Route.BLOCKED:
        rows, columns = task_size(g.batches, g.rows, g.columns, workers, isa)
        depth = even_block(g.depth, isa.depth, BLOCK_MULTIPLE)
    elif route is Route.STREAMED:
        rows, columns = round_up(g.rows, isa.lanes), _skinny_columns(g, route, workers, isa)
        depth = even_block(g.depth, streamed.DEPTH, BLOCK_MULTIPLE)
    else:
        rows, columns = g.rows, _skinny_columns(g, route, workers, isa)
        floats = _DOT_FLOATS if route is Route.DOTS else _L1_FLOATS
        depth = even_block(g.depth, max(floats // g.rows, _LEAST_DEPTH), BLOCK_MULTIPLE)
    # Small matrices go several to a task, since taking a task costs a trip between cores.
    batches = max(1, min(_WORK_PER_THREAD // work, g.batches // workers))
    partition = Partition(batches, rows, columns, ceil_div(g.rows, rows), ceil_div(g.columns, columns), depth)
    tasks = ceil_div(g.batches, batches) * partition.row_tasks * partition.column_tasks
    if route is Route.BLOCKED:
        scratch = blocked.scratch_for(g.depth, rows, columns, depth, isa)
    else:
        scratch = skinny.scratch_for(rows, partition)
    return partition, Schedule(tasks, min(workers, tasks), scratch)


def task_size(
    matrices: int, height: int, width: int, workers: int, isa: Isa, cost_of_a_read: int = _COST_OF_A_READ
) -> tuple[int, int]:
    """The rows and columns of a blocked product's task at which the busiest thread finishes first."""
    fewest_down, fewest_across = ceil_div(height, _MAX_TASK_SIDE), ceil_div(width, _MAX_TASK_SIDE)
    candidates = []
    for down in range(fewest_down, fewest_down + workers):
        rows = share(height, down, isa.tile_rows)
        stacked = matrices * ceil_div(height, rows)
        rounds = ceil_div(stacked * fewest_across, workers)
        for turns in (rounds, rounds + 1):
            columns = share(width, turns * workers // stacked, isa.tile_columns)
            taken = ceil_div(stacked * ceil_div(width, columns), workers)
            candidates.append((taken * (rows * columns + cost_of_a_read * (rows + columns)), rows, columns))
    return min(candidates)[1:]


def _skinny_columns(g: Geometry, route: Route, workers: int, isa: Isa) -> int:
    if route is Route.DOTS:
        limit, multiple = _MAX_DOT_COLUMNS, skinny.dot_tile(g.rows, g.columns, isa)[1]
    elif route is Route.STREAMED:
        limit, multiple = _MAX_DOT_COLUMNS, streamed.tile_width(g.rows, isa)
    else:  # it passes over its sums for every few rows of B, so they stay in the L1 cache
        limit, multiple = max(_L1_FLOATS // g.rows, 1024), BLOCK_MULTIPLE
    tasks = share(ceil_div(g.columns, limit), 1, ceil_div(workers, g.batches))
    return share(g.columns, tasks, multiple)
