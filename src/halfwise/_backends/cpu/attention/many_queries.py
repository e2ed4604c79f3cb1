"""Attention of many queries, by blocks, with no score kept beyond its strip.

A task takes a band of one head's queries. For each block of keys and values, which it widens once, each
strip of queries gets its scores, turns them into weights and adds the weighted values to its sums.
"""

import functools
import math
from typing import NamedTuple

from ...._sizes import ceil_div, even_block, round_up, share
from ..gemm.pack import RUN, pack_a, pack_b, padded
from ..gemm.partition import worker_count
from ..gemm.tile import Panels, Strip, multiply_strip, packed_strip
from ..isa import ISAS, Isa
from ..jit import (
    NO,
    YES,
    Matrix,
    Pointer,
    Record,
    Schedule,
    Scratch,
    Value,
    clear,
    constant,
    kernel,
    loop,
    minimum,
    select,
)
from . import softmax
from .arguments import Geometry, Head, Inputs, Statistics, Variant

# Keys in a block, at most, as whole tiles either way round. At a head width of 64, the packed keys and values
# take 96 KiB of the L2 cache, and a strip of scores under 10 KiB of the L1.
BLOCK_KEYS = round_up(192, math.lcm(*(side for isa in ISAS for side in (isa.tile_rows, isa.tile_columns))))
# From one query's scores to the next's: an odd number of cache lines, so that a column fills every set.
SCORES_STRIDE = BLOCK_KEYS | 16
# Queries in a band, at most. Packing keys and values is then about 2% of the work.
_BAND = 384


class _Partition(NamedTuple):
    band: int
    bands: int
    block: int  # of keys; it alone affects a result, and it ignores the thread count


def by_query(scores: Pointer) -> Strip:
    """Rows of scores as the left operand of a product that sums over the keys."""
    return Strip(scores, SCORES_STRIDE, 1, RUN)


@kernel(Inputs, Statistics, Geometry, _Partition)
def attend_by_blocks(job: Record, task: Value, scratch: Scratch, isa: Isa, variant: Variant) -> None:
    """out = softmax(scale · Q Kᵀ + mask) V"""
    strip, multiply = isa.tile_rows, functools.partial(multiply_strip, isa=isa, rows=isa.tile_rows)
    scores, sums = (
        Matrix(scratch.scores, SCORES_STRIDE),
        Matrix(scratch.sums, padded(job.width, isa.tile_columns)),
    )
    running = functools.partial(softmax.running, scratch.statistics, sums)
    head = Head(job, variant, task // job.bands // job.heads, task // job.bands % job.heads)
    top = (job.bands - 1 - task % job.bands) * job.band  # a causal head's longest band goes first
    rows = minimum(job.queries - top, job.band)

    def seen_by(row: Value, first: Value, count: Value) -> Value:
        return select(job.causal != 0, minimum(top + row + 1 - first, count), count)

    pack_a(head.rows("query", top, rows), scratch.queries, isa)
    for row in loop(0, rows):
        softmax.begin(running(row), head, top + row, isa)
    all_keys = seen_by(rows - 1, constant(0), job.keys)
    for first in loop(0, all_keys, job.block):
        count = minimum(all_keys - first, job.block)
        keys, values = Panels(scratch.keys, job.width), Panels(scratch.values, count)
        pack_b(head.rows("key", first, count), keys.first, isa)
        pack_b(head.columns("value", first, count), values.first, isa)
        first_unmasked_row = select((job.causal != 0) & (first > top), first - top, 0)
        for start in loop(first_unmasked_row // strip * strip, rows, strip):
            height = minimum(rows - start, strip)
            columns = seen_by(start + height - 1, first, count)
            queries = packed_strip(scratch.queries + start * padded(job.width), True, isa)
            multiply(queries, keys, scores, columns=columns, depth=job.width, accumulate=NO)
            for offset in loop(0, height):
                row = start + offset
                seen = select(row < first_unmasked_row, 0, seen_by(row, first, count))
                own = head.scores(scores.at(offset), top + row, first, seen, running(row).shift.load())
                softmax.weigh(own, running(row), isa)
                clear(
                    scores.at(offset, padded(seen, isa.lanes)), columns - padded(seen, isa.lanes), isa.lanes
                )
            weights = by_query(scores.first)
            multiply(weights, values, sums.corner(start), columns=job.width, depth=columns, accumulate=YES)
    for row in loop(0, rows):
        softmax.finish(running(row), head, top + row, isa)


def cut(batch: int, g: Geometry, threads: int, isa: Isa) -> tuple[_Partition, Schedule]:
    heads = batch * g.heads
    workers = worker_count(heads * g.queries * g.keys * g.width, threads)
    # Four tasks to a thread even out the load, as long as a band stays tall enough to repay its packing.
    bands = max(ceil_div(g.queries, _BAND), min(ceil_div(4 * workers, heads), g.queries // 48))
    band, width = share(g.queries, bands, isa.tile_rows), round_up(g.width, isa.tile_columns)
    partition = _Partition(band, ceil_div(g.queries, band), even_block(g.keys, BLOCK_KEYS, isa.tile_columns))
    scratch = {
        **dict.fromkeys(("keys", "values"), BLOCK_KEYS * width),
        **dict.fromkeys(("queries", "sums"), band * width),
        "scores": isa.tile_rows * SCORES_STRIDE,
        "statistics": softmax.STATISTICS * band,
    }
    tasks = heads * partition.bands
    return partition, Schedule(tasks, min(workers, tasks), scratch)
