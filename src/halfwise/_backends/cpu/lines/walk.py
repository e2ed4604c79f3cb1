"""The loops of a kernel that works along one dimension of contiguous tensors.

Such a tensor is outer × length × inner, and a *line* is the `length` elements that differ only in the middle.
If `inner` is 1, lines are rows, and a vector's lanes lie along one. Otherwise each lane has its own line.
A kernel is written once for both. What it has one of for each line is a scalar or a vector accordingly.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...._sizes import ceil_div
from .. import isa as isas
from ..isa import Isa
from ..jit import (
    F32,
    I32,
    Kernel,
    Launch,
    Number,
    Pointer,
    Record,
    Schedule,
    Value,
    Variable,
    constant,
    either,
    first_lanes,
    lane_numbers,
    loop,
    minimum,
    narrow_bfloat16_pairs,
    shuffle,
    vectors,
    widen_bfloat16_pairs,
)

# Below this, PyTorch has finished in about the time that a kernel takes to start.
MIN_ELEMENTS = 1 << 14
# Places along a line are 32-bit lanes.
MAX_LENGTH = 1 << 31

# Vectors in a step: enough sums in flight to cover an addition's latency.
_UNROLL = 4
# Terms that one lane adds before its sum joins the total, so that the error grows slowly with the length.
_BLOCK_STEPS = 256
# About 5 µs of the lightest work, which repays waking a thread.
_TASK_ELEMENTS = 1 << 15
# A slow core holds none up, and tasks are still long stretches of memory.
_TASKS_PER_THREAD = 4
# 128 KiB of float32.
_LONGEST_KEPT = 1 << 15


class Shape(NamedTuple):
    outer: int
    length: int
    inner: int

    @classmethod
    def along(cls, shape: Sequence[int], first: int, last: int | None = None) -> "Shape":
        """Of lines along one dimension, or along those from `first` to `last`."""
        stop = (first if last is None else last) + 1
        return cls(math.prod(shape[:first]), math.prod(shape[first:stop]), math.prod(shape[stop:]))


class Walk(NamedTuple):
    """A kernel's last arguments. Lines may be cut into pieces, and a unit is a piece of a step's lines."""

    length: int
    inner: int
    piece: int
    pieces: int
    units: int
    task_units: int


class Lanes(NamedTuple):
    """A kind of vector, in generated code."""

    width: int
    present: Value | None = None  # how many lanes have an element, unless all have
    # Whether the even elements come first, and then the odd ones, which halves the cost of bfloat16.
    is_paired: bool = False

    def arranged(self, vector: Value) -> Value:
        """From the order of memory."""
        order = [*range(0, self.width, 2), *range(1, self.width, 2)]
        return shuffle(vector, order) if self.is_paired else vector

    def load(self, at: Pointer) -> Value:
        if self.is_paired and at.kind is torch.bfloat16:
            return widen_bfloat16_pairs(at.bits.load(self.width))
        return self.arranged(at.load(self.width, self.present))

    def store(self, at: Pointer, value: Value) -> None:
        if not self.is_paired:
            at.store(value, self.present)
        elif at.kind is torch.bfloat16:
            at.bits.store(narrow_bfloat16_pairs(value))
        else:
            at.store(shuffle(value, [i // 2 + i % 2 * self.width // 2 for i in range(self.width)]))


class Step(NamedTuple):
    """One vector, in generated code."""

    offset: Value  # from the start of the tensor
    place: Value  # along the line
    lanes: Lanes
    is_row: bool

    def load(self, tensor: Pointer) -> Value:
        return self.lanes.load(tensor + self.offset)

    def store(self, tensor: Pointer, value: Value) -> None:
        self.lanes.store(tensor + self.offset, value)

    def by_place(self, table: Pointer) -> Value:
        """From a table with an entry for each place along a line."""
        return (
            self.lanes.load(table + self.place) if self.is_row else table[self.place].splat(self.lanes.width)
        )

    def places(self) -> Value:
        first = self.place.to(I32).splat(self.lanes.width)
        return first + self.lanes.arranged(lane_numbers(self.lanes.width)) if self.is_row else first

    def keep(self, row: Pointer, value: Value) -> None:
        """Put a row's vector in a float32 row, in the order of its lanes, for `kept` to read."""
        (row + self.place).store(value, self.lanes.present)

    def kept(self, row: Pointer) -> Value:
        return (row + self.place).load(self.lanes.width, self.lanes.present)


