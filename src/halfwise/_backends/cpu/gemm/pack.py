"""Copying a block of an operand into panels of float32, in the order that a register tile reads them.

A panel holds `width` lines and takes `width` × `padded(depth)` floats. What a last, partial panel holds
beyond the block is never used.
"""

from typing import NamedTuple

from ..isa import Isa
from ..jit import (
    F32,
    Number,
    Pointer,
    Value,
    constant,
    either,
    loop,
    minimum,
    select,
    shuffle,
    subroutine,
    when,
)

# Steps along K that are packed, and multiplied, in one turn of a loop.
RUN = 8


class Block(NamedTuple):
    """`lines` rows of A or columns of B, each `depth` long. A stride that is known to be 1 is given so."""

    first: Pointer
    line_stride: Number
    depth_stride: Number
    lines: Value
    depth: Value

    @property
    def is_along_depth(self) -> bool:
        return isinstance(self.depth_stride, int)

    @property
    def is_across_depth(self) -> bool:
        return isinstance(self.line_stride, int)

    def at(self, line: Number, k: Number = 0) -> Pointer:
        return self.first + (self.line_stride * line + self.depth_stride * k)


def padded(depth: Value, run: int = RUN) -> Value:
    return (depth + (run - 1)) & -run


def pack_a(block: Block, panels: Pointer, isa: Isa) -> None:
    """Pack rows of A.

    A tile broadcasts single values and does not mind their order, so none is transposed.
    """
    if block.is_along_depth:
        pack_runs(block, panels, width=isa.tile_rows, run=RUN)
    else:
        _pack_across(block, panels, width=isa.tile_rows)


def pack_b(block: Block, panels: Pointer, isa: Isa) -> None:
    """Pack columns of B, in panels of [K][width]."""
    pack_columns(block, panels, isa.tile_columns, isa)


def pack_columns(block: Block, panels: Pointer, width: int, isa: Isa) -> None:
    if block.is_along_depth:
        _pack_transposing(block, panels, width=width, lanes=isa.lanes)
    else:
        _pack_across(block, panels, width=width)


@subroutine
def pack_runs(block: Block, panels: Pointer, *, width: int, run: int) -> None:
    """Panels as [K / run][width][run], with zeros after `depth`."""
    lines, depth, per_line = block.lines, block.depth, block.first.per_line
    whole = depth & -run
    for first in loop(0, lines, width):
        for offset in loop(0, width):
            line = block.at(minimum(first + offset, lines - 1))
            target = panels + (first * padded(depth, run) + offset * run)
            if not block.is_along_depth:
                for k in loop(0, whole, run):
                    floats = (line + k * block.depth_stride).load_strided(
                        block.depth_stride, run, constant(run)
                    )
                    (target + k * width).store(floats)
                with when(whole < depth):
                    (target + whole * width).store(constant(0.0, F32, run))
                    for k in loop(whole, depth):
                        target[whole * width + k - whole] = line[k * block.depth_stride]
                continue
            # A later line or else this line's next block: prefetching an unmapped page is slow.
            ahead = select(first + offset + 4 < lines, block.line_stride * 4, depth)
            whole_lines = depth & -per_line
            for k in loop(0, whole_lines, per_line):
                (line + (ahead + k)).prefetch()
                for step in range(0, per_line, run):
                    (target + (k + step) * width).store((line + k + step).load(run))
            for k in loop(whole_lines, whole, run):
                (target + k * width).store((line + k).load(run))
            with when(whole < depth):
                (target + whole * width).store((line + whole).load(run, depth - whole))


@subroutine
def _pack_across(block: Block, panels: Pointer, *, width: int) -> None:
    """Panels as [K][width], from lines that lie side by side or anywhere."""
    lines, depth, depth_stride = block.lines, block.depth, block.depth_stride
    # A run of K at a time over all panels: few enough streams to prefetch, and whole cache lines written.
    for start in loop(0, depth, RUN):
        steps = minimum(depth - start, RUN)
        for first in loop(0, lines, width):
            corner, target = block.at(first, start), panels + (first * padded(depth) + start * width)
            if not block.is_across_depth:
                for k in loop(0, steps):
                    floats = (corner + k * depth_stride).load_strided(block.line_stride, width, lines - first)
                    (target + k * width).store(floats)
                continue
            for whole in either((first + width <= lines) & (steps == RUN)):
                for step in range(RUN) if whole else loop(0, steps):
                    here = corner + depth_stride * step
                    (here + depth_stride * (2 * RUN)).prefetch()
                    (target + step * width).store(here.load(width, None if whole else lines - first))


@subroutine
def _pack_transposing(block: Block, panels: Pointer, *, width: int, lanes: int) -> None:
    """Panels as [K][width], from lines that are contiguous along K. They are transposed while narrow."""
    lines, depth, per_line = block.lines, block.depth, block.first.per_line
    whole_lines, whole = depth & -per_line, depth & -RUN

    def transpose(first: Value, k: Value, steps: int) -> None:
        # Eight lines at a time, each for a whole cache line: a stride of 2ⁿ puts all of them in one set.
        span = min(steps, 2 * lanes)
        for offset in loop(0, width, RUN):
            starts = [block.at(minimum(first + offset + i, lines - 1), k).bits for i in range(RUN)]
            target = panels + (first * padded(depth) + k * width + offset)
            for start in starts:
                (start + 2 * per_line).prefetch()
            for step in range(0, steps, span):
                for i, bits in enumerate(_transpose([(start + step).load(span) for start in starts])):
                    for part in range(0, span, RUN):
                        (target + (step + part + i) * width).store(block.first.widen(bits.part(part, RUN)))

    for first in loop(0, lines, width):
        for k in loop(0, whole_lines, per_line):
            transpose(first, k, per_line)
        for k in loop(whole_lines, whole, RUN):
            transpose(first, k, RUN)
        for k in loop(whole, depth):
            floats = block.at(first, k).load_strided(block.line_stride, width, lines - first)
            (panels + (first * padded(depth) + k * width)).store(floats)


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose each 8 × 8 square in eight vectors, by three rounds of interleaving."""
    lanes = rows[0].lanes or RUN
    for _ in range(3):
        rows = [
            shuffle(rows[i], _interleaving(lanes, half), rows[i + 4]) for i in range(4) for half in (0, 4)
        ]
    return rows


def _interleaving(lanes: int, half: int) -> list[int]:
    return [part + half + i + side for part in range(0, lanes, RUN) for i in range(4) for side in (0, lanes)]
