"""Which kernel computes a sum. It follows from shape and layout, and never from a timing."""

import dataclasses
import math
from array import array
from typing import NamedTuple

from ..gemm import Form, plan_product
from ..gemm.skinny import MAX_ROWS
from ..jit import Launch
from . import depthwise, halo, implicit, overlap_add
from .operand import Filters, Operand, by_pixel, operand, plain, plain_axes, unmerged
from .shapes import Settings, Strided, Target

# Fewer lines than this leave most of a register tile empty.
_FEW = 16
# More phases than a stride of 3 × 3 has each cost a launch, and a pass over the features.
_MANY_PHASES = 9


class Step(NamedTuple):
    launch: Launch  # takes the addresses of A, B, the output and the bias
    swapped: bool = False  # whether the tensor that is read through the taps is B


def over_windows(windows: Operand, filters: Filters, out: Operand, groups: int, target: Target) -> Step:
    """Each pixel's sum over its window. The product is turned so that its columns lie along memory."""
    weight = filters.matching(windows, out.channels)
    is_depthwise = windows.channels == out.channels == 1
    if is_depthwise and (step := _depthwise(windows, weight, out, groups, False, target)):
        return step
    suits_gemm = groups == 1 and (out.channels_inner or out.pixels <= MAX_ROWS)
    if suits_gemm and (step := _plain_product(windows, weight, out, target)):
        return step
    if out.channels_inner:
        return _implicit(windows, weight, out, groups, (False, True), target)
    return _implicit(weight, windows, out, groups, (True, False), target)._replace(swapped=True)


def over_pixels(windows: Operand, factor: Operand, out: Filters, groups: int, target: Target) -> Step:
    """Each window position's sum over all pixels, times each of the factor's channels."""
    if windows.channels == factor.channels == 1:
        each_channel = operand(out.taps, 1, out.written_stride)
        if step := _depthwise(windows, factor, each_channel, groups, True, target):
            return step
    matrix = out.matching(windows, factor.channels)._replace(channels_inner=False)
    return _implicit(factor, windows, matrix, groups, (True, True), target)._replace(swapped=True)


def channel_sums(tensor: Strided, target: Target) -> Step:
    """Each channel's sum over all pixels. It is run without a factor."""
    each = by_pixel(tensor, tensor.shape[1])
    step = _depthwise(each, each, operand([], 1, 1), tensor.shape[1], True, target)
    assert step, "a block without taps always fits"
    return step


def by_patches(
    features: Strided, weight: Strided, image: Strided, settings: Settings, target: Target
) -> Step | None:
    """An image from features by overlap and add, if that suits them."""
    if not _suits_overlap_add(features, weight, settings):
        return None
    return _overlap_add(features, weight, image, False, settings, target)


