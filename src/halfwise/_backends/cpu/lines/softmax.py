"""Softmax and log-softmax, and their gradients."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...operands import in_order, new_like
from ..activations import exp_without_subnormals, log_of_normal
from ..isa import Isa
from ..jit import (
    F32,
    Kernel,
    Launch,
    Pointer,
    Record,
    Scratch,
    Value,
    constant,
    fma,
    intrinsic,
    kernel,
    maximum,
    select,
)
from . import walk
from .walk import Line, Shape, Step, Walk


class _Forward(NamedTuple):
    x: int
    out: int


def peak_of(line: Line, x: Pointer) -> Value:
    """The largest element. It passes over a NaN, which then spoils the sum of the exponentials."""
    return line.extreme(lambda step: step.load(x), maximum, constant(-math.inf, F32))


def log_of_total(total: Value) -> Value:
    """Of exponentials among which the peak's is 1."""
    return select(total != total, total, log_of_normal(total))


def _exponentials(line: Line, x: Pointer, kept: Pointer | None) -> tuple[Callable[[Step], Value], ...]:
    """exp(x − peak), for a first pass along the line and for a second, which may find them `kept`."""
    peak = peak_of(line, x)

    def computed(step: Step) -> Value:
        result = exp_without_subnormals(step.load(x) - peak)
        if kept:
            step.keep(kept, result)
        return result

    return computed, lambda step: step.kept(kept) if kept else computed(step)


@kernel(_Forward, Walk)
def softmax_lines(
    job: Record, task: Value, scratch: Scratch, isa: Isa, are_rows: bool, dtype: torch.dtype, keeps: bool
) -> None:
    """out = exp(x − peak) / Σ exp(x − peak)"""
    x, out = Pointer(job.x, dtype), Pointer(job.out, dtype)

    def one(line: Line) -> None:
        first, again = _exponentials(line, x, scratch.kept if keeps else None)
        share = 1.0 / line.sum(first)
        for step in line.steps():
            step.store(out, again(step) * share)

    for line in walk.lines(job, task, isa, are_rows, dtype):
        one(line)


@kernel(_Forward, Walk)
def log_softmax_lines(
    job: Record, task: Value, scratch: Scratch, isa: Isa, are_rows: bool, dtype: torch.dtype
) -> None:
    """out = x − peak − log Σ exp(x − peak)"""
    x, out = Pointer(job.x, dtype), Pointer(job.out, dtype)

    def one(line: Line) -> None:
        peak = peak_of(line, x)
        remainder = log_of_total(line.sum(lambda step: exp_without_subnormals(step.load(x) - peak)))
        for step in line.steps():
            step.store(out, step.load(x) - peak - remainder)

    for line in walk.lines(job, task, isa, are_rows, dtype):
        one(line)


class _Backward(NamedTuple):
    grad: int
    kept: int  # softmax's output, or log-softmax's input
    out: int


@kernel(_Backward, Walk)
def softmax_gradient(
    job: Record, task: Value, scratch: Scratch, isa: Isa, are_rows: bool, dtype: torch.dtype
) -> None:
    """out = y · (grad − Σ grad · y)"""
    grad, y, out = (Pointer(at, dtype) for at in (job.grad, job.kept, job.out))

    def one(line: Line) -> None:
        weighted, total = line.sums(lambda step: [step.load(grad) * step.load(y), step.load(y)], 2)
        # Rounded, the probabilities no longer add up to 1, and the gradient of one near 1 would be all error.
        mean = select(intrinsic("fabs", total - 1.0) <= torch.finfo(dtype).eps, weighted / total, weighted)
        for step in line.steps():
            step.store(out, step.load(y) * (step.load(grad) - mean))

    for line in walk.lines(job, task, isa, are_rows, dtype):
        one(line)


@kernel(_Backward, Walk)
def log_softmax_gradient(
    job: Record, task: Value, scratch: Scratch, isa: Isa, are_rows: bool, dtype: torch.dtype, keeps: bool
) -> None:
    """out = grad − softmax(x) · Σ grad"""
    grad, x, out = (Pointer(at, dtype) for at in (job.grad, job.kept, job.out))

    def one(line: Line) -> None:
        first, again = _exponentials(line, x, scratch.kept if keeps else None)
        # In one loop, the two sums would not fit Arm's registers.
        total, upstream = line.sum(first), line.sum(lambda step: step.load(grad))
        factor = -upstream / total
        for step in line.steps():
            step.store(out, fma(again(step), factor, step.load(grad)))

    for line in walk.lines(job, task, isa, are_rows, dtype):
        one(line)


def softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor | None:
    if x.numel() < walk.MIN_ELEMENTS or half_to_float or not (shape := walk.shape_along(x, dim)):
        return None
    return _run(_with_kept_exponentials(softmax_lines, shape, x.dtype), x)


def log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor | None:
    if half_to_float or not (shape := walk.shape_along(x, dim)):
        return None
    return _run(walk.bind(log_softmax_lines, shape, x.dtype), x)


def softmax_backward(
    grad: torch.Tensor, y: torch.Tensor, dim: int, input_dtype: torch.dtype
) -> torch.Tensor | None:
    if not (grad.dtype is y.dtype is input_dtype and grad.shape == y.shape):
        return None
    shape = walk.shape_along(y, dim)
    return shape and _run(walk.bind(softmax_gradient, shape, y.dtype), grad, y)


def log_softmax_backward(grad: torch.Tensor, x: torch.Tensor, dim: int) -> torch.Tensor:
    """From the input, which is like `grad`. The rounded output would give probabilities 3% off."""
    shape = Shape.along(x.shape, dim % x.dim())
    return _run(_with_kept_exponentials(log_softmax_gradient, shape, x.dtype), grad, x)


def _with_kept_exponentials(function: Kernel, shape: Shape, dtype: torch.dtype) -> Launch:
    scratch = walk.kept_rows(shape.length, "kept") if shape.inner == 1 else ()
    return walk.bind(function, shape, dtype, bool(scratch), scratch=scratch)


def _run(launch: Launch, *inputs: torch.Tensor) -> torch.Tensor:
    (_copies, addresses), out = in_order(*inputs), new_like(inputs[0])
    launch.run(*addresses, out.data_ptr())
    return out
