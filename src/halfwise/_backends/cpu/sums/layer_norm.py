"""Layer norm's backward: all three gradients, with each row read from memory once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...operands import address, check_storages
from .. import isa as isas
from ..isa import Isa
from ..jit import (
    F32,
    Matrix,
    Pointer,
    Record,
    Scratch,
    Value,
    Variable,
    constant,
    first_lanes,
    fma,
    intrinsic,
    kernel,
    select,
    vectors,
    when,
)
from . import bands


class _Arguments(NamedTuple):
    grad: int
    x: int
    mean: int  # float32, as are the next two
    rstd: int
    weight: int
    grad_x: int  # 0 if it is not wanted
    mean_spacing: float  # the relative spacing of the dtype that the mean was kept in


@kernel(_Arguments, bands.Bands)
def layer_norm_gradients(job: Record, task: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype) -> None:
    """With n = (x − mean) · rstd and s = grad · weight: grad_x = rstd · (s − mean(s) − n · mean(s · n)).

    The weight's gradient is the sum of grad · n over the rows, and the bias's that of grad.
    """
    step = isa.lanes * 4 // dtype.itemsize  # a whole register, before it is widened
    share = 1.0 / job.columns.to(F32)
    weight = Pointer(job.weight, F32)

    def one_row(row: Value, sums: Matrix) -> None:
        grad, x, grad_x = (Pointer(at, dtype) + row * job.columns for at in (job.grad, job.x, job.grad_x))
        mean, rstd = Pointer(job.mean, F32)[row], Pointer(job.rstd, F32)[row]
        deviations, slopes, moments = (Variable(constant(0.0, F32, step)) for _ in range(3))

        def load(column: Value, count: Value | None, centre: Value) -> tuple[Value, Value, Value]:
            """The upstream gradient, that times the weight, and the input less `centre`."""
            upstream, value = ((at + column).load(step, count) for at in (grad, x))
            centred = value - centre
            if count is not None:
                centred = first_lanes(centred, count, 0.0)
            return upstream, upstream * (weight + column).load(step, count), centred

        for column, count in vectors(job.columns, step):
            _, slope, centred = load(column, count, mean)
            deviations.value = deviations.value + centred
            slopes.value = slopes.value + slope
            moments.value = fma(slope, centred, moments.value)
        # The forward pass rounded the mean. Far from zero that is a large share of the spread, so undo it.
        lost = deviations.value.sum() * share
        lost = select(
            intrinsic("fabs", lost) <= intrinsic("fabs", mean) * job.mean_spacing.to(F32), lost, 0.0
        )
        mean_slope = slopes.value.sum() * share
        mean_moment = (moments.value.sum() * share - lost * mean_slope) * rstd

        for column, count in vectors(job.columns, step):
            upstream, slope, centred = load(column, count, mean + lost)
            normal = centred * rstd
            with when(job.grad_x != 0):
                result = fma(normal, -mean_moment * rstd, (slope - mean_slope) * rstd)
                (grad_x + column).store(result, count)
            with when(job.sums != 0):
                for_weight, for_bias = sums.at(0, column), sums.at(1, column)
                for_weight.store(fma(upstream, normal, for_weight.load(step, count)), count)
                for_bias.store(upstream + for_bias.load(step, count), count)

    for row, sums in bands.each_row(job, task, 2):
        one_row(row, sums)


def layer_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    shape: Sequence[int],
    mean: torch.Tensor,
    rstd: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    wanted: Sequence[bool],
) -> tuple[torch.Tensor | None, ...] | None:
    """The gradients of the input, the weight and the bias, each only if `wanted`."""
    if not _is_valid(grad, x, tuple(shape), mean, rstd, weight, bias, wanted):
        return None
    check_storages(grad, x, mean, rstd, weight)
    kept_as, columns = mean.dtype, math.prod(shape)
    factors = x.new_ones(columns, dtype=torch.float32) if weight is None else weight
    inputs = [tensor.contiguous() for tensor in (grad, x, mean.float(), rstd.float(), factors.float())]
    grad_x = x.new_empty(x.shape) if wanted[0] else None
    settings = (torch.get_num_threads(), isas.current(), x.dtype)
    launch, count = bands.plan(layer_norm_gradients, mean.numel(), columns, 2, *settings)
    sums = x.new_empty(count if any(wanted[1:]) else 0, 2, *shape, dtype=torch.float32)
    grad_x_at = 0 if grad_x is None else grad_x.data_ptr()
    launch.run(*map(address, inputs), grad_x_at, torch.finfo(kept_as).eps, sums.data_ptr())
    totals = zip(bands.totals(sums, kept_as), wanted[1:], strict=True)
    return grad_x, *(total if is_wanted else None for total, is_wanted in totals)


def _is_valid(
    grad: torch.Tensor,
    x: torch.Tensor,
    shape: tuple[int, ...],
    mean: torch.Tensor,
    rstd: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    wanted: Sequence[bool],
) -> bool:
    if not (shape and x.numel()) or x.shape[-len(shape) :] != shape:
        return False
    if (grad.dtype, grad.shape) != (x.dtype, x.shape):
        return False
    # Under autocast the parameters are float32, and then so are the statistics.
    if mean.dtype not in (x.dtype, torch.float32) or rstd.dtype is not mean.dtype:
        return False
    if not mean.numel() == rstd.numel() == x.numel() // math.prod(shape):
        return False
    return all(
        not is_wanted if parameter is None else (parameter.dtype, parameter.shape) == (mean.dtype, shape)
        for parameter, is_wanted in zip((weight, bias), wanted[1:], strict=True)
    )
