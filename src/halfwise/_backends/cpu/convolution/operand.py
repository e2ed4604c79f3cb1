"""A tensor seen as a matrix of pixels by window positions, which is never built in full.

A pixel is a place in a grid of up to four dimensions. A window position is a channel and a tap, and a tap
shifts the pixel. One form describes every tensor of a convolution. The input has the filter's taps. The
output has one tap. So has the weight, whose "pixels" are the input's window positions.
"""

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..jit import I64, Number, Pointer, Record, Value, Variable, minimum, repeat_while, select
from .shapes import Strided

# The dimensions that may have taps. Dimension 0 is the batch.
SPATIAL = (1, 2, 3)
# Fewer halves than this, side by side, are not worth copying as a vector.
SHORTEST_RUN = 8


class Axis(NamedTuple):
    """Pixel p and tap t read index origin + p · step + t · dilation, or zero if it is not in range(size)."""

    pixels: int
    stride: int  # in memory
    size: int
    step: int = 1
    taps: int = 1
    dilation: int = 1
    origin: int = 0

    @property
    def is_padded(self) -> bool:
        reach = (self.taps - 1) * self.dilation
        last = self.origin + (self.pixels - 1) * self.step + max(reach, 0)
        return self.origin + min(reach, 0) < 0 or last >= self.size

    @property
    def is_plain(self) -> bool:
        return self.taps == 1 and not self.is_padded


def plain(pixels: int, stride: int) -> Axis:
    return Axis(pixels, stride, pixels)


class Operand(NamedTuple):
    """A tensor as a matrix.

    Strides count elements. Pixels and taps are numbered with the last axis fastest.
    """

    axes: tuple[Axis, ...]
    offset: int
    group_stride: int
    channels: int  # in a group
    channel_stride: int
    # Whether a block is copied as [pixel][tap][channel], or else as [channel][tap][pixel].
    # Window positions are numbered in that order.
    channels_inner: bool

    @property
    def pixels(self) -> int:
        return math.prod(axis.pixels for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def window(self) -> int:
        return self.channels * self.taps

    def words(self) -> "array[int]":
        """The values of `_FIELDS`."""
        last = self.axes[-1]
        inner_stride = self.channel_stride if self.channels_inner else last.stride
        is_matrix = inner_stride == 1 and all(axis.is_plain for axis in self.axes)
        is_padded = any(axis.is_padded for axis in self.axes)
        return array("q", [*self[1:], self.taps, is_matrix, is_padded, *itertools.chain(*self.axes)])


_FIELDS = (
    *Operand._fields[1:],
    *("taps", "is_matrix", "is_padded"),
    *(f"{name}{number}" for number in (0, *SPATIAL) for name in Axis._fields),
)


def operand(axes: Sequence[Axis], channels: int, channel_stride: int, offset: int = 0) -> Operand:
    """An operand with as few axes as will do, so that the last is long. `channels` are one group's."""
    kept: list[Axis] = []
    for axis in axes:
        if axis.is_plain:
            offset += axis.origin * axis.stride
            axis = plain(axis.pixels, axis.step * axis.stride)
            if axis.pixels == 1:
                continue
            if kept and kept[-1].is_plain and kept[-1].stride == axis.pixels * axis.stride:
                axis = plain(kept.pop().pixels * axis.pixels, axis.stride)
        kept.append(axis)
    four = (*(plain(1, 1),) * (4 - len(kept)), *kept)
    last = four[-1]
    if channel_stride == 1 and channels >= SHORTEST_RUN:
        channels_inner = True
    else:  # where neither way is contiguous, the longer one has less overhead
        channels_inner = last.pixels < min(SHORTEST_RUN, channels) and all(axis.taps == 1 for axis in four)
    return Operand(four, offset, channels * channel_stride, channels, channel_stride, channels_inner)


def unmerged(axes: Sequence[Axis], channels: int = 1, channel_stride: int = 0) -> Operand:
    """An operand with the batch as axis 0, the others last, and pixels inner."""
    four = (axes[0], *(plain(1, 0),) * (4 - len(axes)), *axes[1:])
    return Operand(four, 0, channels * channel_stride, channels, channel_stride, False)


class Filters(NamedTuple):
    """A weight, by which of its channels are summed over and which are written."""

    summed_stride: int
    written_stride: int
    taps: Sequence[Axis]
    group_stride: int | None = None  # if groups do not follow each other along the written channels

    def matching(self, windows: Operand, written: int) -> Operand:
        """The weight as an operand, with a pixel for each of the window's positions, in their order."""
        summed = plain(windows.channels, self.summed_stride)
        axes = [*self.taps, summed] if windows.channels_inner else [summed, *self.taps]
        matrix = operand(axes, written, self.written_stride)
        return matrix if self.group_stride is None else matrix._replace(group_stride=self.group_stride)


def plain_axes(tensor: Strided) -> list[Axis]:
    """An axis for each dimension but the channels."""
    return [plain(tensor.shape[i], tensor.strides[i]) for i in (0, *range(2, len(tensor.shape)))]


def by_pixel(tensor: Strided, groups: int) -> Operand:
    return operand(plain_axes(tensor), tensor.shape[1] // groups, tensor.strides[1])


class Call(NamedTuple):
    """The first arguments of every kernel: the tensors' addresses, and then those of their `words()`."""

    a: int
    b: int
    out: int
    bias: int  # 0 if there is none
    a_words: int
    b_words: int
    out_words: int


class Group(NamedTuple):
    """One group of an operand, in generated code."""

    described: Record
    start: Pointer


def group_of(job: Record, name: str, group: Number, dtype: torch.dtype) -> Group:
    """One group of the operand "a", "b" or "out"."""
    described = described_at(getattr(job, f"{name}_words"))
    start = Pointer(getattr(job, name), dtype) + (described.offset + group * described.group_stride)
    return Group(described, start)


def described_at(address: Value) -> Record:
    """In generated code, an operand from the address of its `words()`."""
    return Record(Pointer(address, I64), dict.fromkeys(_FIELDS, I64))


def place_of(described: Record, pixel: Value) -> list[Value]:
    """A pixel's index along each axis."""
    place = []
    for pixels in (described.pixels3, described.pixels2, described.pixels1):
        place.append(pixel % pixels)
        pixel = pixel // pixels
    return [pixel, *place[::-1]]


def plain_offset(described: Record, place: Sequence[Value]) -> Value:
    """Where a pixel is, in an operand with only plain axes."""
    offsets = [index * getattr(described, f"stride{number}") for number, index in enumerate(place)]
    return sum(offsets[1:], offsets[0])


def stretches(
    described: Record, start: Sequence[Value], pixels: Value
) -> Iterator[tuple[Value, Value, list[Value]]]:
    """A loop over `pixels` pixels from the place `start`, in stretches along the last axis.

    Each comes as the number of pixels before it, its length, and its first place.
    """
    done, indices = Variable(0), [Variable(index) for index in start]
    for _ in repeat_while(lambda: done.value < pixels):
        before, place = done.value, [index.value for index in indices]
        length = minimum(described.pixels3 - place[3], pixels - before)
        yield before, length, place
        done.value = before + length
        row_wraps = place[2] + 1 == described.pixels2
        plane = place[1] + row_wraps.to(I64)
        plane_wraps = plane == described.pixels1
        indices[3].value = place[3].like(0)
        indices[2].value = select(row_wraps, 0, place[2] + 1)
        indices[1].value = select(plane_wraps, 0, plane)
        indices[0].value = place[0] + plane_wraps.to(I64)
