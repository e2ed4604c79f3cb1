"""Attention of a few queries on many keys, as in generation, whose time is that of reading the cache.

A task takes the queries that share one head of keys. It reads each half key and value once, in place, with
the skinny products' inner loops, and keeps a running softmax in float32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import isa as isas
from ..activations import exp_of_negative
from ..gemm.skinny import MAX_ROWS, ROWS_AT_ONCE, add_dots, add_scaled_rows, dot_tile
from ..isa import Isa
from ..jit import (
    F32,
    I16,
    I32,
    Pointer,
    Record,
    Schedule,
    Value,
    Variable,
    constant,
    either,
    fma,
    kernel,
    lane_numbers,
    load_floats,
    loop,
    maximum,
    minimum,
    select,
    store_floats,
)

# Keys in a block. Their scores and weights, for 8 rows, take 16 KiB of the L1 cache.
_BLOCK = 256
# After each row of scores: room for a last, partial tile.
_SCORES_STRIDE = _BLOCK + 16
# Waking a thread takes about as long as reading this many keys' elements.
_ELEMENTS_PER_THREAD = 1 << 14
_MINUS_INFINITY = float("-inf")


class _Call(NamedTuple):
    query: int
    key: int
    value: int
    mask: int
    out: int
    peaks: int  # each row's largest score, and
    totals: int  # its sum of exponentials, both as a contiguous [batch, head, query]
    scale: float


class _Geometry(NamedTuple):
    """Sizes, and strides in elements. Each tensor is contiguous in its last dimension."""

    heads: int
    group: int  # query heads to each head of keys
    keys: int
    width: int
    query_batch: int
    query_head: int
    query_row: int
    key_batch: int
    key_head: int
    key_row: int
    value_batch: int
    value_head: int
    value_row: int
    mask_batch: int
    mask_head: int
    mask_row: int
    out_batch: int
    out_head: int
    out_row: int


class _Variant(NamedTuple):
    dtype: torch.dtype
    mask_dtype: torch.dtype | None
    task_heads: int
    queries: int


class _Row(NamedTuple):
    """One query's part in a task."""

    mask: Pointer
    scores: Pointer
    weights: Pointer
    sums: Pointer
    peak: Pointer
    total: Pointer


