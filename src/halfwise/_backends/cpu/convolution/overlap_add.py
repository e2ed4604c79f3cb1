"""Spreading features over an image with few channels, or from few pixels.

Each feature pixel times the whole weight gives a patch of the image. A task adds the patches that meet its
part of the image into a float32 canvas, which has a margin so that none needs clipping, and then rounds it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...._sizes import ceil_div, even_block, round_up
from ..gemm.arguments import Rectangle
from ..gemm.partition import worker_count
from ..isa import Isa
from ..jit import (
    I64,
    Matrix,
    Pointer,
    Record,
    Schedule,
    Scratch,
    Value,
    clear,
    kernel,
    loop,
    maximum,
    minimum,
    select,
    stack_array,
    subroutine,
)
from . import implicit
from .epilogue import finish
from .implicit import Product
from .operand import (
    Call,
    Operand,
    described_at,
    group_of,
    operand,
    place_of,
    plain,
    plain_offset,
    stretches,
    unmerged,
)
from .shapes import Settings, Sizes, Target, dense

# The floats that a canvas should have, and may have. Neither depends on threads, so no sum's order does.
_CANVAS_FLOATS = 1 << 13
_MAX_CANVAS_FLOATS = 1 << 19
# Rows and columns of the product at a time.
_SIDE = 384


class Views(NamedTuple):
    """The addresses of three operands' words, which say where in the canvas something lies."""

    by_feature_words: int  # the corner of a feature pixel's patch
    by_tap_words: int  # a channel and tap, from that corner
    by_pixel_words: int  # a pixel of the image


class Bands(NamedTuple):
    """A task is some channels of some whole images, or of a band of lines along one image's first axis."""

    task_channels: int
    task_images: int
    task_lines: int
    lines: int
    feature_lines: int
    line_pixels: int
    line_features: int
    taps: int
    tap_major: int  # whether columns are numbered as [tap][channel], or else as [channel][tap]
    stride: int  # these three are along the first axis
    padding: int
    reach: int
    line_floats: int
    canvas_floats: int


class Layout(NamedTuple):
    views: tuple[Operand, ...]
    sizes: tuple[int, ...]
    schedule: Schedule


