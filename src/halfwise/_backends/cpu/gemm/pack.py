"""Copying a block of an operand into panels of float32, in the order that a register tile reads them.

A block is `lines` rows of A or columns of B, each `depth` long. A panel holds `width` lines and takes
`width` × `padded(depth)` floats. What a last, partial panel holds beyond the block is never used.
"""

import torch

from ..isa import Isa
from ..jit import I16, Pointer, Value, either, loop, minimum, shuffle, subroutine, when, widen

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
                for k in loop(0, padded(depth, run)):
                    slot = target + ((k & -run) * width + (k & run - 1))
                    for inside in either(k < depth):
                        slot.store(widen(line[k * depth_stride] if inside else k.like(0).to(I16), dtype, isa))
                continue
            whole_lines = depth & -HALVES_PER_LINE
            for k in loop(0, whole_lines, HALVES_PER_LINE):
                (line + (line_stride * 4 + k)).prefetch()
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
    """Panels as [K][width], from lines that are contiguous along K. Halves are transposed before widening."""
    whole = depth & -RUN
    # Eight lines to each 128-bit part of a register. More than two parts would run out of address registers.
    group = min(width, 2 * isa.lanes, 16)
    for first in loop(0, lines, width):
        panel = panels + first * padded(depth)
        for offset in loop(0, width, group):
            starts = [
                source + minimum(first + offset + line, lines - 1) * line_stride for line in range(group)
            ]
            for k in loop(0, whole, RUN):
                # Four turns cross one cache line, and between them fetch it for each line of the next group.
                ahead = source + ((first + offset + group + ((k >> 3) & 3) * (group // 4)) * line_stride + k)
                for line in range(group // 4):
                    (ahead + line_stride * line).prefetch(level=2)
                runs = [(start + k).load(RUN) for start in starts]
                for step, halves in enumerate(_transpose(runs)):
                    (panel + ((k + step) * width + offset)).store(widen(halves, dtype, isa))
        for k in loop(whole, depth):
            halves = (source + (first * line_stride + k)).load_strided(line_stride, width, lines - first)
            (panel + k * width).store(widen(halves, dtype, isa))


def _transpose(runs: list[Value]) -> list[Value]:
    """8 or 16 vectors of 8 halves as 8 vectors, by three rounds of interleaving within 128-bit parts."""
    lanes = len(runs)
    rows = runs if lanes == RUN else [shuffle(runs[i], range(lanes), runs[i + RUN]) for i in range(RUN)]
    for _ in range(3):
        rows = [
            shuffle(rows[i], _interleaving(lanes, half), rows[i + 4]) for i in range(4) for half in (0, 4)
        ]
    return rows


def _interleaving(lanes: int, half: int) -> list[int]:
    return [part + half + i + side for part in range(0, lanes, RUN) for i in range(4) for side in (0, lanes)]