@kernel(_Call, _Geometry)
def attend(job: Record, task: Value, scratch: Pointer, isa: Isa, variant: _Variant) -> None:
    dtype, lanes, rows = variant.dtype, isa.lanes, variant.task_heads * variant.queries
    batch, first_head = task * variant.task_heads // job.heads, task * variant.task_heads % job.heads
    width = (job.width + (lanes - 1)) & -lanes
    scores = scratch.to(F32)
    weights = scores + rows * _SCORES_STRIDE
    queries = weights + rows * _BLOCK
    sums = queries + width * rows

    def start(name: str, head: Value, row: Value, element: Any = I16) -> Pointer:
        strides = (getattr(job, f"{name}_{dim}") for dim in ("batch", "head", "row"))
        offsets = [index * stride for index, stride in zip((batch, head, row), strides, strict=True)]
        return Pointer(getattr(job, name), element) + (offsets[0] + offsets[1] + offsets[2])

    def of_query(name: str, r: Value, element: Any = I16) -> Pointer:
        return start(name, first_head + r // variant.queries, r % variant.queries, element)

    def row_at(r: Value) -> _Row:
        mask = of_query("mask", r, F32 if variant.mask_dtype is torch.float32 else I16)
        peak, total = (Pointer(at, F32) + (task * rows + r) for at in (job.peaks, job.totals))
        return _Row(
            mask, scores + r * _SCORES_STRIDE, weights + r * ROWS_AT_ONCE, sums + r * width, peak, total
        )

    for r in loop(0, rows):
        row = row_at(r)
        row.peak.store(constant(_MINUS_INFINITY, F32))
        row.total.store(constant(0.0, F32))
        for d in loop(0, job.width, lanes):
            (queries + (d * rows + r * lanes)).store(
                load_floats(of_query("query", r) + d, dtype, isa, job.width - d)
            )
            (row.sums + d).store(constant(0.0, F32, lanes))

    height, tile_keys = dot_tile(rows, _BLOCK, isa)
    for first in loop(0, job.keys, _BLOCK):
        count = minimum(job.keys - first, _BLOCK)
        keys, values = (start(name, first_head // job.group, first) for name in ("key", "value"))
        for r in loop(0, rows):
            for k in loop(0, count + tile_keys, lanes):
                (row_at(r).scores + k).store(constant(0.0, F32, lanes))
        for k in loop(0, count, tile_keys):
            lines = (keys + k * job.key_row, job.key_row, job.key_row * (4 * tile_keys), count - k, job.width)
            for top in range(0, rows, height):
                corner = (scores + (k + top * _SCORES_STRIDE), constant(_SCORES_STRIDE))
                tile = (rows, min(height, rows - top), tile_keys)
                add_dots(queries + top * lanes, *lines, *corner, *tile, top == 0, dtype, isa)
        for r in loop(0, rows):
            _weigh(job, row_at(r), first, count, rows, variant, isa)
        add_scaled_rows(weights, values, job.value_row, count, job.width, sums, width, rows, dtype, isa)

    for r in loop(0, rows):
        row = row_at(r)
        # As in PyTorch, a query that sees no key gets zeros, and a log-sum-exp of 0.
        blind = row.total.load() == 0.0
        row.peak.store(select(blind, 0.0, row.peak.load()))
        row.total.store(select(blind, 1.0, row.total.load()))
        for d in loop(0, job.width, lanes):
            store_floats(
                of_query("out", r) + d,
                (row.sums + d).load(lanes) / row.total.load(),
                dtype,
                isa,
                job.width - d,
            )


def _weigh(
    job: Record, row: _Row, first: Value, count: Value, rows: int, variant: _Variant, isa: Isa
) -> None:
    """Turn a block's scores into weights, and rescale what the row has summed so far to its new peak."""
    lanes = isa.lanes
    peaks = Variable(row.peak.load().splat(lanes))
    for k in loop(0, count, lanes):
        for whole in either(k + lanes <= count):
            score = (row.scores + k).load(lanes) * job.scale.to(F32)
            mask, present = row.mask + (first + k), None if whole else count - k
            if variant.mask_dtype is torch.float32:
                score = score + mask.load(lanes, present)
            elif variant.mask_dtype is not None:
                score = score + load_floats(mask, variant.dtype, isa, present)
            if present is not None:
                score = select(lane_numbers(lanes) < present.to(I32), score, _MINUS_INFINITY)
            (row.scores + k).store(score)
            peaks.value = maximum(peaks.value, score)
    peak = functools.reduce(maximum, [peaks.value[lane] for lane in range(lanes)])
    shift = select(peak == _MINUS_INFINITY, 0.0, peak)

    totals = Variable(constant(0.0, F32, lanes))
    for k in loop(0, count, lanes):
        weight = exp_of_negative((row.scores + k).load(lanes) - shift)
        totals.value = totals.value + weight
        for part in range(0, lanes, ROWS_AT_ONCE):
            (row.weights + (k + part) * rows).store(weight.part(part, ROWS_AT_ONCE))
    decay = exp_of_negative(row.peak.load() - shift)
    row.peak.store(peak)
    row.total.store(fma(row.total.load(), decay, totals.value.sum()))
    for d in loop(0, job.width, lanes):
        (row.sums + d).store((row.sums + d).load(lanes) * decay)


def forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of checked tensors, with at most `MAX_ROWS` queries and no causal mask."""
    batch, heads, queries, width = query.shape
    out = torch.empty_like(query)
    peaks, totals = query.new_empty(2, batch, heads, queries, dtype=torch.float32)
    if mask is not None:
        mask = mask.expand(batch, heads, queries, key.shape[2])
    strides = [(0, 0, 0) if x is None else x.stride()[:3] for x in (query, key, value, mask, out)]
    dtypes = query.dtype, None if mask is None else mask.dtype
    launch = _plan(query.shape, key.shape, *dtypes, isas.current(), torch.get_num_threads(), *strides)
    addresses = [0 if x is None else x.data_ptr() for x in (query, key, value, mask, out, peaks, totals)]
    launch(*addresses, width**-0.5 if scale is None else scale)
    logsumexp = query.new_empty(batch, queries, heads, dtype=torch.float32).transpose(1, 2)
    return out, torch.add(totals.log_(), peaks, out=logsumexp)


@functools.lru_cache(maxsize=16)  # generation has a new length at each step, which all its layers share
def _plan(
    query_shape: torch.Size,
    key_shape: torch.Size,
    dtype: torch.dtype,
    mask_dtype: torch.dtype | None,
    isa: Isa,
    threads: int,
    *strides: Sequence[int],
) -> Callable[..., None]:
    (batch, heads, queries, width), (_, key_heads, keys, _) = query_shape, key_shape
    group = heads // key_heads
    task_heads = max(count for count in range(1, MAX_ROWS // queries + 1) if group % count == 0)
    tasks = batch * heads // task_heads
    workers = max(1, min(threads, tasks, batch * heads * keys * width // _ELEMENTS_PER_THREAD))
    floats = task_heads * queries * (_SCORES_STRIDE + _BLOCK + 2 * (width + isa.lanes))
    geometry = _Geometry(heads, group, keys, width, *(stride for each in strides for stride in each))
    compiled = attend(isa, _Variant(dtype, mask_dtype, task_heads, queries))
    return compiled.bind(Schedule(tasks, workers, 4 * floats), geometry)