def lay_out(
    features: Sizes, weight: Sizes, image: Sizes, tap_major: bool, flipped: bool, s: Settings, target: Target
) -> Layout | None:
    """Choose the canvas and tasks, or None if even a narrow band is too large.

    `flipped` reverses the taps.
    """
    isa = target.isa
    reach = [(taps - 1) * dilation for taps, dilation in zip(weight[2:], s.dilation, strict=True)]
    full = [
        max((features[2 + i] - 1) * s.stride[i] + reach[i] + 1, s.padding[i] + image[2 + i])
        for i in range(len(reach))
    ]
    taps, line_floats = math.prod(weight[2:]), math.prod(full[1:])
    channels = even_block(weight[1], isa.block_columns if tap_major else ceil_div(_SIDE, taps), 1)
    # A patch that straddles two bands is computed for both, so a band is many patches high.
    lines = even_block(image[2], max(_CANVAS_FLOATS // (channels * line_floats), 8 * reach[0], 1), 1)
    height = min(lines + 2 * reach[0], full[0])
    images = 1
    if lines == image[2]:
        images = even_block(image[0], max(_CANVAS_FLOATS // (channels * height * line_floats), 1), 1)
    canvas = dense((channels, images, height, *full[1:]), False)
    if math.prod(canvas.shape) > _MAX_CANVAS_FLOATS:
        return None

    by_channel, by_image, *strides = canvas.strides
    corners = [plain(n, step * at) for n, step, at in zip(features[2:], s.stride, strides, strict=True)]
    moves = [plain(n, step * at) for n, step, at in zip(weight[2:], s.dilation, strides, strict=True)]
    if flipped:
        moves = [move._replace(origin=move.pixels - 1, step=-1) for move in moves]
    pixels = unmerged([plain(image[0], by_image), *map(plain, image[2:], strides)], channels, by_channel)
    each_channel = plain(weight[1], by_channel)
    views = (
        operand([plain(image[0], by_image), *corners], 1, 0),
        operand([*moves, each_channel] if tap_major else [each_channel, *moves], 1, 0),
        pixels._replace(offset=sum(pad * at for pad, at in zip(s.padding, strides, strict=True))),
    )
    rows, depth = math.prod(features) // features[1], weight[0] // s.groups
    sides = round_up(min(rows, _SIDE), isa.tile_rows), round_up(min(channels * taps, _SIDE), isa.tile_columns)
    product = Product(rows, weight[1] * taps, depth, False, False, *sides, implicit.block_depth(depth, isa))
    bands = Bands(
        *(channels, images, lines, image[2], features[2], math.prod(image[3:]), math.prod(features[3:])),
        *(taps, tap_major, s.stride[0], s.padding[0], reach[0], line_floats, math.prod(canvas.shape)),
    )
    tasks = s.groups * ceil_div(weight[1], channels) * ceil_div(image[0], images) * ceil_div(image[2], lines)
    workers = min(worker_count(rows * math.prod(weight), target.threads), tasks)
    scratch = implicit.scratch_for(product, target) | {"canvas": bands.canvas_floats + isa.lanes}
    return Layout(views, (*product, *bands), Schedule(tasks, workers, scratch))


@kernel(Call, Views, Product, Bands)
def overlap_add(job: Record, number: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype) -> None:
    """A is the features, and B is the weight, whose pixels are the image's channels and the taps."""
    out = described_at(job.out_words)
    ranges = []
    for size, part in (
        (job.lines, job.task_lines),
        (out.pixels0, job.task_images),
        (out.channels, job.task_channels),
    ):
        parts = (size + part - 1) // part
        first, number = number % parts * part, number // parts
        ranges.append((first, minimum(size - first, part)))
    (line, lines), (image, images), (channel, channels) = ranges
    group = number

    canvas = scratch.canvas
    clear(canvas, job.canvas_floats, isa.lanes)
    by_feature, by_tap, by_pixel = (described_at(getattr(job, name)) for name in Views._fields)
    # The canvas's first line, counted with the padding; and where a canvas of the whole tensor would start.
    top = maximum(line + job.padding - job.reach, 0)
    origin = canvas + -(channel * by_pixel.channel_stride + image * by_pixel.stride0 + top * job.line_floats)

    first_line = (top + job.stride - 1) // job.stride
    end_line = minimum((line + lines - 1 + job.padding) // job.stride + 1, job.feature_lines)
    for each, count in _runs(image, images, (first_line == 0) & (end_line == job.feature_lines)):
        first_row = (each * job.feature_lines + first_line) * job.line_features
        end_row = ((each + count - 1) * job.feature_lines + end_line) * job.line_features
        for row in loop(first_row, end_row, job.task_rows):
            for column, width in _columns(job, channel, channels, out.channels):
                task = Rectangle(row, minimum(end_row - row, job.task_rows), column, width)
                for strip, sums in implicit.strips(job, group, task, scratch, dtype, isa):
                    _add_patches(by_feature, by_tap, origin, strip, sums, isa)

    pixel = (image * job.lines + line) * job.line_pixels
    for before, length, place in stretches(out, place_of(out, pixel), images * lines * job.line_pixels):
        sums = origin + (by_pixel.offset + channel * by_pixel.channel_stride + plain_offset(by_pixel, place))
        done = Rectangle(channel, channels, pixel + before, length)
        finish(
            job, group, group_of(job, "out", group, dtype), done, Matrix(sums, by_pixel.channel_stride), isa
        )


def _runs(image: Value, images: Value, whole: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over images whose features follow each other: all at once, unless some lines fall in padding."""
    count = select(whole, images, 1)
    for first in loop(image, image + images, count):
        yield first, count


def _columns(job: Record, channel: Value, channels: Value, total: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over the columns of some of the `total` channels, as a first column and a count."""
    tap_major = job.tap_major != 0
    each = select(tap_major, 1, job.taps)
    for tap in loop(0, select(tap_major, job.taps, 1)):
        end = tap * total + (channel + channels) * each
        for column in loop(end - channels * each, end, job.task_columns):
            yield column, minimum(end - column, job.task_columns)


@subroutine
def _add_patches(
    by_feature: Record, by_tap: Record, origin: Pointer, strip: Rectangle, sums: Matrix, isa: Isa
) -> None:
    row, rows, column, columns = strip
    corners = stack_array(I64, isa.tile_rows)
    for before, length, place in stretches(by_feature, place_of(by_feature, row), rows):
        for i in loop(0, length):
            corners[before + i] = plain_offset(by_feature, place) + i * by_feature.stride3
    step = by_tap.stride3
    for before, length, place in stretches(by_tap, place_of(by_tap, column), columns):
        whole = select(step == 1, length & -isa.lanes, 0)
        for i in loop(0, rows):
            source = sums.at(i, before)
            target = origin + (corners[i] + by_tap.offset + plain_offset(by_tap, place))
            for at in loop(0, whole, isa.lanes):
                (target + at).store((target + at).load(isa.lanes) + (source + at).load(isa.lanes))
            for at in loop(whole, length):
                target[at * step] += source[at]
