"""Attention's backward pass, which computes the weights again, a block at a time.

A task takes the query heads that share one head of keys. For each block of keys it passes over all their
queries, so that block's gradients are finished at once, while the queries' wait in float32 for the last.
"""

import functools
import math
from typing import NamedTuple

import torch

from ...._sizes import ceil_div, even_block, round_up
from ..activations import exp_without_subnormals, log_of_normal
from ..gemm.pack import RUN, pack_a, pack_b, padded
from ..gemm.partition import worker_count
from ..gemm.tile import Panels, Strip, multiply_strip, packed_strip
from ..isa import Isa
from ..jit import (
    F32,
    NO,
    YES,
    Matrix,
    Pointer,
    Record,
    Schedule,
    Scratch,
    Value,
    Variable,
    clear,
    constant,
    either,
    first_lanes,
    fma,
    kernel,
    loop,
    minimum,
    select,
    subroutine,
    vectors,
    when,
)
from . import softmax
from .arguments import Geometry, Head, Inputs, Scores, Variant
from .many_queries import BLOCK_KEYS, SCORES_STRIDE, by_query

# What is known of a query: δ, its mask's shift, and the two terms of its log-sum-exp.
_DELTA, _SHIFT, _PEAK, _REMAINDER, _FACTS = range(5)


class Gradients(NamedTuple):
    grad: int
    logsumexp: int  # in a wide pass, each is followed by its remainder
    grad_query: int
    grad_key: int
    grad_value: int
    # 0, or a float32 [2, batch, query head, key, width] for the keys' and values' gradients, not yet summed.
    by_head: int
    by_head_elements: int  # in each of its halves
    grad_batch: int
    grad_head: int
    grad_row: int
    logsumexp_batch: int
    logsumexp_head: int
    logsumexp_row: int
    grad_query_batch: int
    grad_query_head: int
    grad_query_row: int
    grad_key_batch: int
    grad_key_head: int
    grad_key_row: int
    grad_value_batch: int
    grad_value_head: int
    grad_value_row: int


class Partition(NamedTuple):
    task_heads: int  # the group, or 1
    block: int


def _band(isa: Isa) -> int:
    """Queries at a time: whole strips, and whole runs where they are summed over."""
    return round_up(72, math.lcm(isa.tile_rows, RUN))


