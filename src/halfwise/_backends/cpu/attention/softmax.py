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
    intrinsic,
    loop,
    maximum,
    minimum,
    select,
    subroutine,
    vectors,
)
from .arguments import Head, Scores, Variant

_MINUS_INFINITY = float("-inf")
# Beside a mask of this size, a float32 score is off by 2⁻¹⁴.
HUGE_MASK = 2.0**10
# Beside this one, a score vanishes in float64 too, and the keys get equal weights.
_ABSORBING_MASK = 2.0**56
# Floats in a row's statistics.
STATISTICS = 3


class Running(NamedTuple):
    """What a query has gathered so far. The total and the sums are relative to the peak."""

    peak: Pointer
    total: Pointer
    shift: Pointer
    sums: Pointer  # of weighted values, padded to a whole vector


def running(statistics: Pointer, sums: Matrix, row: Value) -> Running:
    """One query's state."""
    peak = statistics + row * STATISTICS
    return Running(peak, peak + 1, peak + 2, sums.at(row))


def begin(row: Running, head: Head, query: Value, isa: Isa) -> None:
    row.peak.store(constant(_MINUS_INFINITY, F32))
    row.total.store(constant(0.0, F32))
    row.shift.store(mask_shift(head, query, isa))
    clear(row.sums, head.job.width, isa.lanes)


def keys_seen(job: Record, query: Value) -> Value:
    return select(job.causal != 0, minimum(query + 1, job.keys), job.keys)


def _mask(
    job: Record, variant: Variant, mask: Pointer, k: Value, present: Value | None, seen: Value, isa: Isa
) -> Value:
    if variant.mask_is_strided:
        return (mask + k * job.mask_column).load_strided(job.mask_column, isa.lanes, seen - k)
    return (mask + k).load(isa.lanes, present)


def mask_shift(head: Head, query: Value, isa: Isa) -> Value:
    """What to take from a query's mask: its largest entry if that is huge, as for padding, or else 0."""
    if head.variant.mask_dtype is None:
        return constant(0.0, F32)
    mask, seen = head.row("mask", query, head.variant.mask_dtype), keys_seen(head.job, query)
    peaks = Variable(constant(_MINUS_INFINITY, F32, isa.lanes))
    for k, present in vectors(seen, isa.lanes):
        entries = _mask(head.job, head.variant, mask, k, present, seen, isa)
        peaks.value = maximum(
            peaks.value, entries if present is None else first_lanes(entries, present, _MINUS_INFINITY)
        )
    peak = peaks.value.reduce(maximum)
    size = intrinsic("fabs", peak)
    return select((size > HUGE_MASK) & (size < -_MINUS_INFINITY), peak, 0.0)


def is_absorbed(shift: Value) -> Value:
    return intrinsic("fabs", shift) > _ABSORBING_MASK


def scaled(scores: Scores, isa: Isa) -> Iterator[tuple[Value, Value | None, Value]]:
    """A loop over the products that are seen: `vectors`, with scale · product + mask, or −∞ past them."""
    job, variant, products, mask, _, seen, shift = scores
    for k, present in vectors(seen, isa.lanes):
        score, scale = (products + k).load(isa.lanes), job.scale.to(F32)
        if variant.mask_dtype is None:
            score = score * scale
        else:
            entries = _mask(job, variant, mask, k, present, seen, isa) - shift
            score = fma(score, select(is_absorbed(shift), 0.0, scale), entries)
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
    origin = select(peak == _MINUS_INFINITY, 0.0, peak)

    totals = Variable(constant(0.0, F32, lanes))
    for k, present in vectors(scores.seen, lanes):
        weight = exp_without_subnormals((products + k).load(lanes) - origin)
        totals.value = totals.value + weight
        if scores.variant.has_dropout:
            weight = weight * dropout_factors(scores, k, present, isa)
        (products + k).store(weight)
    decay = exp_without_subnormals(row.peak.load() - origin)
    row.peak.store(peak)
    row.total.store(fma(row.total.load(), decay, totals.value.sum()))
    for d in loop(0, scores.job.width, lanes):
        (row.sums + d).store((row.sums + d).load(lanes) * decay)


def finish(row: Running, head: Head, query: Value, isa: Isa) -> None:
    """Write a query's output and log-sum-exp. As in PyTorch, both are 0 if it sees no key."""
    blind = row.total.load() == 0.0
    peak, total = select(blind, 0.0, row.peak.load()), select(blind, 1.0, row.total.load())
    out, logsumexp = head.out(query), head.row("logsumexp", query, torch.float32)
    if head.variant.is_wide:
        logsumexp[0], logsumexp[1] = peak, log_of_normal(total)
    else:
        logsumexp[0] = peak + log_of_normal(total) + row.shift.load()
    for d, present in vectors(head.job.width, isa.lanes):
        (out + d).store((row.sums + d).load(isa.lanes) / total, present)
