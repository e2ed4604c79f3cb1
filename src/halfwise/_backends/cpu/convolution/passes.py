"""The three sums that convolutions are made of, as launches of the kernels.

A weight of shape [feature channels, image channels in a group, *taps] relates an image to its features.
A convolution correlates an image, and its input's gradient spreads features back over one. A transposed
convolution is the same two the other way round.
"""

import array
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..isa import Isa
from ..jit import Kernel, Schedule
from . import depthwise, halo, implicit
from .operand import Axis, Operand, operand, plain
from .shapes import Settings, Strided


class Target(NamedTuple):
    dtype: torch.dtype
    isa: Isa
    threads: int


class Launch(NamedTuple):
    bound: Callable[..., None]
    swapped: bool  # whether the windows are B
    words: Sequence[object]  # which the kernel reads by address

    def run(self, windows: int, factor: int, out: int, bias: int) -> None:
        """On checked addresses. `windows` is the tensor that is read through the taps."""
        if self.swapped:
            windows, factor = factor, windows
        self.bound(windows, factor, out, bias)


class Pass(NamedTuple):
    launches: list[Launch]
    has_gaps: bool = False  # whether some of the output is reached by no tap, and so is not written


def correlate(image: Strided, weight: Strided, features: Strided, settings: Settings, target: Target) -> Pass:
    """Features from an image."""
    windows = _windows(image, weight, features, settings)
    filters = _Filters(weight.strides[1], weight.strides[0], _plain_axes(weight)[1:])
    return Pass([_filter(windows, filters, _pixels(features, settings.groups), settings.groups, target)])


