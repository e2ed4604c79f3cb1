"""Convolutions with one channel to a group, where no value is used often enough to repay packing it.

A block of many channels is gathered with its halo, and widened. Vectors run along whichever of channels and
pixels is inner. A is the tensor with the taps, and all of its channels are one group here.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..gemm.arguments import Rectangle
from ..isa import Isa
from ..jit import (
    F32,
    I64,
    Matrix,
    Pointer,
    Record,
    Scratch,
    Value,
    Variable,
    clear,
    constant,
    either,
    first_lanes,
    fma,
    kernel,
    loop,
    minimum,
    select,
    when,
)
from .epilogue import finish
from .gather import PITCH_MULTIPLE, gather
from .halo import SPOT_WORDS, Blocks
from .operand import Call, Group, described_at, group_of, place_of, stretches

# Vectors of sums at a time: enough to hide the latency of two multiply-adds a cycle.
_SPOTS = 8
# The same for a weight's gradient, where they are taps. Nine are a 3 × 3 filter.
_TAP_GROUPS = (9, 4, 1)


class Tables(NamedTuple):
    """Addresses of what `halo.Layout` holds."""

    extended_words: int
    tap_words: int


class _Task:
    """Some channels by some pixels, in generated code, and its scratch memory.

    `windows` is [pixel][tap][channel] if channels are inner, and otherwise [channel][tap][pixel]. So is
    `dense`, which has one tap and no halo. A spot is a vector of pixels, or one if channels are inner.
    """

    def __init__(self, job: Record, number: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype) -> None:
        self.job, self.isa, self.dtype = job, isa, dtype
        self.a, self.a_start = group_of(job, "a", 0, dtype)
        self.extended = described_at(job.extended_words)
        across = (self.a.channels + job.block_channels - 1) // job.block_channels
        self.channel, self.pixel = number % across * job.block_channels, number // across * job.task_pixels
        self.channels = minimum(self.a.channels - self.channel, job.block_channels)
        self.end_pixel = minimum(self.pixel + job.task_pixels, job.pixels)
        self.inner, self.taps = self.a.channels_inner != 0, self.a.taps
        self.dense_pitch = select(self.inner, job.block_channels, job.block_pixels + PITCH_MULTIPLE)
        self.window_pitch = select(self.inner, job.block_channels, job.block_span) * self.extended.taps

        self.gathered, self.windows, self.dense = scratch.gathered.to(dtype), scratch.windows, scratch.dense
        self.spots, self.tap_offsets = scratch.spots.to(I64), scratch.tap_offsets.to(I64)
        table = Pointer(job.tap_words, I64)
        tap_pitch = select(self.inner, self.channels, job.block_span)
        for tap in loop(0, self.taps):
            shift = table[2 * tap + 1] * select(self.inner, self.window_pitch, 1)
            self.tap_offsets[tap] = table[2 * tap] * tap_pitch + shift

    def blocks(self) -> Iterator[tuple[Value, Value, Value]]:
        """A loop that fills `windows` and `spots`. Gives the first pixel, and how many of each."""
        for pixel in loop(self.pixel, self.end_pixel, self.job.block_pixels):
            pixels = minimum(self.end_pixel - pixel, self.job.block_pixels)
            start = place_of(self.a, pixel)
            first, count = self._in_extended(start), Variable(0)
            span = self._in_extended(place_of(self.a, pixel + pixels - 1)) + 1 - first + self.job.halo
            pitch = select(self.inner, self.window_pitch, self.job.block_span)
            self._widen(Group(self.extended, self.a_start), first, span, Matrix(self.windows, pitch))
            for before, length, place in stretches(self.a, start, pixels):
                corner = self._in_extended(place) - first
                for at in loop(0, length, select(self.inner, 1, self.isa.lanes)):
                    spot = self.spots + count.value * SPOT_WORDS
                    spot[0] = (corner + at) * select(self.inner, self.window_pitch, 1)
                    spot[1] = (before + at) * select(self.inner, self.dense_pitch, 1)
                    spot[2] = minimum(length - at, self.isa.lanes)
                    count.value += 1
            yield pixel, pixels, count.value

    def _in_extended(self, place: Sequence[Value]) -> Value:
        e = self.extended
        return ((place[0] * e.pixels1 + place[1]) * e.pixels2 + place[2]) * e.pixels3 + place[3]

    def widen_b(self, pixel: Value, pixels: Value, to: Matrix) -> None:
        self._widen(group_of(self.job, "b", 0, self.dtype), pixel, pixels, to)

    def _widen(self, operand: Group, pixel: Value, pixels: Value, to: Matrix) -> None:
        d, lanes = operand.described, self.isa.lanes
        source, positions = Group(d, operand.start + self.channel * d.channel_stride), self.channels * d.taps
        part = Rectangle(pixel, pixels, constant(0), positions)
        gather(source, self.channels, part, Matrix(self.gathered, to.stride), self.isa)
        for row in loop(0, select(self.inner, pixels, positions) * to.stride, to.stride):
            for at in loop(row, row + select(self.inner, positions, pixels), lanes):
                (to.first + at).store((self.gathered + at).load(lanes))

    def finish(self, pixel: Value, pixels: Value, sums: Matrix) -> None:
        by_pixel, by_channel = (pixel, pixels), (self.channel, self.channels)
        pairs = zip((*by_pixel, *by_channel), (*by_channel, *by_pixel), strict=True)
        part = Rectangle(*(select(self.inner, *pair) for pair in pairs))
        finish(self.job, 0, group_of(self.job, "out", 0, self.dtype), part, sums, self.isa)


@kernel(Call, Tables, Blocks)
def filtered(job: Record, number: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype) -> None:
    """Each pixel's sum over its taps of A times the weight, B, whose own pixels are those taps."""
    task, lanes = _Task(job, number, scratch, isa, dtype), isa.lanes
    weights = scratch.per_tap
    task.widen_b(constant(0), task.taps, Matrix(weights, select(task.inner, job.block_channels, task.taps)))

    def filter_spots(first: Value, last: Value, channel: Value, inner: bool) -> None:
        spots = [task.spots + minimum(first + i, last) * SPOT_WORDS for i in range(_SPOTS)]
        windows = task.windows + (channel if inner else channel * task.window_pitch)
        sources = [windows + spot[0] for spot in spots]
        totals = [Variable(constant(0.0, F32, lanes)) for _ in spots]
        for tap in loop(0, task.taps):
            if inner:
                weight = (weights + (tap * job.block_channels + channel)).load(lanes)
            else:
                weight = weights[channel * task.taps + tap]
            offset = task.tap_offsets[tap]
            for total, source in zip(totals, sources, strict=True):
                total.value = fma((source + offset).load(lanes), weight, total.value)
        # In order, so that a vector which runs past its row is overwritten by the next.
        sums = task.dense + (channel if inner else channel * task.dense_pitch)
        for total, spot in zip(totals, spots, strict=True):
            (sums + spot[1]).store(total.value)

    for pixel, pixels, count in task.blocks():
        for inner in either(task.inner):
            if inner:
                for first in loop(0, count, _SPOTS):
                    for channel in loop(0, task.channels, lanes):
                        filter_spots(first, count - 1, channel, inner)
            else:
                for channel in loop(0, task.channels):
                    for first in loop(0, count, _SPOTS):
                        filter_spots(first, count - 1, channel, inner)
        task.finish(pixel, pixels, Matrix(task.dense, task.dense_pitch))


