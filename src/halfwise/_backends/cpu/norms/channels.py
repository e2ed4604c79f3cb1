"""Batch and group norm, and so instance norm: checking a call, and running its passes.

The entry points take ATen's arguments. The statistics are `statistics_as`, or else like the parameters.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._internals.tensors import empty_on_cpu, suggested_format
from ...._sizes import ceil_div
from ...operands import address, address_to_write, check_storages, in_order
from ...strides import Sizes, channels_last_strides, contiguous_layout, contiguous_strides
from .. import isa as isas
from ..jit import Launch, Schedule
from ..lines import walk
from ..sums import bands
from . import moments
from .parameters import statistics_dtype

# Positions in a piece. Channels-last, that many rows stay in the L2 cache while their columns are walked.
_ROW_PIECE, _COLUMN_PIECE = 4096, 256
# Channels-last, prefetching doubles the speed from memory, and costs a tenth in the cache.
_MOST_CACHED_ELEMENTS = 1 << 21
# About 5 µs of joining, which repays waking a thread.
_TASK_PIECES = 4096
# 128 KiB of halves, which stay in the L2 cache from the first pass to the third.
_TASK_ELEMENTS = 1 << 16
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
# Group norm's, even in dimensions of size 1.
_GRADIENT_KEEPS_STRIDES = torch.__version__ >= "2.14"


class _Plan(NamedTuple):
    launches: list[Launch]
    sums: int  # entries in each table
    factors: int
    layout: torch.memory_format
    out: tuple[Sizes, Sizes]


@functools.lru_cache(maxsize=256)
def _cached_plan(
    shape: Sizes,
    strides: Sizes,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    groups: int | None,
    is_training: bool,
    is_backward: bool,
    isa: isas.Isa,
    threads: int,
) -> _Plan | None:
    model = torch.empty_strided(shape, strides, device="meta")
    layout = suggested_format(model)
    formats = {each for each in _FORMATS if model.is_contiguous(memory_format=each)}
    # Batch norm has two ways to tell a format, which differ where sizes are 1.
    if groups is None and formats - {layout}:
        return None
    items, channels, positions = shape[0], shape[1], math.prod(shape[2:])
    channels_last = layout is not torch.contiguous_format or positions == 1
    if channels_last and groups is None:
        items, positions = 1, items * positions
    lines = (
        walk.Shape(items, positions, channels)
        if channels_last
        else walk.Shape(items * channels, positions, 1)
    )
    piece = _ROW_PIECE if lines.inner == 1 else _COLUMN_PIECE
    pieces = ceil_div(positions, piece)
    count, members = (channels, (items, 1)) if groups is None else (items * groups, (1, channels // groups))
    sums, steps = items * channels * pieces, (1, channels) if channels_last else (pieces, 1)
    task_sets = ceil_div(count, max(1, min(threads, sums // _TASK_PIECES)))
    sets, cut = (
        moments.Sets(count, task_sets, *members, channels, *steps),
        walk.cut(lines, piece, isa, threads),
    )
    are_rows = lines.inner == 1
    prefetches = not are_rows and math.prod(shape) > _MOST_CACHED_ELEMENTS
    variant = moments.Variant(*dtypes, are_rows, groups is not None, is_training, is_backward, prefetches)
    passes: tuple[str, ...] = ("sum", "join", "apply") if is_training or is_backward else ("join", "apply")
    # Stretches of memory that hold whole sets: a group, or with the channels last an item.
    parts = 1 if groups is None else items if channels_last else count
    if parts >= 2 * threads:
        per_task = max(1, min(_TASK_ELEMENTS * parts // math.prod(shape), parts // (2 * threads)))
        sets, cut = (
            sets._replace(task_sets=count // parts * per_task),
            cut._replace(task_units=cut.units // parts * per_task),
        )
        tasks = {passes: ceil_div(parts, per_task)}
    else:
        walked = ceil_div(cut.units, cut.task_units)
        tasks = {(name,): ceil_div(count, task_sets) if name == "join" else walked for name in passes}
    launches = [
        moments.normalise_channels.bind(
            Schedule(number, min(number, threads)), (*sets, *cut), isa, variant, names
        )
        for names, number in tasks.items()
    ]
    out = (contiguous_strides if layout is torch.contiguous_format else channels_last_strides)(shape)
    if _GRADIENT_KEEPS_STRIDES and groups and is_backward and layout in formats:
        out = tuple(strides)
    return _Plan(launches, sums, count * members[1], layout, (tuple(shape), out))


def _plan(
    x: Tensor,
    grad: Tensor | None,
    kept_as: torch.dtype | None,
    statistics_as: torch.dtype | None,
    groups: int | None,
    is_training: bool,
) -> _Plan | None:
    """Without `groups`, it is batch norm's. None leaves the call to PyTorch."""
    # PyTorch's backward rounds along the way, even with float32 statistics, so ours takes every size.
    if kept_as is None or x.numel() < (walk.MIN_ELEMENTS if grad is None else 1):
        return None
    if grad is not None and (grad.dtype, grad.shape) != (x.dtype, x.shape):
        return None
    call = (
        x.shape,
        x.stride(),
        (x.dtype, kept_as, statistics_as or kept_as),
        groups,
        is_training,
        grad is not None,
    )
    return _cached_plan(*call, isas.current(), torch.get_num_threads())