class Line(NamedTuple):
    """A piece of a row, or of several neighbouring lines, in generated code."""

    isa: Isa
    dtype: torch.dtype  # of the tensors that it mostly reads
    start: Value  # the offset of its place 0
    first: Value
    stop: Value
    number: Value  # among the lines
    piece_number: Value  # among all pieces, as outer × pieces × inner
    stride: Number = 1
    lanes: Lanes | None = None  # None for a row

    @classmethod
    def row(cls, length: Value, isa: Isa, dtype: torch.dtype, number: Value | None = None) -> "Line":
        number = constant(0) if number is None else number
        return cls(isa, dtype, number * length, constant(0), length, number, number)

    def get(self, table: Pointer, index: Value | None = None) -> Value:
        """From a table with an entry for each piece, or from `index` on."""
        at = table + (self.piece_number if index is None else index)
        return self.lanes.load(at) if self.lanes else at.load()

    def put(self, table: Pointer, value: Value) -> None:
        if self.lanes:
            self.lanes.store(table + self.piece_number, value)
        else:
            table[self.piece_number] = value

    def first_element(self, tensor: Pointer) -> Value:
        return self.get(tensor, self.start + self.first * self.stride)

    def prefetcher(self, *tensors: Pointer) -> Callable[[Step], None]:
        """For a step to ask for its like two units later. A CPU's own prefetch does not follow columns."""
        ahead = 2 * _UNROLL * self.isa.lanes
        pieces_on = (self.start % self.stride + ahead) // self.stride
        distance = ahead + pieces_on * (self.stop - self.first - 1) * self.stride

        def prefetch(step: Step) -> None:
            for tensor in tensors:
                (tensor + step.offset + distance).prefetch(level=2)

        return prefetch

    def steps(self) -> Iterator[Step]:
        """A loop over the elements. For a row its body is emitted for several widths."""
        if self.lanes:
            for place in loop(self.first, self.stop):
                yield Step(self.start + place * self.stride, place, self.lanes, False)
            return
        wide = widest(self.isa, self.dtype)
        rest = self.first + ((self.stop - self.first) & -wide.width)
        for place in loop(self.first, rest, wide.width):
            yield Step(self.start + place, place, wide, True)
        for i, present in vectors(self.stop - rest, self.isa.lanes):
            yield Step(self.start + rest + i, rest + i, Lanes(self.isa.lanes, present), True)

    def fold(
        self, terms: Callable[[Step], Sequence[Value]], combine: Callable[..., Value], starts: Sequence[Value]
    ) -> list[Value]:
        """Each of `terms` combined along the line. `starts` are scalars that `combine` passes over."""
        widths = [self.lanes.width] if self.lanes else [self.isa.lanes, _UNROLL * self.isa.lanes]
        totals = [{lanes: Variable(start.splat(lanes)) for lanes in widths} for start in starts]
        for step in self.steps():
            for total, term, start in zip(totals, terms(step), starts, strict=True):
                if step.is_row and step.lanes.present is not None:
                    term = first_lanes(term, step.lanes.present, start)
                total[step.lanes.width].value = combine(total[step.lanes.width].value, term)
        if self.lanes:
            return [total[self.lanes.width].value for total in totals]
        narrow, wide = widths
        parts = ([each[wide].value.part(i, narrow) for i in range(0, wide, narrow)] for each in totals)
        return [
            functools.reduce(combine, own, total[narrow].value).reduce(combine)
            for own, total in zip(parts, totals, strict=True)
        ]

    def sums(self, terms: Callable[[Step], Sequence[Value]], count: int) -> list[Value]:
        totals = [
            Variable(constant(0.0, F32, self.lanes.width if self.lanes else None)) for _ in range(count)
        ]
        block = _BLOCK_STEPS * (1 if self.lanes else _UNROLL * self.isa.lanes)
        for first in loop(self.first, self.stop, block):
            part = self._replace(first=first, stop=minimum(first + block, self.stop))
            found = part.fold(terms, operator.add, [constant(0.0, F32)] * count)
            for total, each in zip(totals, found, strict=True):
                total.value = total.value + each
        return [total.value for total in totals]

    def sum(self, term: Callable[[Step], Value]) -> Value:
        return self.sums(lambda step: [term(step)], 1)[0]

    def extreme(self, term: Callable[[Step], Value], combine: Callable[..., Value], start: Value) -> Value:
        return self.fold(lambda step: [term(step)], combine, [start])[0]


