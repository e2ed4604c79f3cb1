"""Layer norm and RMS norm, which is the same without a mean. Each row is read from memory once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._internals.tensors import empty_on_cpu
from ...operands import in_order, new_like
from ...strides import Sizes, contiguous_layout
from .. import isa as isas
from ..isa import Isa
from ..jit import (
    F32,
    Launch,
    Pointer,
    Record,
    Scratch,
    Value,
    Variable,
    constant,
    fma,
    intrinsic,
    kernel,
    maximum,
    select,
    when,
)
from ..lines import walk
from ..lines.walk import Line, Step, Walk
from ..sums import bands
from .parameters import statistics_dtype


class _Variant(NamedTuple):
    dtype: torch.dtype
    weight: torch.dtype | None
    bias: torch.dtype | None
    statistics: torch.dtype
    centres: bool
    keeps: bool  # whether each task first widens the parameters


def _parameter(
    address: Value, dtype: torch.dtype | None, absent: float, row: Line, kept: Pointer | None
) -> Callable[[Step], Value]:
    if dtype is None:
        return lambda step: constant(absent, F32, step.lanes.width)
    if kept is None:
        return lambda step: step.by_place(Pointer(address, dtype))
    for step in row.steps():
        step.keep(kept, step.by_place(Pointer(address, dtype)))
    return lambda step: step.kept(kept)


class _Forward(NamedTuple):
    x: int
    weight: int
    bias: int
    out: int
    mean: int
    rstd: int
    eps: float


@kernel(_Forward, Walk)
def normalise_rows(
    job: Record, task: Value, scratch: Scratch, isa: Isa, are_rows: bool, variant: _Variant
) -> None:
    """out = (x − mean) · rstd · weight + bias"""
    x, out = Pointer(job.x, variant.dtype), Pointer(job.out, variant.dtype)
    any_row, length = Line.row(job.length, isa, variant.dtype), job.length.to(F32)
    weight = _parameter(job.weight, variant.weight, 1.0, any_row, scratch.weight if variant.keeps else None)
    bias = _parameter(job.bias, variant.bias, -0.0, any_row, scratch.bias if variant.keeps else None)

    def moments(line: Line, origin: Value) -> tuple[Value, Value]:
        def terms(step: Step) -> list[Value]:
            deviation = step.load(x) - origin
            return [deviation, deviation * deviation]

        first, second = (total / length for total in line.sums(terms, 2))
        return (origin + first, second - first * first) if variant.centres else (origin, second)

    for line in walk.lines(job, task, isa, are_rows, variant.dtype):
        mean, variance = map(Variable, moments(line, constant(0.0, F32)))
        # Far from zero, that variance has cancelled.
        with when(mean.value * mean.value > variance.value * 4.0):
            mean.value, variance.value = moments(line, mean.value)
        centre, rstd = mean.value, 1.0 / intrinsic("sqrt", maximum(variance.value, 0.0) + job.eps.to(F32))
        line.put(Pointer(job.mean, variant.statistics), centre)
        line.put(Pointer(job.rstd, variant.statistics), rstd)
        for step in line.steps():
            step.store(out, fma((step.load(x) - centre) * rstd, weight(step), bias(step)))


class _Backward(NamedTuple):
    grad: int
    x: int
    mean: int
    rstd: int
    weight: int
    grad_x: int  # 0 if it is not wanted


@kernel(_Backward, bands.Bands)
def row_gradients(job: Record, task: Value, scratch: Scratch, isa: Isa, variant: _Variant) -> None:
    """With n = (x − mean) · rstd and s = grad · weight: grad_x = rstd · (s − mean(s) − n · mean(s · n)).

    The weight's gradient is the sum of grad · n over the rows, and the bias's that of grad.
    """
    grad, x, grad_x = (Pointer(at, variant.dtype) for at in (job.grad, job.x, job.grad_x))
    any_row, share = Line.row(job.columns, isa, variant.dtype), 1.0 / job.columns.to(F32)
    weight = _parameter(job.weight, variant.weight, 1.0, any_row, scratch.weight if variant.keeps else None)

    def one(row: Value, sums: list[Pointer]) -> None:
        line = Line.row(job.columns, isa, variant.dtype, row)
        mean, rstd = (line.get(Pointer(at, variant.statistics)) for at in (job.mean, job.rstd))

        def terms(step: Step) -> list[Value]:
            slope, centred = step.load(grad) * weight(step), step.load(x) - mean
            return [centred, slope, slope * centred]

        deviations, slopes, moments = line.sums(terms, 3)
        lost = mean_slope = constant(0.0, F32)
        if variant.centres:
            mean_slope = slopes * share
        if variant.statistics is not torch.float32:  # far from zero, rounding lost much of the spread
            spacing = intrinsic("fabs", mean) * torch.finfo(variant.statistics).eps
            lost = select(intrinsic("fabs", deviations * share) <= spacing, deviations * share, 0.0)
        mean_moment = (moments * share - lost * mean_slope) * rstd
        for step in line.steps():
            upstream, normal = step.load(grad), (step.load(x) - (mean + lost)) * rstd
            with when(job.grad_x != 0):
                step.store(grad_x, fma(normal, -mean_moment, fma(upstream, weight(step), -mean_slope)) * rstd)
            with when(job.sums != 0):
                for total, factor in zip(sums, (normal, normal.like(1.0)), strict=False):
                    step.keep(total, fma(upstream, factor, step.kept(total)))
        with when((job.sums != 0) & (((row + 1) % job.band_rows == 0) | (row + 1 == job.rows))):
            for step in any_row.steps():  # into the order of memory
                for total in sums:
                    step.store(total, step.kept(total))

    for row, sums in bands.each_row(job, task, 2):
        one(row, [sums.at(number) for number in range(1 + variant.centres)])


def fits(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> torch.dtype | None:
    """The dtype of the statistics, or None unless the call is valid and not empty."""
    shape = tuple(shape)
    return (
        statistics_dtype(x, shape, *parameters)
        if shape and x.shape[-len(shape) :] == shape and x.numel()
        else None
    )


def _dtype_of(parameter: Tensor | None) -> torch.dtype | None:
    return None if parameter is None else parameter.dtype


@functools.lru_cache(maxsize=256)
def _plan(
    shape: Sizes, rank: int, isa: Isa, threads: int, *variant: Any
) -> tuple[Launch, tuple[Sizes, Sizes]]:
    """A forward pass, and the layout of its statistics."""
    lines = walk.Shape.along(shape, len(shape) - rank, len(shape) - 1)
    scratch = walk.kept_rows(lines.length, "weight", "bias")
    launch = walk.bind(normalise_rows, lines, _Variant._make((*variant, bool(scratch))), scratch=scratch)
    return launch, contiguous_layout((*shape[:-rank], *[1] * rank))


def forward(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    kept_as: torch.dtype = torch.float32,
    centres: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of a call that `fits`: the output, the mean and the reciprocal deviation."""
    variant = x.dtype, _dtype_of(weight), _dtype_of(bias), kept_as, centres
    launch, layout = _plan(x.shape, len(shape), isas.current(), torch.get_num_threads(), *variant)
    _copies, addresses = in_order(x, weight, bias)
    out, mean, rstd = new_like(x), empty_on_cpu(*layout, kept_as), empty_on_cpu(*layout, kept_as)
    launch.run(*addresses, out.data_ptr(), mean.data_ptr(), rstd.data_ptr(), eps)
    return out, mean, rstd


