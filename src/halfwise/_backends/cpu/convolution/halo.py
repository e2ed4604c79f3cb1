"""Planning a depthwise convolution, so that a value is gathered once and not once for each tap.

The grid of pixels is extended by a halo, and a tap becomes a fixed distance in the gathered block. With a
stride, each of its phases is gathered as a grid of its own, so that neighbouring pixels stay neighbours.
"""

import itertools
import math
from typing import NamedTuple

from ...._sizes import ceil_div, even_block, round_up, share
from ..gemm.partition import worker_count
from ..jit import Schedule
from .gather import PITCH_MULTIPLE
from .operand import Axis, Operand
from .shapes import Target

# A spot is three words: where a vector of pixels is in the windows and in a dense block, and its length.
SPOT_WORDS = 3

# In pixels. Along a dimension that would take the halo past this, each tap is gathered on its own.
_MAX_HALO = 1024
# A block's widened windows, where the halo allows: the smallest L2 cache.
_BLOCK_FLOATS = 1 << 16
_MAX_SCRATCH_BYTES = 1 << 22
# A multiply-add here takes about the time of this many in a register tile.
_COST_OF_A_TAP = 3


class Blocks(NamedTuple):
    pixels: int
    halo: int
    block_pixels: int
    block_span: int  # the most pixels of the extended grid that a block reaches
    block_channels: int
    task_pixels: int


class Layout(NamedTuple):
    extended: Operand
    taps: list[int]  # for each tap, which of the extended operand's it reads, and how many pixels further on
    blocks: Blocks
    schedule: Schedule


def lay_out(windows: Operand, sums_pixels: bool, target: Target) -> Layout | None:
    """Choose the blocks and tasks, or None if even a small block is too large.

    What affects a sum ignores the thread count.
    """
    if 4 * target.isa.lanes * windows.taps > _MAX_SCRATCH_BYTES:
        return None
    extended, taps = _extend(windows)
    halo = max(taps[1::2])
    pixels = even_block(windows.pixels, min(max(4 * halo, 256), 1024), PITCH_MULTIPLE)
    span = round_up(_span(windows, extended, min(pixels, windows.pixels)) + halo, PITCH_MULTIPLE)
    # A cache line of channels, or enough rows to repay finding each.
    unit = PITCH_MULTIPLE if windows.channels_inner else 4
    channels = even_block(
        windows.channels, max(_BLOCK_FLOATS // (span * extended.taps * unit), 1) * unit, unit
    )
    largest = Blocks(windows.pixels, halo, pixels, span, channels, windows.pixels)
    scratch = _scratch_for(largest, extended.taps, windows.taps, target)
    if 4 * sum(scratch.values()) > _MAX_SCRATCH_BYTES:
        return None

    workers = worker_count(_COST_OF_A_TAP * windows.pixels * windows.window, target.threads)
    channels = min(channels, share(windows.channels, workers, unit))
    channel_tasks = ceil_div(windows.channels, channels)
    task_pixels = share(windows.pixels, 1 if sums_pixels else ceil_div(4 * workers, channel_tasks), pixels)
    tasks = channel_tasks * ceil_div(windows.pixels, task_pixels)
    blocks = largest._replace(block_channels=channels, task_pixels=task_pixels)
    return Layout(extended, taps, blocks, Schedule(tasks, min(workers, tasks), scratch))


def _scratch_for(blocks: Blocks, gathered_taps: int, taps: int, target: Target) -> dict[str, int]:
    windows, dense = blocks.block_span * gathered_taps, blocks.block_pixels + PITCH_MULTIPLE
    by_channel = {
        "gathered": ceil_div((windows + dense + taps) * target.dtype.itemsize, 4),
        "windows": windows,
        "dense": dense,
        "per_tap": target.isa.lanes * taps,
    }
    floats = {name: size * blocks.block_channels for name, size in by_channel.items()}
    floats |= {"spots": 2 * SPOT_WORDS * blocks.block_pixels, "tap_offsets": 2 * taps}  # two floats to a word
    # Each has room for a vector that runs past its end.
    return {name: size + target.isa.lanes for name, size in floats.items()}


def _extend(windows: Operand) -> tuple[Operand, list[int]]:
    axes: list[Axis] = []
    reads: list[list[tuple[int, int]]] = []
    halo = 0
    for axis in windows.axes[::-1]:
        tap_pitch, pitch = math.prod(a.taps for a in axes), math.prod(a.pixels for a in axes)
        back = min((axis.taps - 1) * axis.dilation, 0)
        moves = [divmod(tap * axis.dilation - back, axis.step) for tap in range(axis.taps)]
        extra, phases = max(shift for shift, _ in moves), 1 + max(phase for _, phase in moves)
        if phases * (axis.pixels + extra) < axis.taps * axis.pixels and halo + extra * pitch <= _MAX_HALO:
            halo += extra * pitch
            axis = axis._replace(
                pixels=axis.pixels + extra, taps=phases, dilation=1, origin=axis.origin + back
            )
        else:
            moves = [(0, tap) for tap in range(axis.taps)]
        axes.insert(0, axis)
        reads.insert(0, [(phase * tap_pitch, shift * pitch) for shift, phase in moves])
    taps = [sum(parts) for tap in itertools.product(*reads) for parts in zip(*tap, strict=True)]
    return windows._replace(axes=tuple(axes)), taps


def _span(windows: Operand, extended: Operand, pixels: int) -> int:
    """The most that so many pixels in a row take up in the extended grid, where every wrap skips a halo."""
    span, period, pitch = pixels, 1, 1
    for axis, longer in zip(windows.axes[::-1], extended.axes[::-1], strict=True):
        period *= axis.pixels
        if period < windows.pixels:
            span += ceil_div(pixels - 1, period) * (longer.pixels - axis.pixels) * pitch
        pitch *= longer.pixels
    return span