def widest(isa: Isa, dtype: torch.dtype) -> Lanes:
    return Lanes(_UNROLL * isa.lanes, is_paired=dtype is torch.bfloat16)


def lines(job: Record, task: Value, isa: Isa, are_rows: bool, dtype: torch.dtype) -> Iterator[Line]:
    """A loop over a task's lines. Unless they are rows, its body is emitted twice."""
    wide, begin = widest(isa, dtype), task * job.task_units
    strips = constant(1) if are_rows else (job.inner + (wide.width - 1)) // wide.width
    for unit in loop(begin, minimum(begin + job.task_units, job.units)):
        piece, left = unit // strips, unit % strips * wide.width
        outer, first = piece // job.pieces, piece % job.pieces * job.piece
        span = first, minimum(first + job.piece, job.length)
        if are_rows:
            yield Line(isa, dtype, outer * job.length, *span, outer, piece)
            continue
        for is_whole in either(left + wide.width <= job.inner):
            for column in [left] if is_whole else loop(left, job.inner, isa.lanes):
                start, lanes = (
                    outer * job.length * job.inner,
                    wide if is_whole else Lanes(isa.lanes, job.inner - column),
                )
                numbers = outer * job.inner + column, piece * job.inner + column
                yield Line(isa, dtype, start + column, *span, *numbers, job.inner, lanes)


def kept_rows(length: int, *names: str) -> tuple[tuple[str, int], ...]:
    """Scratch rows for `Step.keep`, or none if they would not stay in the L2 cache."""
    return tuple((name, length) for name in names) if length <= _LONGEST_KEPT else ()


def cut(shape: Shape, piece: int, isa: Isa, threads: int) -> Walk:
    pieces = ceil_div(shape.length, piece)
    units = shape.outer * pieces * ceil_div(shape.inner, _UNROLL * isa.lanes)
    task_units = ceil_div(units, max(1, min(math.prod(shape) // _TASK_ELEMENTS, threads * _TASKS_PER_THREAD)))
    return Walk(shape.length, shape.inner, piece, pieces, units, task_units)


def bind(
    kernel: Kernel,
    shape: Shape,
    *variant: Hashable,
    piece: int = 0,
    scratch: tuple[tuple[str, int], ...] = (),
) -> Launch:
    """A launch of a kernel whose variant starts with whether the lines are rows. No shape is empty."""
    return _bound(
        kernel, shape, piece or shape.length, scratch, isas.current(), torch.get_num_threads(), variant
    )


@functools.lru_cache(maxsize=512)
def _bound(
    kernel: Kernel,
    shape: Shape,
    piece: int,
    scratch: tuple[tuple[str, int], ...],
    isa: Isa,
    threads: int,
    variant: tuple[Hashable, ...],
) -> Launch:
    walk = cut(shape, piece, isa, threads)
    tasks = ceil_div(walk.units, walk.task_units)
    return kernel.bind(
        Schedule(tasks, min(tasks, threads), dict(scratch)), walk, isa, shape.inner == 1, *variant
    )


def shape_along(x: torch.Tensor, dim: int) -> Shape | None:
    """None unless the dimension is valid, and the kernels take such a tensor."""
    if not (-x.dim() <= dim < x.dim() and x.numel() and x.shape[dim] < MAX_LENGTH):
        return None
    return Shape.along(x.shape, dim % x.dim())
