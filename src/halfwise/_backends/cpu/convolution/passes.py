"""The three sums that convolutions are made of, as launches of the kernels.

A weight of shape [feature channels, image channels in a group, *taps] relates an image to its features.
A convolution correlates an image, and its input's gradient spreads features back over one. A transposed
convolution is the same two the other way round.
"""

import itertools
import math
from typing import NamedTuple

from . import route
from .operand import Axis, Filters, Operand, by_pixel, operand, plain_axes
from .route import Step
from .shapes import Settings, Strided, Target


class Pass(NamedTuple):
    steps: list[Step]
    has_gaps: bool = False  # whether some of the output is reached by no tap, and so is not written


def correlate(image: Strided, weight: Strided, features: Strided, settings: Settings, target: Target) -> Pass:
    """Features from an image."""
    if step := route.by_flipped_patches(image, weight, features, settings, target):
        return Pass([step])
    windows, out = _windows(image, weight, features, settings), by_pixel(features, settings.groups)
    return Pass([route.over_windows(windows, _filters(weight), out, settings.groups, target)])


def spread(features: Strided, weight: Strided, image: Strided, settings: Settings, target: Target) -> Pass:
    """An image from features.

    The image's pixels that are a stride apart all meet the same taps. Each such phase is a correlation with
    a stride of 1, so no zero is inserted and nothing is added up in memory.
    """
    if step := route.by_patches(features, weight, image, settings, target):
        return Pass([step])
    groups = settings.groups
    by_dimension = [_phases(features, weight, image, settings, i) for i in range(len(settings.stride))]
    channels = features.shape[1] // groups
    steps = []
    for phase in itertools.product(*by_dimension):
        reads, taps, writes = zip(*phase, strict=True)
        windows = operand([plain_axes(features)[0], *reads], channels, features.strides[1])
        out = operand([plain_axes(image)[0], *writes], image.shape[1] // groups, image.strides[1])
        filters = Filters(weight.strides[0], weight.strides[1], taps, channels * weight.strides[0])
        steps.append(route.over_windows(windows, filters, out, groups, target))
    return Pass(steps, len(steps) < math.prod(map(min, settings.stride, image.shape[2:])))


def weight_gradient(
    image: Strided, features: Strided, weight: Strided, settings: Settings, target: Target
) -> Pass:
    """The sum over the batch and the pixels, which together are K."""
    windows, factor = _windows(image, weight, features, settings), by_pixel(features, settings.groups)
    return Pass([route.over_pixels(windows, factor, _filters(weight), settings.groups, target)])


def bias_gradient(grad: Strided, target: Target) -> Pass:
    return Pass([route.channel_sums(grad, target)])


def _filters(weight: Strided) -> Filters:
    return Filters(weight.strides[1], weight.strides[0], plain_axes(weight)[1:])


def _windows(image: Strided, weight: Strided, features: Strided, s: Settings) -> Operand:
    batch, *axes = plain_axes(image)
    for i, (pixels, taps) in enumerate(zip(features.shape[2:], weight.shape[2:], strict=True)):
        axes[i] = Axis(pixels, axes[i].stride, axes[i].size, s.stride[i], taps, s.dilation[i], -s.padding[i])
    return operand([batch, *axes], weight.shape[1], image.strides[1])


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