def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...] | None:
    if x.numel() < walk.MIN_ELEMENTS or not (kept_as := fits(x, shape, weight, bias)):
        return None
    return forward(x, shape, weight, bias, eps, kept_as, centres=True)


def backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
    centres: bool = True,
) -> tuple[Tensor | None, ...] | None:
    """The gradients of the input, the weight and the bias, each only if `wanted`."""
    kept_as, columns = statistics_dtype(x, mean.shape, mean, rstd), math.prod(shape)
    given = fits(x, shape, weight, bias)
    if (
        not (kept_as and given)
        or mean.numel() * columns != x.numel()
        or (grad.dtype, grad.shape) != (x.dtype, x.shape)
    ):
        return None
    if (wanted[1] and weight is None) or (wanted[2] and bias is None):
        return None
    scratch = walk.kept_rows(columns, "weight")
    variant = _Variant(x.dtype, _dtype_of(weight), None, kept_as, centres, bool(scratch))
    settings = (torch.get_num_threads(), isas.current(), variant)
    launch, count = bands.plan(row_gradients, mean.numel(), columns, 2, *settings, scratch=scratch)
    _copies, addresses = in_order(grad, x, mean, rstd, weight)
    grad_x, sums = new_like(x) if wanted[0] else None, bands.new_sums(2 * any(wanted[1:]), count, columns)
    launch.run(*addresses, 0 if grad_x is None else grad_x.data_ptr(), sums.data_ptr())
    return grad_x, *[bands.total(sums, i, tuple(shape), given) if wanted[1 + i] else None for i in range(2)]
