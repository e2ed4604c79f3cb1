"""Layer norm's backward: all three gradients, with each row read from memory once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...._sizes import ceil_div
from ...operands import address, check_storages
from .. import isa as isas
from ..isa import Isa
from ..jit import (
    F32,
    I16,
    Pointer,
    Record,
    Schedule,
    Value,
    Variable,
    constant,
    first_lanes,
    fma,
    intrinsic,
    kernel,
    loop,
    minimum,
    narrow,
    select,
    vectors,
    when,
    widen,
)

# Rows are summed in bands, whose size follows from the shape alone, so threads do not affect any sum.
_MAX_BANDS = 64
# A band's two rows of float32 take as much memory as four rows of the input.
_MIN_BAND_ROWS = 32
# Waking a thread takes about as long as this many elements.
_MIN_BAND_ELEMENTS = 1 << 14


class _Arguments(NamedTuple):
    grad: int
    x: int
    mean: int  # float32, as are the next two
    rstd: int
    weight: int
    grad_x: int  # 0 if it is not wanted
    sums: int  # two rows of float32 for each band, for the weight and the bias; 0 if neither is wanted
    rows: int
    columns: int
    band_rows: int
    mean_spacing: float  # the relative spacing of the dtype that the mean was kept in


@kernel(_Arguments)
def layer_norm_gradients(job: Record, task: Value, scratch: Pointer, isa: Isa, dtype: torch.dtype) -> None:
    step = 2 * isa.lanes  # a whole register of halves
    share = 1.0 / job.columns.to(F32)
    weight = Pointer(job.weight, F32)
    weight_sums = Pointer(job.sums, F32) + task * job.columns * 2
    bias_sums = weight_sums + job.columns

    def one_row(row: Value) -> None:
        grad, x, grad_x = (Pointer(at, I16) + row * job.columns for at in (job.grad, job.x, job.grad_x))
        mean, rstd = Pointer(job.mean, F32)[row], Pointer(job.rstd, F32)[row]
        deviations, slopes, moments = (Variable(constant(0.0, F32, step)) for _ in range(3))

        def load(column: Value, count: Value | None, centre: Value) -> tuple[Value, Value, Value]:
            """The upstream gradient, that times the weight, and the input less `centre`."""
            upstream, value = (widen((at + column).load(step, count), dtype, isa) for at in (grad, x))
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
                (grad_x + column).store(narrow(result, dtype, isa), count)
            with when(job.sums != 0):
                for_weight, for_bias = weight_sums + column, bias_sums + column
                for_weight.store(fma(upstream, normal, for_weight.load(step, count)), count)
                for_bias.store(upstream + for_bias.load(step, count), count)

    with when(job.sums != 0):
        for column in loop(0, job.columns * 2):
            weight_sums[column] = constant(0.0, F32)
    for row in loop(task * job.band_rows, minimum((task + 1) * job.band_rows, job.rows)):
        one_row(row)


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
    kept_as, rows, columns = mean.dtype, mean.numel(), math.prod(shape)
    band_rows = max(_MIN_BAND_ROWS, _MIN_BAND_ELEMENTS // columns, ceil_div(rows, _MAX_BANDS))
    bands = ceil_div(rows, band_rows)
    factors = x.new_ones(columns, dtype=torch.float32) if weight is None else weight
    inputs = [tensor.contiguous() for tensor in (grad, x, mean.float(), rstd.float(), factors.float())]
    grad_x = x.new_empty(x.shape) if wanted[0] else None
    sums = x.new_empty(bands, 2, *shape, dtype=torch.float32) if wanted[1] or wanted[2] else None
    addresses = (0 if tensor is None else address(tensor) for tensor in (*inputs, grad_x, sums))
    layer_norm_gradients(isas.current(), x.dtype).launch(
        Schedule(bands, workers=min(bands, torch.get_num_threads())),
        (*addresses, rows, columns, band_rows, torch.finfo(kept_as).eps),
    )
    if sums is None:
        return grad_x, None, None
    # NumPy adds the bands in order. PyTorch's order can follow the number of threads.
    totals = zip(torch.from_numpy(sums.numpy().sum(0)), wanted[1:], strict=True)
    return grad_x, *(total.to(kept_as, copy=True) if is_wanted else None for total, is_wanted in totals)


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