@kernel(Inputs, Gradients, Geometry, Partition)
def differentiate(job: Record, task: Value, scratch: Scratch, isa: Isa, variant: Variant) -> None:
    """With weights P and the output's gradient G: dV = Pᵀ G, dQ = dS K and dK = dSᵀ Q.

    There dS = scale · P ∘ (G Vᵀ − δ), and a query's δ is the dot product of its output and its gradient.
    """
    strip, multiply = isa.tile_rows, functools.partial(multiply_strip, isa=isa, rows=isa.tile_rows)
    width = padded(job.width, isa.tile_columns)
    head_rows = job.queries + strip  # a last strip may be partial
    weights, slopes = Matrix(scratch.weights, SCORES_STRIDE), Matrix(scratch.slopes, SCORES_STRIDE)
    query_sums, key_sums, value_sums = (Matrix(x, width) for x in (scratch.dq, scratch.dk, scratch.dv))
    shared = Head(job, variant, task * job.task_heads // job.heads, task * job.task_heads % job.heads)

    def head_of(member: Value) -> Head:
        return shared._replace(number=shared.number + member)

    def add_band(member: Value, top: Value, first: Value, count: Value, later_band: Value) -> None:
        head, rows, place = head_of(member), minimum(job.queries - top, _band(isa)), member * head_rows + top
        for name, left, right in (("query", scratch.q_left, scratch.q), ("grad", scratch.g_left, scratch.g)):
            pack_a(head.rows(name, top, rows), left, isa)
            pack_b(head.columns(name, top, rows), right, isa)

        def seen_by(row: Value) -> Value:
            return select(job.causal != 0, minimum(top + row + 1 - first, count), count)

        for start in loop(0, rows, strip):
            end = minimum(start + strip, rows)
            columns = seen_by(end - 1)
            for left, right, to in (
                (scratch.q_left, scratch.k_t, weights),
                (scratch.g_left, scratch.v_t, slopes),
            ):
                a, b = packed_strip(left + start * padded(job.width), True, isa), Panels(right, job.width)
                multiply(a, b, to.corner(start), columns=columns, depth=job.width, accumulate=NO)
            for row in loop(start, end):
                facts = scratch.facts + (place + row) * _FACTS
                scores = head.scores(weights.at(row), top + row, first, seen_by(row), facts[_SHIFT])
                _weigh(scores, slopes.at(row), facts, isa, count=count)
            a, b, to = by_query(slopes.at(start)), Panels(scratch.k, count), query_sums.corner(place + start)
            multiply(a, b, to, columns=job.width, depth=columns, accumulate=YES)
        for key in loop(0, select(later_band, seen_by(rows - 1), count), strip):
            for scores_t, right, to in ((weights, scratch.g, value_sums), (slopes, scratch.q, key_sums)):
                a, b = Strip(scores_t.at(0, key), 1, SCORES_STRIDE, RUN * SCORES_STRIDE), Panels(right, rows)
                multiply(a, b, to.corner(key), columns=job.width, depth=rows, accumulate=later_band)

    for member in loop(0, job.task_heads):
        clear(query_sums.at(member * head_rows), head_rows * width, isa.lanes)
        for row in loop(0, job.queries):
            _find_facts(
                head_of(member), row, scratch.facts + (member * head_rows + row) * _FACTS, scratch, isa
            )

    totals = {"grad_key": (key_sums, scratch.dk_total), "grad_value": (value_sums, scratch.dv_total)}
    for first in loop(0, job.keys, job.block):
        count = minimum(job.keys - first, job.block)
        pack_b(shared.rows("key", first, count), scratch.k_t, isa)
        pack_b(shared.rows("value", first, count), scratch.v_t, isa)
        pack_b(shared.columns("key", first, count), scratch.k, isa)
        first_unmasked_row = select(job.causal != 0, first, 0)
        for member in loop(0, job.task_heads):
            for top in loop(first_unmasked_row, job.queries, _band(isa)):
                add_band(member, top, first, count, top > first_unmasked_row)
            # Heads are added in order, here or by the caller, so the bits do not depend on which.
            for sums, total in totals.values():
                with when(first_unmasked_row >= job.queries):
                    clear(sums.first, count * width, isa.lanes)
                for i in loop(0, count * width, isa.lanes):
                    part = (sums.first + i).load(isa.lanes)
                    (total + i).store(select(member > 0, (total + i).load(isa.lanes) + part, part))
        for half, (name, (_, total)) in enumerate(totals.items()):
            by_head = Matrix(Pointer(job.by_head, F32) + job.by_head_elements * half, job.width)
            for apart in either(job.by_head != 0):
                own = Matrix(shared.row(name, first), getattr(job, f"{name}_row"))
                _write(
                    job,
                    Matrix(total, width),
                    by_head.corner(task * job.keys + first) if apart else own,
                    count,
                    isa,
                )

    for member in loop(0, job.task_heads):
        own = Matrix(head_of(member).row("grad_query", 0), job.grad_query_row)
        _write(job, query_sums.corner(member * head_rows), own, job.queries, isa)


def _dot(first: Pointer, second: Pointer, width: Value, isa: Isa) -> Value:
    total = Variable(constant(0.0, F32, isa.lanes))
    for d, present in vectors(width, isa.lanes):
        total.value = fma(
            (first + d).load(isa.lanes, present), (second + d).load(isa.lanes, present), total.value
        )
    return total.value.sum()


def _find_facts(head: Head, query: Value, facts: Pointer, scratch: Scratch, isa: Isa) -> None:
    job, logsumexp = head.job, head.row("logsumexp", query, torch.float32)
    facts[_DELTA] = _dot(head.row("grad", query), head.out(query), job.width, isa)
    facts[_SHIFT] = shift = softmax.mask_shift(head, query, isa)
    facts[_PEAK], facts[_REMAINDER] = (
        logsumexp[0],
        logsumexp[1] if head.variant.is_wide else shift.like(0.0),
    )
    if head.variant.is_wide or head.variant.mask_dtype is None:
        return
    with when(shift != 0.0):  # the log-sum-exp has lost all but the mask, so go over the keys again
        running = softmax.running(scratch.slopes, Matrix(scratch.dk, 0), constant(0))
        softmax.begin(running, head, query, isa)
        for first in loop(0, softmax.keys_seen(job, query), job.block):
            count = minimum(softmax.keys_seen(job, query) - first, job.block)
            clear(scratch.weights, count, isa.lanes)
            for k in loop(0, select(softmax.is_absorbed(shift), 0, count)):
                scratch.weights[k] = _dot(
                    head.row("query", query), head.row("key", first + k), job.width, isa
                )
            softmax.weigh(head.scores(scratch.weights, query, first, count, shift), running, isa)
        facts[_PEAK], facts[_REMAINDER] = running.peak.load(), log_of_normal(running.total.load())


@subroutine
def _weigh(scores: Scores, slopes: Pointer, facts: Pointer, isa: Isa, *, count: Value) -> None:
    """Turn one query's products into its row of P, and its row of G Vᵀ into that of dS, for `count` keys."""
    lanes, has_dropout, weights = isa.lanes, scores.variant.has_dropout, scores.products
    delta, peak, remainder = facts[_DELTA], facts[_PEAK], facts[_REMAINDER]
    for k, present, score in softmax.scaled(scores, isa):
        # Another kernel's rounding could put the log-sum-exp far below a huge score.
        weight = exp_without_subnormals(minimum(score - peak, 0.0) - remainder)
        slope, used = (slopes + k).load(lanes), weight
        if has_dropout:
            factors = softmax.dropout_factors(scores, k, present, isa)
            slope, used = slope * factors, weight * factors
        (weights + k).store(used)
        # Where one key has all the weight, the difference is only the rounding of two equal sums.
        slope = select(weight == 1.0, 0.0, weight) * scores.job.scale.to(F32) * (slope - delta)
        (slopes + k).store(slope if present is None else first_lanes(slope, present, 0.0))
    for row in (weights, slopes):
        clear(row + padded(scores.seen, lanes), count - padded(scores.seen, lanes), lanes)


@subroutine
def _write(job: Record, sums: Matrix, to: Matrix, rows: Value, isa: Isa) -> None:
    for row in loop(0, rows):
        for d, present in vectors(job.width, isa.lanes):
            to.at(row, d).store(sums.at(row, d).load(isa.lanes), present)


def cut(
    batch: int, g: Geometry, threads: int, isa: Isa, whole_groups: bool = False
) -> tuple[Partition, Schedule]:
    heads = batch * g.heads
    workers = worker_count(2 * heads * g.queries * g.keys * g.width, threads)
    # A task for each query head takes memory for their gradients, so only where threads would idle.
    together, apart = g.group * ceil_div(heads // g.group, workers), ceil_div(heads, workers)
    task_heads = 1 if together > 1.15 * apart and not whole_groups else g.group
    width, query_rows = round_up(g.width, isa.tile_columns), task_heads * (g.queries + isa.tile_rows)
    scratch = {
        # A block of Kᵀ, Vᵀ and K, packed as right operands; its gradients for one head, and for all so far.
        **dict.fromkeys(("k_t", "v_t", "k", "dk", "dv", "dk_total", "dv_total"), BLOCK_KEYS * width),
        # A band of Q and G, packed as left operands and as right ones.
        **dict.fromkeys(("q_left", "g_left", "q", "g"), _band(isa) * width),
        **dict.fromkeys(("weights", "slopes"), _band(isa) * SCORES_STRIDE),
        "dq": query_rows * width,
        "facts": _FACTS * query_rows,
    }
    tasks = heads // task_heads
    schedule = Schedule(tasks, min(workers, tasks), scratch)
    return Partition(task_heads, even_block(g.keys, BLOCK_KEYS, isa.tile_columns)), schedule
