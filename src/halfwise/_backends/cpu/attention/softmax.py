"""The running softmax of one query, a block of keys at a time, in generated code."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..activations import exp_without_subnormals, log_of_normal
from ..isa import Isa
from ..jit import (
    F32,
    I32,
    Matrix,
    Pointer,
    Record,
    Value,
    Variable,
    clear,
    constant,
    first_lanes,
    fma,
    loop,
    maximum,
    select,
    subroutine,
    vectors,
)
from .arguments import Head, Scores

_MINUS_INFINITY = float("-inf")


class Running(NamedTuple):
    """What a query has gathered so far. The total and the sums are relative to the peak."""

    peak: Pointer
    total: Pointer
    sums: Pointer  # of weighted values, padded to a whole vector


def running(statistics: Pointer, sums: Matrix, row: Value) -> Running:
    """One query's state. `statistics` has two floats for each row."""
    return Running(statistics + row * 2, statistics + (row * 2 + 1), sums.at(row))


def begin(job: Record, row: Running, isa: Isa) -> None:
    row.peak.store(constant(_MINUS_INFINITY, F32))
    row.total.store(constant(0.0, F32))
    clear(row.sums, job.width, isa.lanes)


def scaled(scores: Scores, isa: Isa) -> Iterator[tuple[Value, Value | None, Value]]:
    """A loop over the products that are seen: `vectors`, with scale · product + mask, or −∞ past them."""
    job, variant, products, mask, _, seen = scores
    lanes, scale = isa.lanes, job.scale.to(F32)
    for k, present in vectors(seen, lanes):
        score = (products + k).load(lanes)
        if variant.mask_dtype is None:
            score = score * scale
        elif variant.mask_is_strided:
            score = fma(
                score, scale, (mask + k * job.mask_column).load_strided(job.mask_column, lanes, seen - k)
            )
        else:
            score = fma(score, scale, (mask + k).load(lanes, present))
        yield k, present, score if present is None else first_lanes(score, present, _MINUS_INFINITY)


def dropout_factors(scores: Scores, k: Value, present: Value | None, isa: Isa) -> Value:
    return (scores.kept + k).load(isa.lanes, present).to(I32).to(F32) * scores.job.kept_scale.to(F32)


@subroutine
def weigh(scores: Scores, row: Running, isa: Isa) -> None:
    """Turn a block's products into weights, in place, and rescale the total and sums to the new peak."""
    lanes, products = isa.lanes, scores.products
    peaks = Variable(row.peak.load().splat(lanes))
    for k, _, score in scaled(scores, isa):
        (products + k).store(score)
        peaks.value = maximum(peaks.value, score)
    peak = peaks.value.reduce(maximum)
    shift = select(peak == _MINUS_INFINITY, 0.0, peak)

    totals = Variable(constant(0.0, F32, lanes))
    for k, present in vectors(scores.seen, lanes):
        weight = exp_without_subnormals((products + k).load(lanes) - shift)
        totals.value = totals.value + weight
        if scores.variant.has_dropout:
            weight = weight * dropout_factors(scores, k, present, isa)
        (products + k).store(weight)
    decay = exp_without_subnormals(row.peak.load() - shift)
    row.peak.store(peak)
    row.total.store(fma(row.total.load(), decay, totals.value.sum()))
    for d in loop(0, scores.job.width, lanes):
        (row.sums + d).store((row.sums + d).load(lanes) * decay)


def finish(row: Running, head: Head, query: Value, isa: Isa) -> None:
    """Write a query's output and log-sum-exp. As in PyTorch, both are 0 if it sees no key."""
    blind = row.total.load() == 0.0
    peak, total = select(blind, 0.0, row.peak.load()), select(blind, 1.0, row.total.load())
    out, logsumexp = head.out(query), head.row("logsumexp", query, torch.float32)
    if head.variant.has_dropout:
        logsumexp[0], logsumexp[1] = peak, log_of_normal(total)
    else:
        logsumexp[0] = peak + log_of_normal(total)
    for d, present in vectors(head.job.width, isa.lanes):
        (out + d).store((row.sums + d).load(isa.lanes) / total, present)
