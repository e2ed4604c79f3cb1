"""The kernel of batch and group norm, on items × channels × positions, contiguous or channels-last.

Each direction makes three passes. The first sums pieces of each channel. The second, in float64, joins the
pieces of the channels that share their statistics, and works out each one's factors. The third applies them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..isa import Isa
from ..jit import (
    F32,
    F64,
    Pointer,
    Record,
    Scratch,
    Value,
    Variable,
    constant,
    fma,
    intrinsic,
    kernel,
    loop,
    maximum,
    minimum,
    when,
)
from ..lines import walk
from ..lines.walk import Line, Step, Walk


class Call(NamedTuple):
    x: int
    grad: int  # only in backward
    out: int  # 0 if it is not wanted
    sums: int  # the first pass's table, as rows of float32
    factors: int  # the third's
    # These have the parameters' dtype, and are 0 where absent.
    weight: int
    bias: int
    running_mean: int
    running_var: int
    mean: int  # of each set, in training, in the statistics' dtype
    rstd: int
    grad_weight: int  # for each entry of the factors
    grad_bias: int
    momentum: float
    eps: float


class Sets(NamedTuple):
    """A set is what shares a mean: one channel of all items, or a group of channels of one item."""

    sets: int
    task_sets: int
    set_items: int
    set_channels: int
    channels: int
    channel_stride: int  # in the table of sums
    piece_stride: int


class Variant(NamedTuple):
    dtype: torch.dtype
    parameters: torch.dtype
    statistics: torch.dtype
    are_rows: bool
    has_groups: bool
    is_training: bool
    is_backward: bool
    prefetches: bool


def _sums(job: Record) -> list[Pointer]:
    entries = job.sets * job.set_channels * job.set_items * job.pieces
    return [Pointer(job.sums, F32) + entries * row for row in range(3)]


def _factors(job: Record) -> list[Pointer]:
    return [Pointer(job.factors, F32) + job.sets * job.set_channels * row for row in range(4)]


def _sum_pieces(job: Record, lines: Iterator[Line], variant: Variant) -> None:
    """With d = x − origin: the origin, Σ d and Σ d², or in backward the origin, Σ grad and Σ grad · d.

    The origin is a piece's first element, and pieces are short, so these sums cancel little.
    """
    x, grad = (Pointer(at, variant.dtype) for at in (job.x, job.grad))
    is_backward = variant.is_backward

    def one(line: Line) -> None:
        origin = line.first_element(x)
        prefetch = line.prefetcher(*[x, grad][: 1 + is_backward] * variant.prefetches)

        def terms(step: Step) -> list[Value]:
            prefetch(step)
            deviation = step.load(x) - origin
            factor = step.load(grad) if is_backward else deviation
            return [factor, factor * deviation]

        for row, value in zip(_sums(job), (origin, *line.sums(terms, 2)), strict=True):
            line.put(row, value)

    for line in lines:
        one(line)


def _apply_factors(job: Record, lines: Iterator[Line], variant: Variant) -> None:
    """out = (x − centre) · slope + offset, and in backward + grad · gain"""
    x, grad, out = (Pointer(at, variant.dtype) for at in (job.x, job.grad, job.out))
    is_backward = variant.is_backward
    for line in lines:
        rows = _factors(job)[: 3 + is_backward]
        centre, slope, offset, *gain = (
            line.get(row, line.number % (job.sets * job.set_channels)) for row in rows
        )
        prefetch = line.prefetcher(*[x, out, grad][: 2 + is_backward] * variant.prefetches)
        for step in line.steps():
            prefetch(step)
            # With given statistics, the gradient does not depend on x, which may be infinite.
            uses_x = variant.is_training or not is_backward
            result = fma(step.load(x) - centre, slope, offset) if uses_x else constant(0.0, F32)
            step.store(out, fma(step.load(grad), gain[0], result) if is_backward else result)


def _sets(job: Record, task: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over a task's sets, each with the number of its elements."""
    for number in loop(task * job.task_sets, minimum((task + 1) * job.task_sets, job.sets)):
        yield number, (job.set_items * job.set_channels * job.length).to(F64)


