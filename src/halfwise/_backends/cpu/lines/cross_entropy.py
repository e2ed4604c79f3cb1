"""Cross entropy of each line of logits, and its gradient. No probability is stored.

A class's *mass* is its weight times its share of the smoothed target. The loss is −Σ mass · log softmax(x),
and its gradient is softmax(x) · Σ mass − mass.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...._internals.tensors import empty_on_cpu
from ...operands import address, in_order, new_like
from ..activations import exp_without_subnormals
from ..isa import Isa
from ..jit import (
    F32,
    I32,
    I64,
    Kernel,
    Pointer,
    Record,
    Scratch,
    Value,
    Variable,
    fma,
    kernel,
    maximum,
    minimum,
    select,
    when,
)
from . import walk
from .reductions import sums
from .softmax import log_of_total, peak_of
from .walk import Line, Shape, Step, Walk


class Targets(NamedTuple):
    target: torch.Tensor  # each line's class as int64, or a share for each logit
    weight: torch.Tensor | None
    ignore_index: int
    smoothing: float


class _Variant(NamedTuple):
    dtype: torch.dtype
    target_dtype: torch.dtype
    is_weighted: bool
    is_smoothed: bool


# The statistics have a row for each of these, with an entry for each line.
# A count is the line's share of a mean's divisor, and a scale is Σ mass / Σ exp(x − peak).
_LOSS, _COUNT, _IS_INVALID, _PEAK, _SCALE, _ROWS = range(6)


class _Arguments(NamedTuple):
    x: int
    target: int
    weight: int
    statistics: int
    lines: int
    ignore_index: int
    smoothing: float
    grad: int  # of each line's loss, in float32, or 0 if they share one
    shared_grad: float
    grad_x: int


def _statistic(job: Record, row: int) -> Pointer:
    return Pointer(job.statistics, F32) + job.lines * row


def _weighted(job: Record, step: Step, share: Value, variant: _Variant) -> Value:
    return share * step.by_place(Pointer(job.weight, variant.dtype)) if variant.is_weighted else share


def _target(job: Record, line: Line, variant: _Variant) -> tuple[Callable[[Step], Value], Value | None]:
    """Each class's share, and the chosen class if that is what the target names."""
    if variant.target_dtype is not torch.int64:
        return lambda step: step.load(Pointer(job.target, variant.target_dtype)), None
    chosen = line.get(Pointer(job.target, I64))
    return lambda step: select(step.places() == chosen.to(I32), 1.0, 0.0), chosen


def _mass(job: Record, step: Step, share: Value, variant: _Variant) -> Value:
    if variant.is_smoothed:
        share = fma(share, (1.0 - job.smoothing).to(F32), job.smoothing.to(F32) / job.length.to(F32))
    return _weighted(job, step, share, variant)


@kernel(_Arguments, Walk)
def cross_entropy_lines(
    job: Record, task: Value, scratch: Scratch, isa: Isa, are_rows: bool, variant: _Variant
) -> None:
    x = Pointer(job.x, variant.dtype)

    def one(line: Line) -> None:
        peak, (shares, chosen) = peak_of(line, x), _target(job, line, variant)

        def terms(step: Step) -> list[Value]:
            shifted, mass = step.load(x) - peak, _mass(job, step, shares(step), variant)
            weighted = mass * shifted
            if chosen is not None and not variant.is_smoothed:
                weighted = select(shares(step) == 0.0, 0.0, weighted)  # another class may be masked with −∞
            return [
                exp_without_subnormals(shifted),
                mass,
                weighted,
                _weighted(job, step, shares(step), variant),
            ]

        total, mass, weighted, count = line.sums(terms, 4)
        # LLVM drops each sum that is known another way.
        if chosen is not None and not variant.is_weighted:
            mass = count = peak.like(1.0)
        if chosen is not None and are_rows and not variant.is_smoothed:
            place = minimum(maximum(chosen, 0), job.length - 1)
            if variant.is_weighted:
                mass = count = Pointer(job.weight, variant.dtype)[place]
            weighted = mass * (x[line.start + place] - peak)
        found = {
            _LOSS: mass * log_of_total(total) - weighted,
            _COUNT: peak.like(1.0),
            _IS_INVALID: peak.like(0.0),
        }
        if chosen is not None:
            is_invalid = select((chosen < 0) | (chosen >= job.length), 1.0, 0.0)
            found |= {_COUNT: count, _IS_INVALID: is_invalid}
            found = {row: select(chosen == job.ignore_index, 0.0, value) for row, value in found.items()}
        for row, value in (found | {_PEAK: peak, _SCALE: mass / total}).items():
            line.put(_statistic(job, row), value)

    for line in walk.lines(job, task, isa, are_rows, variant.dtype):
        one(line)


@kernel(_Arguments, Walk)
def cross_entropy_gradient(
    job: Record, task: Value, scratch: Scratch, isa: Isa, are_rows: bool, variant: _Variant
) -> None:
    x, grad_x = Pointer(job.x, variant.dtype), Pointer(job.grad_x, variant.dtype)
    for line in walk.lines(job, task, isa, are_rows, variant.dtype):
        peak, scale = (line.get(_statistic(job, row)) for row in (_PEAK, _SCALE))
        (shares, chosen), upstream = _target(job, line, variant), Variable(peak.like(job.shared_grad.to(F32)))
        with when(job.grad != 0):
            upstream.value = line.get(Pointer(job.grad, F32))
        grad = upstream.value if chosen is None else select(chosen == job.ignore_index, 0.0, upstream.value)
        for step in line.steps():
            mass = _mass(job, step, shares(step), variant)
            step.store(grad_x, fma(exp_without_subnormals(step.load(x) - peak), scale, -mass) * grad)


def class_dim(x: torch.Tensor) -> int:
    return int(x.dim() > 1)


def _run(function: Kernel, x: torch.Tensor, targets: Targets, statistics: torch.Tensor, *last: float) -> None:
    target, weight, ignore_index, smoothing = targets
    variant = _Variant(x.dtype, target.dtype, weight is not None, smoothing != 0)
    _copies, addresses = in_order(x, target, weight, statistics)
    launch = walk.bind(function, Shape.along(x.shape, class_dim(x)), variant)
    launch.run(*addresses, statistics.shape[1], ignore_index, smoothing, *last)


class Losses(NamedTuple):
    statistics: torch.Tensor  # for `backward`
    total: float
    divisor: float  # of a mean

    def each(self) -> torch.Tensor:
        return self.statistics[_LOSS]


def forward(x: torch.Tensor, targets: Targets) -> Losses | None:
    """Of valid shapes and dtypes. None if a class is out of range."""
    lines = x.numel() // x.shape[class_dim(x)]
    statistics, totals = (
        empty_on_cpu((_ROWS, lines), (lines, 1), torch.float32),
        empty_on_cpu((3,), (1,), torch.float32),
    )
    _run(cross_entropy_lines, x, targets, statistics, 0, 0.0, 0)
    total, divisor, invalid = sums(statistics.data_ptr(), Shape(3, lines, 1), totals).tolist()
    return None if invalid else Losses(statistics, total, divisor)


def backward(
    grad: torch.Tensor | float, x: torch.Tensor, targets: Targets, statistics: torch.Tensor
) -> torch.Tensor:
    """The gradient of `x`, from that of each line's loss: one for all, or contiguous float32."""
    grad_x, upstream = new_like(x), (address(grad), 0.0) if isinstance(grad, torch.Tensor) else (0, grad)
    _run(cross_entropy_gradient, x, targets, statistics, *upstream, grad_x.data_ptr())
    return grad_x
