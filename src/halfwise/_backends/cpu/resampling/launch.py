"""The entry points. Each takes an ATen operator's arguments, and returns None to leave it to PyTorch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._internals.tensors import empty_on_cpu, suggested_format
from ...._sizes import ceil_div
from ...operands import address, check_storages
from ...strides import channels_last_strides, contiguous_strides
from .. import isa as isas
from ..jit import Launch, Schedule
from ..lines import walk
from . import matrices
from .separable import Variant, resample

# About 5 µs of work, which repays waking a thread.
_TASK_ELEMENTS = 1 << 14
# Of a matrix, and of the float32 row that a thread blends. It bounds the memory that a plan keeps.
_MOST_ENTRIES = 1 << 18

# A function of `matrices`, with its arguments: the size, the new size, and any others.
_Axis = tuple[Any, ...]


@functools.lru_cache(maxsize=64)
def _plan(
    axes: tuple[_Axis, ...],
    is_backward: bool,
    planes: int,
    channels: int,
    dtype: torch.dtype,
    isa: isas.Isa,
    threads: int,
) -> Launch:
    made = [make(*arguments) for make, *arguments in axes]
    down, across = (each.transposed() if is_backward else each for each in made)
    (new_height, height), (new_width, width) = down.shape, across.shape
    rows, work = planes * new_height, planes * channels * (height * width + new_height * new_width)
    task_rows = ceil_div(rows, max(1, min(work // _TASK_ELEMENTS, 4 * threads)))
    tasks, slots = ceil_div(rows, task_rows), 1 << (down.widest_row() - 1).bit_length()
    columns_first = channels == 1 and new_height >= 2 * height and slots * new_width <= _MOST_ENTRIES
    slots, wide = slots if columns_first else 1, walk.widest(isa, dtype)
    variant = Variant(dtype, channels > 1, wide.is_paired and channels % wide.width == 0, columns_first)
    scratch = {"wide": width * channels, "blended": slots * new_width, "tags": 2 * slots}
    sizes = height, width, new_height, new_width, channels, rows, task_rows, slots
    arguments = *down.compressed(), *across.compressed(), *sizes
    return resample.bind(Schedule(tasks, min(tasks, threads), scratch), arguments, isa, variant)


def _resampled(x: Tensor, model: Tensor, axes: Sequence[_Axis] | None, is_backward: bool) -> Tensor | None:
    """The result has the memory format that `model` suggests."""
    if axes is None or x.dim() not in (3, 4) or (x.dtype, x.shape[:-2]) != (model.dtype, model.shape[:-2]):
        return None
    sizes, resized = ([axis[place] for axis in axes] for place in ((2, 1) if is_backward else (1, 2)))
    shape, layout = (*x.shape[:-2], *resized), suggested_format(model)
    if list(x.shape[-2:]) != sizes or min(*sizes, *resized) < 1:
        return None
    channels = 1 if layout is torch.contiguous_format else x.shape[1]
    if (
        max(x.numel(), math.prod(shape)) < walk.MIN_ELEMENTS
        or max(*sizes, *resized) * channels > _MOST_ENTRIES
    ):
        return None
    check_storages(x)
    strides = contiguous_strides if layout is torch.contiguous_format else channels_last_strides
    dense, out = x.contiguous(memory_format=layout), empty_on_cpu(shape, strides(shape), x.dtype)
    call = tuple(axes), is_backward, math.prod(shape[:-2]) // channels, channels, x.dtype
    _plan(*call, isas.current(), torch.get_num_threads()).run(address(dense), out.data_ptr())
    return out


def _linear_axes(
    shape: Sequence[int], resized: Sequence[int], corners: bool, *scales: Any
) -> list[_Axis] | None:
    if (len(shape), len(resized)) != (4, 2):
        return None
    return [(matrices.linear, shape[2 + i], resized[i], corners, scales[i]) for i in range(2)]


def bilinear(
    x: Tensor, resized: Sequence[int], align_corners: bool, scales_h: Any = None, scales_w: Any = None
) -> Tensor | None:
    return _resampled(x, x, _linear_axes(x.shape, resized, align_corners, scales_h, scales_w), False)


def bilinear_backward(
    grad: Tensor,
    resized: Sequence[int],
    shape: Sequence[int],
    align_corners: bool,
    scales_h: Any = None,
    scales_w: Any = None,
) -> Tensor | None:
    if grad.shape[:2] != tuple(shape[:2]):
        return None
    return _resampled(grad, grad, _linear_axes(shape, resized, align_corners, scales_h, scales_w), True)


def _pooling_axes(
    x: Tensor,
    windows: Sequence[int],
    strides: Sequence[int] = (),
    paddings: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> list[_Axis] | None:
    settings = windows, strides or windows, paddings
    if x.dim() < 3 or divisor == 0 or any(len(each) not in (1, 2) for each in settings):
        return None
    axes = []
    for dim, own_divisor in ((0, divisor), (-1, divisor and 1)):
        size, (window, stride, padding) = x.shape[-2:][dim], (each[dim] for each in settings)
        if min(window, stride) < 1 or not 0 <= padding <= window // 2:
            return None
        resized = (size + 2 * padding - window + (stride - 1) * ceil_mode) // stride + 1
        resized -= ceil_mode and (resized - 1) * stride >= size + padding  # no window starts in the padding
        if resized * window > _MOST_ENTRIES:
            return None
        axes.append((matrices.pooling, size, resized, window, stride, padding, counts_padding, own_divisor))
    return axes


def average_pool(x: Tensor, *settings: Any) -> Tensor | None:
    return _resampled(x, x, _pooling_axes(x, *settings), False)


def average_pool_backward(grad: Tensor, x: Tensor, *settings: Any) -> Tensor | None:
    return _resampled(grad, x, _pooling_axes(x, *settings), True)


def _adaptive_axes(x: Tensor, resized: Sequence[int]) -> list[_Axis] | None:
    if x.dim() < 3 or len(resized) != 2:
        return None
    return [(matrices.adaptive, x.shape[dim], resized[dim]) for dim in (-2, -1)]


def adaptive_pool(x: Tensor, resized: Sequence[int]) -> Tensor | None:
    return _resampled(x, x, _adaptive_axes(x, resized), False)


def adaptive_pool_backward(grad: Tensor, x: Tensor) -> Tensor | None:
    return _resampled(grad, x, _adaptive_axes(x, grad.shape[-2:]), True)
