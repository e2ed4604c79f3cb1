"""Copying a block of an operand into a small dense matrix, unwidened. Nothing outside the tensor is read."""

from collections.abc import Iterator

from ..gemm.arguments import Rectangle
from ..isa import Isa
from ..jit import (
    Matrix,
    Pointer,
    Record,
    Value,
    clear,
    constant,
    loop,
    maximum,
    minimum,
    select,
    shuffle,
    subroutine,
    switch,
    when,
)
from .operand import Group, place_of, stretches

# A block's rows are a multiple of this many elements apart: a cache line of halves, and the widest vector.
PITCH_MULTIPLE = 32
_ROWS_AHEAD = 8


@subroutine
def gather(source: Group, channels: Value, part: Rectangle, to: Matrix, isa: Isa) -> None:
    """Copy a rectangle of pixels by window positions, of a window over `channels` channels.

    `to` gets a row for each pixel if channels are inner, and otherwise for each position.
    """
    (first_pixel, pixels, first_position, positions), d = part, source.described
    block, pitch = to.first.to(source.start.element), to.stride
    inner = d.channels_inner != 0
    with when(d.is_padded != 0):
        clear(block, select(inner, pixels, positions) * pitch, 2 * isa.lanes)
    start = place_of(d, first_pixel)
    pixel_stride = d.step3 * d.stride3
    pixel_pitch, position_pitch = select(inner, pitch, 1), select(inner, 1, pitch)
    row_pitch = select(inner, pitch, pitch * d.taps)
    row_stride = select(inner, pixel_stride, d.channel_stride)
    step = select(inner, d.channel_stride, pixel_stride)

    for tap, channel, run, position in _taps(d, channels, first_position, positions):
        shift1 = d.origin1 + tap // d.taps3 // d.taps2 * d.dilation1
        shift2 = d.origin2 + tap // d.taps3 % d.taps2 * d.dilation2
        shift3 = d.origin3 + tap % d.taps3 * d.dilation3
        # The pixels along the last axis at which this tap is inside the tensor.
        lowest, highest = (maximum(d.step3 - 1 - shift3 + edge, 0) // d.step3 for edge in (0, d.size3))
        for before, length, place in stretches(d, start, pixels):
            index1, index2 = place[1] * d.step1 + shift1, place[2] * d.step2 + shift2
            first = maximum(place[3], lowest)
            count = minimum(place[3] + length, highest) - first
            with when((index1 >= 0) & (index1 < d.size1) & (index2 >= 0) & (index2 < d.size2) & (count > 0)):
                corner = place[0] * d.stride0 + index1 * d.stride1 + index2 * d.stride2
                corner += (first * d.step3 + shift3) * d.stride3 + channel * d.channel_stride
                target = block + ((before + first - place[3]) * pixel_pitch + position * position_pitch)
                rows, length = select(inner, count, run), select(inner, run, count)
                origin = Matrix(source.start.bits + corner, row_stride)
                _copy_rows(origin, Matrix(target, row_pitch), isa, step=step, rows=rows, length=length)


def _taps(
    d: Record, channels: Value, first: Value, positions: Value
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """A loop over a block's taps: each with its first channel, its number of them, and where it starts."""
    inner = d.channels_inner != 0
    period = select(inner, channels, d.taps)
    major, minor = first // period, first % period
    count = select(inner, (minor + positions + period - 1) // period, minimum(positions, period))
    whole, extra = positions // period, positions % period
    for number in loop(0, count):
        begin = maximum(number * period - minor, 0)
        end = minimum((number + 1) * period - minor, positions)
        wraps = minor + number >= period
        yield (
            select(inner, major + number, minor + number - select(wraps, period, 0)),
            select(inner, select(number == 0, minor, 0), select(wraps, major + 1, major)),
            select(inner, end - begin, select(number < extra, whole + 1, whole)),
            select(inner, begin, number),
        )


@subroutine
def _copy_rows(source: Matrix, target: Matrix, isa: Isa, *, step: Value, rows: Value, length: Value) -> None:
    """Rows of `length` elements, `step` apart in the source. A row's last vector overlaps the one before."""

    def copy(known_step: int, width: int, has_loop: bool) -> None:
        for row in loop(0, rows):
            to, line = target.at(row), source.at(row)
            for at in loop(0, length - width, width) if has_loop else (constant(0),):
                (line + (at * step + source.stride * _ROWS_AHEAD)).prefetch()
                (to + at).store(_load(line, at, step, known_step, width))
            (to + (length - width)).store(_load(line, length - width, step, known_step, width))

    for known_step in switch(select(step <= 2, step, 0), (0, 1, 2)):
        widest = 2 * isa.lanes if known_step else 4
        widths = [width for width in (32, 16, 8, 4, 2, 1) if width <= widest]
        fitting = constant(1)
        for width in widths[::-1]:
            fitting = select(length >= width, width, fitting)
        for width in switch(fitting, widths):
            copy(known_step, width, width == widest)


def _load(line: Pointer, at: Value, step: Value, known_step: int, width: int) -> Value:
    if known_step == 1:
        return (line + at).load(width)
    if known_step == 0 or width < 4:
        return (line + at * step).load_strided(step, width, constant(width))
    # The second vector starts one element early, so that it ends on the last that is wanted.
    first, second = ((line + (at * 2 + offset)).load(width) for offset in (0, width - 1))
    return shuffle(first, [*range(0, width, 2), *range(width + 1, 2 * width, 2)], second)
