"""Attention of a few queries on many keys, as in generation, whose time is that of reading the cache.

A task takes the queries that share one head of keys. It reads each half key and value once, in place, with
the skinny products' inner loops, and keeps a running softmax in float32.
"""

from collections.abc import Iterator

from ...._sizes import round_up
from ..gemm.pack import padded
from ..gemm.skinny import MAX_ROWS, ROWS_AT_ONCE, Prefetch, Widened, add_dots, add_scaled_rows, dot_tile
from ..isa import Isa
from ..jit import Matrix, Record, Schedule, Scratch, Value, clear, kernel, loop, minimum
from . import softmax
from .arguments import Geometry, Head, Inputs, Statistics, Variant

# Keys in a block. Their scores and weights, for 8 rows, take 16 KiB of the L1 cache.
_BLOCK = 256
# After each row of scores: room for a last, partial tile.
_SCORES_STRIDE = _BLOCK + 16
# Keys are prefetched this far ahead. It covers the latency of main memory, where a long cache lies.
_KEYS_AHEAD = 48
# To L1. A head's rows are short, and unlike a product's weights they gain nothing from L2.
_PREFETCH_LEVEL = 1
# Waking a thread takes about as long as reading this many keys' elements.
_ELEMENTS_PER_THREAD = 1 << 14


@kernel(Inputs, Statistics, Geometry)
def attend(
    job: Record, task: Value, scratch: Scratch, isa: Isa, variant: Variant, task_heads: int, head_queries: int
) -> None:
    """out = softmax(scale · Q Kᵀ + mask) V"""
    lanes, rows = isa.lanes, task_heads * head_queries
    shared = Head(job, variant, task * task_heads // job.heads, task * task_heads % job.heads)
    scores, sums = Matrix(scratch.scores, _SCORES_STRIDE), Matrix(scratch.sums, padded(job.width, lanes))
    queries, weights = Widened(scratch.queries, rows), Widened(scratch.weights, rows)

    def each_row() -> Iterator[tuple[Value, Head, Value, softmax.Running]]:
        for r in loop(0, rows):
            head = shared._replace(number=shared.number + r // head_queries)
            yield r, head, r % head_queries, softmax.running(scratch.statistics, sums, r)

    for r, head, query, running in each_row():
        softmax.begin(running, head, query, isa)
        for d in loop(0, job.width, lanes):
            floats = (head.row("query", query) + d).load(lanes, job.width - d)
            (queries.first + (d * rows + r * lanes)).store(floats)

    tile, prefetch = dot_tile(rows, _BLOCK, isa), Prefetch(job.key_row * _KEYS_AHEAD, _PREFETCH_LEVEL)
    for first in loop(0, job.keys, _BLOCK):
        count = minimum(job.keys - first, _BLOCK)
        for r in loop(0, rows):
            clear(scores.at(r), count + tile[1], lanes)
        block = shared.rows("key", first, count)
        for k in loop(0, count, tile[1]):
            keys = block._replace(first=block.at(k), lines=count - k)
            add_dots(queries, keys, scores.corner(0, k), isa, tile=tile, apart=1, prefetch=prefetch)
        for r, head, query, running in each_row():
            softmax.weigh(head.scores(scores.at(r), query, first, count, running.shift.load()), running, isa)
            for k in loop(0, count, ROWS_AT_ONCE):
                (weights.first + (r * ROWS_AT_ONCE + k * rows)).store(scores.at(r, k).load(ROWS_AT_ONCE))
        add_scaled_rows(weights, shared.columns("value", first, count), sums, isa, _PREFETCH_LEVEL)

    for _, head, query, running in each_row():
        softmax.finish(running, head, query, isa)


def suits(g: Geometry) -> bool:
    return g.queries <= MAX_ROWS and not g.causal


def cut(batch: int, g: Geometry, threads: int, isa: Isa) -> tuple[int, Schedule]:
    """The query heads in a task, and the schedule."""
    task_heads = max(count for count in range(1, MAX_ROWS // g.queries + 1) if g.group % count == 0)
    tasks = batch * g.heads // task_heads
    workers = max(1, min(threads, tasks, batch * g.heads * g.keys * g.width // _ELEMENTS_PER_THREAD))
    width = round_up(g.width, isa.lanes)
    by_row = {
        "scores": _SCORES_STRIDE,
        "weights": _BLOCK,
        "queries": width,
        "sums": width,
        "statistics": softmax.STATISTICS,
    }
    scratch = {name: task_heads * g.queries * floats for name, floats in by_row.items()}
    return task_heads, Schedule(tasks, workers, scratch)