def _run(plan: _Plan, x: Tensor, grad: Tensor | None, others: Sequence[float], is_wanted: bool = True) -> Any:
    """The output or the input's gradient. `others` are the fields of a `Call`, from the weight on."""
    check_storages(x, grad)
    x = x.contiguous(memory_format=plan.layout)
    grad = None if grad is None else grad.contiguous(memory_format=plan.layout)
    out = empty_on_cpu(*plan.out, x.dtype) if is_wanted else None
    tables = empty_on_cpu((3 * plan.sums + 4 * plan.factors,), (1,), torch.float32)
    tensors = address(x), 0 if grad is None else address(grad), 0 if out is None else out.data_ptr()
    sums_at = tables.data_ptr()
    for launch in plan.launches:
        launch.run(*tensors, sums_at, sums_at + 3 * plan.sums * tables.itemsize, *others)
    return out


def _new_pair(shape: Sizes, dtype: Any) -> tuple[list[Tensor], list[int]]:
    pair = [empty_on_cpu(*contiguous_layout(shape), dtype) for _ in range(2)]
    return pair, [each.data_ptr() for each in pair]


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    statistics_as: torch.dtype | None = None,
) -> tuple[Tensor, ...] | None:
    running = [each for each in (running_mean, running_var) if each is not None]
    # With no eps, PyTorch has its own rule for a variance of 0.
    if x.dim() < 2 or len(running) not in ((0, 2) if training else (2,)) or not eps > 0:
        return None
    kept_as = statistics_dtype(x, x.shape[1:2], weight, bias, *running)
    if not (plan := _plan(x, None, kept_as, statistics_as, None, training)) or not all(
        map(Tensor.is_contiguous, running)
    ):
        return None
    locate = address_to_write if training else address
    running_at = [locate(each, each.nbytes) for each in running] or [0, 0]
    _copies, parameters = in_order(weight, bias)
    statistics, statistics_at = _new_pair((x.shape[1] * training,), statistics_as or kept_as)
    return _run(plan, x, None, (*parameters, *running_at, *statistics_at, 0, 0, momentum, eps)), *statistics


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
    reserve: Tensor | None = None,
    statistics_as: torch.dtype | None = None,
) -> tuple[Tensor | None, ...] | None:
    used = (mean, rstd) if training else (running_mean, running_var)
    if x.dim() < 2 or used[0] is None or used[1] is None:
        return None
    kept_as = statistics_dtype(x, x.shape[1:2], weight, *() if statistics_as else used)
    if not (plan := _plan(x, grad, kept_as, statistics_as, None, training)):
        return None
    _copies, (weight_at, *used_at) = in_order(weight, *used)
    sums, sums_at = _new_pair(x.shape[1:2], kept_as)
    grad_x = _run(plan, x, grad, (weight_at, 0, *used_at, *used_at, *sums_at, 0.0, eps), wanted[0])
    return grad_x, *[each if is_wanted else None for each, is_wanted in zip(sums, wanted[1:], strict=True)]


def _are_groups(x: Tensor, items: int, channels: int, positions: int, groups: int) -> bool:
    is_shaped = x.shape[:2] == (items, channels) and x.numel() == items * channels * positions
    return is_shaped and groups > 0 and channels % groups == 0


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    items: int,
    channels: int,
    positions: int,
    groups: int,
    eps: float,
    statistics_as: torch.dtype | None = None,
) -> tuple[Tensor, ...] | None:
    kept_as = statistics_dtype(x, (channels,), weight, bias)
    if not (
        _are_groups(x, items, channels, positions, groups)
        and (plan := _plan(x, None, kept_as, statistics_as, groups, True))
    ):
        return None
    _copies, parameters = in_order(weight, bias)
    statistics, statistics_at = _new_pair((items, groups), statistics_as or kept_as)
    return _run(plan, x, None, (*parameters, 0, 0, *statistics_at, 0, 0, 0.0, eps)), *statistics


def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    items: int,
    channels: int,
    positions: int,
    groups: int,
    wanted: Sequence[bool],
    statistics_as: torch.dtype | None = None,
) -> tuple[Tensor | None, ...] | None:
    shape, kept = ((channels,), [weight]) if statistics_as else ((items, groups), [mean, rstd])
    kept_as: Any = statistics_dtype(x, shape, *kept)
    if not (
        _are_groups(x, items, channels, positions, groups)
        and (plan := _plan(x, grad, kept_as, statistics_as, groups, True))
    ):
        return None
    if any(wanted[1:]) if weight is None else (weight.dtype, weight.shape) != (kept_as, (channels,)):
        return None
    _copies, (weight_at, *statistics_at) = in_order(weight, mean, rstd)
    sums = bands.new_sums(2, items, channels)
    sums_at = sums.data_ptr(), sums.data_ptr() + sums.nbytes // 2
    grad_x = _run(plan, x, grad, (weight_at, 0, 0, 0, *statistics_at, *sums_at, 0.0, 0.0), wanted[0])
    return grad_x, *[bands.total(sums, i, (channels,), kept_as) if wanted[1 + i] else None for i in range(2)]