def _entries(job: Record, number: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over a set's channels: the place of each in the table of factors, and its number."""
    for entry in loop(number * job.set_channels, (number + 1) * job.set_channels):
        yield entry, entry % job.channels


def _pieces(job: Record, entry: Value) -> Iterator[list[Value]]:
    """A loop over a channel's pieces: the length of each, and its sums."""
    per_item = job.channels * job.pieces
    rows = _sums(job)
    first = entry // job.channels * per_item + entry % job.channels * job.channel_stride
    for item in loop(0, job.set_items):
        for piece in loop(0, job.pieces):
            place = first + item * per_item + piece * job.piece_stride
            length = minimum(job.length - piece * job.piece, job.piece)
            yield [each.to(F64) for each in (length, *(row[place] for row in rows))]


def _at(address: Value, dtype: torch.dtype, index: Value, absent: float = 0.0) -> Value:
    value = Variable(constant(absent, F32))
    with when(address != 0):
        value.value = Pointer(address, dtype)[index]
    return value.value.to(F64)


def _set(address: Value, dtype: torch.dtype, index: Value, value: Value) -> None:
    with when(address != 0):
        Pointer(address, dtype)[index] = value.to(F32)


def _set_factors(job: Record, entry: Value, mean: Value, slope: Value, offset: Value, *gain: Value) -> None:
    """The offset makes up for what float32 loses of the mean."""
    factors = mean, slope, offset + (mean.to(F32).to(F64) - mean) * slope, *gain
    for row, factor in zip(_factors(job), factors, strict=False):
        row[entry] = factor.to(F32)


def _zeros() -> tuple[Variable, Variable]:
    return Variable(constant(0.0, F64)), Variable(constant(0.0, F64))


def _running(job: Record, dtype: torch.dtype, number: Value) -> tuple[Value, Value]:
    """The running mean, and the reciprocal deviation from the running variance."""
    variance = _at(job.running_var, dtype, number)
    return _at(job.running_mean, dtype, number), 1.0 / intrinsic("sqrt", variance + job.eps)


def _measured(job: Record, variant: Variant, number: Value, count: Value) -> tuple[Value, Value]:
    """A set's mean and reciprocal deviation, which are also stored, and move the running statistics."""
    dtype, (total, squares) = variant.parameters, _zeros()
    for entry, _ in _entries(job, number):
        for length, origin, deviations, squared in _pieces(job, entry):
            total.value += origin * length + deviations
            squares.value += (origin * length + deviations * 2.0) * origin + squared
    # Halves have so few digits that float64 loses none of their variance in this form.
    mean = total.value / count
    variance = maximum(squares.value / count - mean * mean, 0.0)
    rstd = 1.0 / intrinsic("sqrt", variance + job.eps)
    _set(job.mean, variant.statistics, number, mean)
    _set(job.rstd, variant.statistics, number, rstd)
    for running, new in ((job.running_mean, mean), (job.running_var, variance * count / (count - 1.0))):
        _set(running, dtype, number, new * job.momentum + _at(running, dtype, number) * (1.0 - job.momentum))
    return mean, rstd


def _join_forward(job: Record, task: Value, variant: Variant) -> None:
    dtype, is_training = variant.parameters, variant.is_training
    for number, count in _sets(job, task):
        mean, rstd = _measured(job, variant, number, count) if is_training else _running(job, dtype, number)
        for entry, channel in _entries(job, number):
            slope = _at(job.weight, dtype, channel, 1.0) * rstd
            _set_factors(job, entry, mean, slope, _at(job.bias, dtype, channel))


def _join_backward(job: Record, task: Value, variant: Variant) -> None:
    """With n = (x − mean) · rstd and s = grad · weight: grad_x = rstd · (s − mean(s) − n · mean(s · n)).

    Outside training, the two means are left out. The weight's gradient is Σ grad · n, and the bias's Σ grad.
    With groups those are one item's, still to be added up, and so are float32.
    """
    dtype, is_training = variant.parameters, variant.is_training
    for number, count in _sets(job, task):
        saved = (_at(address, variant.statistics, number) for address in (job.mean, job.rstd))
        (mean, rstd), (slopes, moments) = saved if is_training else _running(job, dtype, number), _zeros()
        for entry, channel in _entries(job, number):
            (for_weight, for_bias), weight = _zeros(), _at(job.weight, dtype, channel, 1.0)
            for _, origin, upstream, weighted in _pieces(job, entry):
                for_weight.value += ((origin - mean) * upstream + weighted) * rstd
                for_bias.value += upstream
            for address, own, total in (
                (job.grad_weight, for_weight, moments),
                (job.grad_bias, for_bias, slopes),
            ):
                _set(address, torch.float32 if variant.has_groups else dtype, entry, own.value)
                total.value += own.value * weight
        slope, offset = -moments.value * rstd * rstd / count, -slopes.value * rstd / count
        for entry, channel in _entries(job, number):
            _set_factors(job, entry, mean, slope, offset, _at(job.weight, dtype, channel, 1.0) * rstd)


@kernel(Call, Sets, Walk)
def normalise_channels(
    job: Record, task: Value, scratch: Scratch, isa: Isa, variant: Variant, passes: tuple[str, ...]
) -> None:
    """Some of "sum", "join" and "apply". For more than one, a task's lines must be those of its sets."""
    dtype, is_backward = variant.dtype, variant.is_backward
    if "sum" in passes:
        _sum_pieces(job, walk.lines(job, task, isa, variant.are_rows, dtype), variant)
    if "join" in passes and is_backward:
        _join_backward(job, task, variant)
    elif "join" in passes:
        _join_forward(job, task, variant)
    if "apply" in passes:
        with when(job.out != 0):
            _apply_factors(job, walk.lines(job, task, isa, variant.are_rows, dtype), variant)