@kernel(Call, Tables, Blocks)
def summed(job: Record, number: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype) -> None:
    """Each tap's sum over all pixels of A times B: a weight's gradient. Without B, a bias's gradient."""
    task, lanes = _Task(job, number, scratch, isa, dtype), isa.lanes
    sums = scratch.per_tap  # [tap][channel] if channels are inner, and otherwise [channel][tap][lane]
    clear(sums, job.block_channels * task.taps * select(task.inner, 1, lanes), lanes)
    with when(job.b == 0):
        for at in loop(0, job.block_channels * (job.block_pixels + PITCH_MULTIPLE), lanes):
            (task.dense + at).store(constant(1.0, F32, lanes))

    def sum_taps(first: Value, taps: int, count: Value, channel: Value, inner: bool) -> None:
        windows = task.windows + (channel if inner else channel * task.window_pitch)
        factors = task.dense + (channel if inner else channel * task.dense_pitch)
        sources = [windows + task.tap_offsets[first + i] for i in range(taps)]
        totals = [Variable(constant(0.0, F32, lanes)) for _ in sources]
        for at in loop(0, count * SPOT_WORDS, SPOT_WORDS):
            window, factor = task.spots[at], (factors + task.spots[at + 1]).load(lanes)
            for whole in (True,) if inner else either(task.spots[at + 2] == lanes):
                for total, source in zip(totals, sources, strict=True):
                    added = fma((source + window).load(lanes), factor, total.value)
                    if not whole:  # what lies past the row may be infinite, so a factor of 0 would not do
                        added = first_lanes(added, task.spots[at + 2], total.value)
                    total.value = added
        for i, total in enumerate(totals):
            tap = first + i
            slot = sums + (
                tap * job.block_channels + channel if inner else (channel * task.taps + tap) * lanes
            )
            slot.store(slot.load(lanes) + total.value)

    for pixel, pixels, count in task.blocks():
        with when(job.b != 0):
            task.widen_b(pixel, pixels, Matrix(task.dense, task.dense_pitch))
        for inner in either(task.inner):
            for channel in loop(0, task.channels, lanes if inner else 1):
                for first, taps in _tap_groups(task.taps):
                    sum_taps(first, taps, count, channel, inner)

    for at in loop(0, select(task.inner, 0, task.channels * task.taps)):
        sums[at] = (sums + at * lanes).load(lanes).sum()
    task.finish(constant(0), task.taps, Matrix(sums, select(task.inner, job.block_channels, task.taps)))


def _tap_groups(taps: Value) -> Iterator[tuple[Value, int]]:
    """Loops over the taps in groups, the largest first."""
    done = constant(0)
    for size in _TAP_GROUPS:
        end = taps - (taps - done) % size
        for first in loop(done, end, size):
            yield first, size
        done = end