def spread(features: Strided, weight: Strided, image: Strided, settings: Settings, target: Target) -> Pass:
    """An image from features.

    The image's pixels that are a stride apart all meet the same taps. Each such phase is a correlation with
    a stride of 1, so no zero is inserted and nothing is added up in memory.
    """
    groups = settings.groups
    by_dimension = [_phases(features, weight, image, settings, i) for i in range(len(settings.stride))]
    channels = features.shape[1] // groups
    launches = []
    for phase in itertools.product(*by_dimension):
        reads, taps, writes = zip(*phase, strict=True)
        windows = operand([_plain_axes(features)[0], *reads], channels, features.strides[1])
        out = operand([_plain_axes(image)[0], *writes], image.shape[1] // groups, image.strides[1])
        filters = _Filters(weight.strides[0], weight.strides[1], taps, channels * weight.strides[0])
        launches.append(_filter(windows, filters, out, groups, target))
    return Pass(launches, len(launches) < math.prod(map(min, settings.stride, image.shape[2:])))


def weight_gradient(
    image: Strided, features: Strided, weight: Strided, settings: Settings, target: Target
) -> Pass:
    """The sum over the batch and the pixels, which together are K."""
    groups = settings.groups
    windows, factor = _windows(image, weight, features, settings), _pixels(features, groups)
    filters = _Filters(weight.strides[1], weight.strides[0], _plain_axes(weight)[1:])
    if windows.channels == factor.channels == 1:
        out = operand(filters.taps, 1, weight.strides[0])
        if launch := _depthwise(windows, factor, out, groups, True, target):
            return Pass([launch])
    out = filters.matching(windows, factor.channels)._replace(channels_inner=False)
    sizes = (groups, factor.channels, windows.window, windows.pixels)
    product, schedule = implicit.cut(*sizes, (True, True), target.threads, target.isa)
    kernel = implicit.implicit(target.isa, target.dtype)
    return Pass([_bind(kernel, schedule, [each.words() for each in (factor, windows, out)], product, swapped=True)])


def bias_gradient(grad: Strided, target: Target) -> Pass:
    channels = grad.shape[1]
    each = _pixels(grad, channels)
    launch = _depthwise(each, each, operand([], 1, 1), channels, True, target)
    assert launch, "a block without taps always fits"
    return Pass([launch])


class _Filters(NamedTuple):
    """A weight, by which of its channels are summed over and which are written."""

    summed_stride: int
    written_stride: int
    taps: Sequence[Axis]
    group_stride: int | None = None  # if groups do not follow each other along the written channels

    def matching(self, windows: Operand, written: int) -> Operand:
        """With a pixel for each of the window's positions, in their order."""
        summed = plain(windows.channels, self.summed_stride)
        axes = [*self.taps, summed] if windows.channels_inner else [summed, *self.taps]
        matrix = operand(axes, written, self.written_stride)
        return matrix if self.group_stride is None else matrix._replace(group_stride=self.group_stride)


def _plain_axes(tensor: Strided) -> list[Axis]:
    """All but the channels."""
    return [plain(tensor.shape[i], tensor.strides[i]) for i in (0, *range(2, len(tensor.shape)))]


def _pixels(tensor: Strided, groups: int) -> Operand:
    return operand(_plain_axes(tensor), tensor.shape[1] // groups, tensor.strides[1])


def _windows(image: Strided, weight: Strided, features: Strided, s: Settings) -> Operand:
    batch, *axes = _plain_axes(image)
    tapped = [
        Axis(features.shape[2 + i], a.stride, a.size, s.stride[i], weight.shape[2 + i], s.dilation[i], -s.padding[i])
        for i, a in enumerate(axes)
    ]
    return operand([batch, *tapped], weight.shape[1], image.strides[1])


def _phases(
    features: Strided, weight: Strided, image: Strided, settings: Settings, dimension: int
) -> list[tuple[Axis, Axis, Axis]]:
    """Along one dimension, each phase that has taps: as an axis of the features, weight and image."""
    stride, padding, dilation = (values[dimension] for values in settings[:3])
    (count, feature_stride), (taps, tap_stride), (size, image_stride) = (
        (tensor.shape[2 + dimension], tensor.strides[2 + dimension]) for tensor in (features, weight, image)
    )
    common = math.gcd(stride, dilation)
    period = stride // common  # taps this far apart land on one phase
    phases = []
    for tap in range(min(taps, period)):
        shift, first = divmod(tap * dilation - padding, stride)
        if pixels := len(range(first, size, stride)):
            used = len(range(tap, taps, period))
            read = Axis(pixels, feature_stride, count, 1, used, -dilation // common, -shift)
            picked = Axis(used, tap_stride, taps, step=period, origin=tap)
            phases.append((read, picked, Axis(pixels, image_stride, size, step=stride, origin=first)))
    return phases


def _filter(windows: Operand, filters: _Filters, out: Operand, groups: int, target: Target) -> Launch:
    """Each pixel's sum over its window. The product is turned so that its columns lie along memory."""
    weight = filters.matching(windows, out.channels)
    is_depthwise = windows.channels == out.channels == 1
    if is_depthwise and (launch := _depthwise(windows, weight, out, groups, False, target)):
        return launch
    by_pixel = out.channels_inner
    sides = (out.pixels, out.channels) if by_pixel else (out.channels, out.pixels)
    sums_pixels = (not by_pixel, by_pixel)
    product, schedule = implicit.cut(groups, *sides, windows.window, sums_pixels, target.threads, target.isa)
    kernel = implicit.implicit(target.isa, target.dtype)
    operands = (windows, weight, out) if by_pixel else (weight, windows, out)
    return _bind(kernel, schedule, [each.words() for each in operands], product, swapped=not by_pixel)


def _depthwise(
    windows: Operand, factor: Operand, out: Operand, groups: int, sums_pixels: bool, target: Target
) -> Launch | None:
    inner = operand(windows.axes, groups, windows.group_stride).channels_inner
    operands = [
        each._replace(channels=groups, channel_stride=each.group_stride, channels_inner=inner)
        for each in (windows, factor, out)
    ]
    layout = halo.lay_out(operands[0], sums_pixels, target.threads, target.isa)
    if layout is None:
        return None
    kernel = (depthwise.summed if sums_pixels else depthwise.filtered)(target.isa, target.dtype)
    tables = [*(each.words() for each in (*operands, layout.extended)), layout.taps]
    return _bind(kernel, layout.schedule, tables, layout.blocks, swapped=False)


def _bind(
    kernel: Kernel, schedule: Schedule, tables: Sequence[list[int]], sizes: Sequence[int], swapped: bool
) -> Launch:
    """The kernel's last arguments are the addresses of `tables`, and then `sizes`."""
    words = [array.array("q", table) for table in tables]
    return Launch(kernel.bind(schedule, (*(each.buffer_info()[0] for each in words), *sizes)), swapped, words)
