"""From finished float32 sums to the output: add the bias, and round once."""

from ..gemm.arguments import Rectangle
from ..isa import Isa
from ..jit import (
    F32,
    Matrix,
    Number,
    Pointer,
    Record,
    Value,
    Variable,
    constant,
    either,
    loop,
    select,
    subroutine,
    vectors,
    when,
)
from .operand import Group, place_of, plain_offset, stretches


@subroutine
def finish(job: Record, group: Number, out: Group, part: Rectangle, sums: Matrix, isa: Isa) -> None:
    """Write a rectangle of a group, whose columns are channels if those are inner, and otherwise pixels.

    A vector may be read past the end of a row of `sums`.
    """
    row, rows, column, columns = part
    d, lanes, has_bias = out.described, isa.lanes, job.bias != 0
    inner = d.channels_inner != 0
    channel = select(inner, column, row)
    biases = Pointer(job.bias, out.start.kind) + (group * d.channels + channel)
    row_stride = select(inner, d.stride3, d.channel_stride)
    step = select(inner, d.channel_stride, d.stride3)

    def write(source: Matrix, target: Pointer, height: Value, width: Value, contiguous: bool) -> None:
        for line in loop(0, height):
            added = Variable(constant(0.0, F32, lanes))
            with when(has_bias & (d.channels_inner == 0)):
                added.value = biases[line].splat(lanes)
            to = target + line * row_stride
            for at, count in vectors(width, lanes):
                with when(has_bias & inner):
                    added.value = (biases + at).load(lanes, count)
                result = source.at(line, at).load(lanes) + added.value
                if contiguous:
                    (to + at).store(result, count)
                else:
                    (to + at * step).store_strided(result, step, constant(lanes) if count is None else count)

    start = place_of(d, select(inner, row, column))
    for before, length, place in stretches(d, start, select(inner, rows, columns)):
        source = sums.corner(select(inner, before, 0), select(inner, 0, before))
        target = out.start + (plain_offset(d, place) + channel * d.channel_stride)
        for contiguous in either(step == 1):
            write(source, target, select(inner, length, rows), select(inner, columns, length), contiguous)
