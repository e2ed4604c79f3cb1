"""Convolutions with one channel to a group, where no value is used often enough to repay packing it.

A block of many channels is gathered at once, and vectors run along whichever of channels and pixels is
inner. A is the tensor with the taps. All of its channels are one group here.
"""

from typing import NamedTuple

import torch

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
    either,
    fma,
    kernel,
    load_floats,
    loop,
    minimum,
    narrow,
    select,
    when,
)
from .arguments import Call, Operands, tensor_of
from .epilogue import finish
from .gather import PITCH_MULTIPLE, clear, gather
from .operand import Operand
from .partition import ceil_div, even_share, share, worker_count

# With more taps than this, even the smallest block would outgrow the L2 cache.
MAX_TAPS = 2048
# Independent sums, to hide the latency of a multiply-add.
_VECTORS = 4
# A gathered block's halves, where the taps allow: 32 KiB, the smallest L1 cache.
_BLOCK_HALVES = 1 << 14
# A multiply-add here takes about the time of this many in a register tile.
_COST_OF_A_TAP = 4


class Blocks(NamedTuple):
    pixels: int
    block_pixels: int
    block_channels: int
    task_pixels: int


def cut(a: Operand, sums_pixels: bool, threads: int, isa: Isa) -> tuple[Blocks, Schedule]:
    """Only `block_pixels` affects a sum, and it ignores the thread count."""
    workers = worker_count(_COST_OF_A_TAP * a.pixels * a.window, threads)
    unit = max(_VECTORS * isa.lanes, PITCH_MULTIPLE)
    if a.channels_inner:
        pixels = min(a.pixels, max(_BLOCK_HALVES // (a.taps * 2 * unit), 8))
        channels = min(even_share(a.channels, 2 * unit, unit), share(a.channels, workers, unit))
    else:
        pixels = even_share(a.pixels, max(_BLOCK_HALVES // (a.taps * 16), 2 * unit), unit)
        channels = min(max(_BLOCK_HALVES // (a.taps * pixels), 8), ceil_div(a.channels, workers))
    channel_tasks = ceil_div(a.channels, channels)
    pixel_tasks = 1 if sums_pixels else ceil_div(4 * workers, channel_tasks)
    task_pixels = share(a.pixels, pixel_tasks, pixels)
    tasks = channel_tasks * ceil_div(a.pixels, task_pixels)
    # A's block, then a block of one tap as floats, and a vector for each channel and tap.
    floats = (pixels + a.taps * isa.lanes) * channels + isa.lanes
    scratch = 2 * a.taps * pixels * channels + 4 * floats
    return Blocks(a.pixels, pixels, channels, task_pixels), Schedule(tasks, min(workers, tasks), scratch)


class _Task(NamedTuple):
    """Some channels by some pixels, in generated code.

    A's block is [line][tap][pitch], where a line is a pixel if channels are inner, and otherwise a channel.
    """

    channel: Value
    channels: Value
    pixel: Value
    end_pixel: Value
    inner: Value
    pitch: Value
    taps: Value
    windows: Pointer
    one_tap: Pointer
    per_tap: Pointer


def _task(job: Record, number: Value, scratch: Pointer) -> _Task:
    a, _ = tensor_of(job, "a", constant(0))
    across = (a.channels + job.block_channels - 1) // job.block_channels
    channel, pixel = number % across * job.block_channels, number // across * job.task_pixels
    inner, size = a.channels_inner != 0, job.block_pixels * job.block_channels
    one_tap = (scratch.to(I16) + size * a.taps).to(F32)
    return _Task(
        *(channel, minimum(a.channels - channel, job.block_channels)),
        *(pixel, minimum(pixel + job.task_pixels, job.pixels)),
        *(inner, select(inner, job.block_channels, job.block_pixels), a.taps),
        *(scratch.to(I16), one_tap, one_tap + size),
    )


def _gather(job: Record, name: str, task: _Task, pixel: Value, pixels: Value, to: Pointer, isa: Isa) -> Value:
    """A task's channels, with the taps that the operand has. Returns the distance between those taps."""
    d, start = tensor_of(job, name, constant(0))
    block = (task.channels, pixel, pixels, constant(0), task.channels * d.taps)
    pitch = select(task.inner, task.pitch * d.taps, task.pitch)
    gather(d, start + task.channel * d.channel_stride, *block, to, pitch, isa)
    return select(task.inner, task.channels, task.pitch)


def _finish(
    job: Record, task: _Task, pixel: Value, pixels: Value, sums: Pointer, pitch: Value, dtype: torch.dtype, isa: Isa
) -> None:
    by_pixel, by_channel = (pixel, pixels), (task.channel, task.channels)
    pairs = zip((*by_pixel, *by_channel), (*by_channel, *by_pixel), strict=True)
    row, rows, column, columns = (select(task.inner, *pair) for pair in pairs)
    out, start = tensor_of(job, "out", constant(0))
    finish(out, start, job.bias, row, rows, column, columns, sums, pitch, dtype, isa)


def _zeros(isa: Isa) -> list[Variable]:
    return [Variable(constant(0.0, F32, isa.lanes)) for _ in range(_VECTORS)]


@kernel(Call, Operands, Blocks)
def filtered(job: Record, number: Value, scratch: Pointer, isa: Isa, dtype: torch.dtype) -> None:
    """Each pixel's sum over its taps of A times the weight, B."""
    task, lanes = _task(job, number, scratch), isa.lanes
    weights, sums = task.per_tap, task.one_tap
    # The weight's pixels are A's taps: [tap][channel] if channels are inner, and otherwise [channel][tap].
    b, start = tensor_of(job, "b", constant(0))
    block = (task.channels, constant(0), task.taps, constant(0), task.channels)
    weight_pitch = select(task.inner, task.pitch, task.taps)
    gather(b, start + task.channel * b.channel_stride, *block, task.windows, weight_pitch, isa)
    for at in loop(0, task.taps * job.block_channels, lanes):
        (weights + at).store(load_floats(task.windows + at, dtype, isa))

    for pixel in loop(task.pixel, task.end_pixel, job.block_pixels):
        pixels = minimum(task.end_pixel - pixel, job.block_pixels)
        tap_stride = _gather(job, "a", task, pixel, pixels, task.windows, isa)
        for inner in either(task.inner):
            for line in loop(0, pixels if inner else task.channels):
                for at in loop(0, task.channels if inner else pixels, _VECTORS * lanes):
                    totals = _zeros(isa)
                    for tap in loop(0, task.taps):
                        source = task.windows + (line * task.taps * task.pitch + tap * tap_stride + at)
                        for i, total in enumerate(totals):
                            if inner:
                                weight = (weights + (tap * task.pitch + at + i * lanes)).load(lanes)
                            else:
                                weight = weights[line * task.taps + tap]
                            total.value = fma(load_floats(source + i * lanes, dtype, isa), weight, total.value)
                    for i, total in enumerate(totals):
                        (sums + (line * task.pitch + at + i * lanes)).store(total.value)
        _finish(job, task, pixel, pixels, sums, task.pitch, dtype, isa)


@kernel(Call, Operands, Blocks)
def summed(job: Record, number: Value, scratch: Pointer, isa: Isa, dtype: torch.dtype) -> None:
    """Each tap's sum over all pixels of A times B: a weight's gradient. Without B, a bias's gradient."""
    task, lanes = _task(job, number, scratch), isa.lanes
    factors, sums = task.one_tap.to(I16), task.per_tap
    size = job.block_pixels * job.block_channels
    for at in loop(0, job.block_channels * task.taps * select(task.inner, 1, lanes), lanes):
        (sums + at).store(constant(0.0, F32, lanes))
    with when(job.b == 0):
        one = narrow(constant(1.0, F32, lanes), dtype, isa)
        for at in loop(0, size, lanes):
            (factors + at).store(one)

    def add_products(totals: list[Variable], windows: Pointer, factor: Pointer) -> None:
        for i, total in enumerate(totals):
            first, second = (load_floats(source + i * lanes, dtype, isa) for source in (windows, factor))
            total.value = fma(first, second, total.value)

    for pixel in loop(0, job.pixels, job.block_pixels):
        pixels = minimum(job.pixels - pixel, job.block_pixels)
        with when(pixels < job.block_pixels):  # vectors along pixels will run past the last one
            clear(task.windows, size * task.taps, isa)
            with when(job.b != 0):
                clear(factors, size, isa)
        tap_stride = _gather(job, "a", task, pixel, pixels, task.windows, isa)
        with when(job.b != 0):
            _gather(job, "b", task, pixel, pixels, factors, isa)
        for inner in either(task.inner):
            for outer in loop(0, task.channels, _VECTORS * lanes if inner else 1):
                for tap in loop(0, task.taps):
                    totals = _zeros(isa)
                    for along in loop(0, pixels, 1 if inner else _VECTORS * lanes):
                        line, at = (along, outer) if inner else (outer, along)
                        windows = task.windows + (line * task.taps * task.pitch + tap * tap_stride + at)
                        add_products(totals, windows, factors + (line * task.pitch + at))
                    vectors = [total.value for total in totals]
                    slot = sums + (tap * task.pitch + outer if inner else (outer * task.taps + tap) * lanes)
                    for i, vector in enumerate(vectors if inner else [sum(vectors[1:], vectors[0])]):
                        (slot + i * lanes).store((slot + i * lanes).load(lanes) + vector)

    for at in loop(0, select(task.inner, 0, task.channels * task.taps)):
        sums[at] = (sums + at * lanes).load(lanes).sum()
    _finish(job, task, constant(0), task.taps, sums, select(task.inner, task.pitch, task.taps), dtype, isa)
