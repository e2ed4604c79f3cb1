"""Copying a block of an operand into panels of float32, in the order that a register tile reads them.

A block is `lines` rows of A or columns of B, each `depth` long. A panel holds `width` lines and takes
`width` × `padded(depth)` floats. What a last, partial panel holds beyond the block is never used.
"""

import torch

from ..isa import Isa
from ..jit import (
    F32,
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
    widen,
)

# Steps along K that are packed, and multiplied, in one turn of a loop: 16 bytes of halves.
RUN = 8
HALVES_PER_LINE = 32


def padded(depth: Value, run: int = RUN) -> Value:
    return (depth + (run - 1)) & -run


@subroutine
def pack_runs(
    source: Pointer,
    line_stride: Value,
    depth_stride: Value,
    lines: Value,
    depth: Value,
    panels: Pointer,
    width: int,
    run: int,
    contiguous: bool,
    dtype: torch.dtype,
    isa: Isa,
) -> None:
    """Panels as [K / run][width][run], with zeros after `depth`.

    A tile broadcasts single values of A and does not mind their order, so A is never transposed.
    """
    whole = depth & -run
    for first in loop(0, lines, width):
        for offset in loop(0, width):
            line = source + minimum(first + offset, lines - 1) * line_stride
            target = panels + (first * padded(depth, run) + offset * run)
            if not contiguous:
                for k in loop(0, whole, run):
                    halves = (line + k * depth_stride).load_strided(depth_stride, run, constant(run))
                    (target + k * width).store(widen(halves, dtype, isa))
                with when(whole < depth):
                    (target + whole * width).store(constant(0.0, F32, run))
                    for k in loop(whole, depth):
                        target[whole * width + k - whole] = widen(line[k * depth_stride], dtype, isa)
                continue
            # A later line or else this line's next block: prefetching an unmapped page is slow.
            ahead = select(first + offset + 4 < lines, line_stride * 4, depth)
            whole_lines = depth & -HALVES_PER_LINE
            for k in loop(0, whole_lines, HALVES_PER_LINE):
                (line + (ahead + k)).prefetch()
                for step in range(0, HALVES_PER_LINE, run):
                    (target + (k + step) * width).store(widen((line + k + step).load(run), dtype, isa))
            for k in loop(whole_lines, whole, run):
                (target + k * width).store(widen((line + k).load(run), dtype, isa))
            with when(whole < depth):
                (target + whole * width).store(widen((line + whole).load(run, depth - whole), dtype, isa))


@subroutine
def pack_across(
    source: Pointer,
    line_stride: Value,
    depth_stride: Value,
    lines: Value,
    depth: Value,
    panels: Pointer,
    width: int,
    contiguous: bool,
    dtype: torch.dtype,
    isa: Isa,
) -> None:
    """Panels as [K][width], from lines that lie side by side (`contiguous`) or anywhere."""
    # A run of K at a time over all panels: few enough streams to prefetch, and whole cache lines written.
    for start in loop(0, depth, RUN):
        steps = minimum(depth - start, RUN)
        for first in loop(0, lines, width):
            corner = source + (start * depth_stride + first * line_stride)
            target = panels + (first * padded(depth) + start * width)
            if not contiguous:
                for k in loop(0, steps):
                    halves = (corner + k * depth_stride).load_strided(line_stride, width, lines - first)
                    (target + k * width).store(widen(halves, dtype, isa))
                continue
            for whole in either((first + width <= lines) & (steps == RUN)):
                for step in range(RUN) if whole else loop(0, steps):
                    here = corner + depth_stride * step
                    (here + depth_stride * (2 * RUN)).prefetch()
                    halves = here.load(width, None if whole else lines - first)
                    (target + step * width).store(widen(halves, dtype, isa))


@subroutine
def pack_transposing(
    source: Pointer,
    line_stride: Value,
    lines: Value,
    depth: Value,
    panels: Pointer,
    width: int,
    dtype: torch.dtype,
    isa: Isa,
) -> None:
    """Panels as [K][width], from lines that are contiguous along K. Halves are transposed first."""
    whole_lines, whole = depth & -HALVES_PER_LINE, depth & -RUN

    def transpose(first: Value, k: Value, steps: int) -> None:
        # Eight lines at a time, each for a whole cache line: a stride of 2ⁿ puts all of them in one set.
        span = min(steps, 2 * isa.lanes)
        for offset in loop(0, width, RUN):
            starts = [source + (minimum(first + offset + i, lines - 1) * line_stride + k) for i in range(RUN)]
            target = panels + (first * padded(depth) + k * width + offset)
            for start in starts:
                (start + 2 * HALVES_PER_LINE).prefetch()
            for step in range(0, steps, span):
                for i, halves in enumerate(_transpose([(start + step).load(span) for start in starts])):
                    for part in range(0, span, RUN):
                        (target + (step + part + i) * width).store(widen(halves.part(part, RUN), dtype, isa))

    for first in loop(0, lines, width):
        for k in loop(0, whole_lines, HALVES_PER_LINE):
            transpose(first, k, HALVES_PER_LINE)
        for k in loop(whole_lines, whole, RUN):
            transpose(first, k, RUN)
        for k in loop(whole, depth):
            halves = (source + (first * line_stride + k)).load_strided(line_stride, width, lines - first)
            (panels + (first * padded(depth) + k * width)).store(widen(halves, dtype, isa))


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose each 8 × 8 square in eight vectors of halves, by three rounds of interleaving."""
    lanes = rows[0].lanes or RUN
    for _ in range(3):
        rows = [
            shuffle(rows[i], _interleaving(lanes, half), rows[i + 4]) for i in range(4) for half in (0, 4)
        ]
    return rows


def _interleaving(lanes: int, half: int) -> list[int]:
    return [part + half + i + side for part in range(0, lanes, RUN) for i in range(4) for side in (0, lanes)]