def by_flipped_patches(
    image: Strided, weight: Strided, features: Strided, settings: Settings, target: Target
) -> Step | None:
    """Very few features from many channels. With a stride of 1, that is a spread with the taps reversed."""
    written, summed, *taps = weight.shape
    if settings.groups * max(settings.stride) > 1 or math.prod(taps) == 1 or written > min(4, summed // 8):
        return None
    sides = zip(taps, settings.dilation, settings.padding, strict=True)
    padding = tuple((count - 1) * dilation - pad for count, dilation, pad in sides)
    # Without padding, a small image has many more pixels than its features.
    if min(padding) < 0 or math.prod(image.shape[2:]) > 2 * math.prod(features.shape[2:]):
        return None
    turned = Strided(*((sizes[1], sizes[0], *sizes[2:]) for sizes in weight))
    return _overlap_add(image, turned, features, True, settings._replace(padding=padding), target)


def _overlap_add(
    features: Strided, weight: Strided, image: Strided, flipped: bool, settings: Settings, target: Target
) -> Step | None:
    written, *taps = map(plain, weight.shape[1:], weight.strides[1:])
    tap_major = written.stride == 1 and written.pixels >= _FEW  # so that the weight is read in place
    shapes = (features.shape, weight.shape, image.shape)
    layout = overlap_add.lay_out(*shapes, tap_major, flipped, settings, target)
    if layout is None:
        return None
    a = by_pixel(features, settings.groups)
    b = operand([*taps, written] if tap_major else [written, *taps], a.channels, weight.strides[0])
    out = unmerged(plain_axes(image), weight.shape[1], image.strides[1])
    tables = [each.words() for each in (a, b, out, *layout.views)]
    return Step(
        overlap_add.overlap_add.bind(layout.schedule, (*tables, *layout.sizes), target.isa, target.dtype)
    )


def _suits_overlap_add(features: Strided, weight: Strided, settings: Settings) -> bool:
    """Whether phases would have too few pixels or channels to repay gathering their operands."""
    summed, written = weight.shape[0] // settings.groups, weight.shape[1]
    if math.prod(map(min, settings.stride, weight.shape[2:])) > _MANY_PHASES and written < _FEW:
        return True
    if math.prod(weight.shape[2:]) == 1 or summed == written == 1:
        return False
    return math.prod(features.shape) // features.shape[1] < _FEW or (written < _FEW and summed >= 4 * written)


def _implicit(
    a: Operand, b: Operand, out: Operand, groups: int, sums_pixels: tuple[bool, bool], target: Target
) -> Step:
    rows, depth = (a.window, a.pixels) if sums_pixels[0] else (a.pixels, a.window)
    columns = b.window if sums_pixels[1] else b.pixels
    product, schedule = implicit.cut(groups, rows, columns, depth, sums_pixels, target)
    arguments = (a.words(), b.words(), out.words(), *product)
    return Step(implicit.implicit.bind(schedule, arguments, target.isa, target.dtype))


def _plain_product(windows: Operand, weight: Operand, out: Operand, target: Target) -> Step | None:
    """The sum by `gemm`, if all three are matrices: as with a 1 × 1 filter, or one as large as the image."""
    if any(
        axis.is_padded or (axis.taps > 1 and (axis.pixels > 1 or axis.dilation < 0)) for axis in windows.axes
    ):
        return None
    taps = [plain(axis.taps, axis.dilation * axis.stride) for axis in windows.axes if axis.taps > 1]
    window = Filters(windows.channel_stride, 0, taps).matching(windows, 1)
    rows = operand([axis._replace(taps=1) for axis in windows.axes], 1, 0, windows.offset)
    if any(each.offset or each.axes[-1].pixels != each.pixels for each in (rows, window, weight, out)):
        return None
    dtype, depth, shape = target.dtype, windows.window, (out.pixels, out.channels)
    a = (dtype, (out.pixels, depth), (rows.axes[-1].stride, window.axes[-1].stride))
    b = (dtype, (depth, out.channels), (weight.axes[-1].stride, weight.channel_stride))
    result = (dtype, shape, (out.axes[-1].stride, out.channel_stride))
    bias = (dtype, shape[1:], (1,))
    plan = plan_product(Form.MM, a, b, bias, result, "none", target.isa, target.threads, False)
    if plan is None:
        return None
    unscaled = (0, 0, 1.0, 1.0)  # the rest of `gemm`'s `Call`
    return Step(
        dataclasses.replace(plan.launch, arguments=(*unscaled, *plan.launch.arguments)), plan.transposed
    )


def _depthwise(
    windows: Operand, factor: Operand, out: Operand, groups: int, sums_pixels: bool, target: Target
) -> Step | None:
    inner = operand(windows.axes, groups, windows.group_stride).channels_inner
    operands = [
        each._replace(channels=groups, channel_stride=each.group_stride, channels_inner=inner)
        for each in (windows, factor, out)
    ]
    layout = halo.lay_out(operands[0], sums_pixels, target)
    if layout is None:
        return None
    kernel = depthwise.summed if sums_pixels else depthwise.filtered
    tables = [*(each.words() for each in (*operands, layout.extended)), array("q", layout.taps)]
    return Step(kernel.bind(layout.schedule, (*tables, *layout.blocks), target.isa, target.dtype))
