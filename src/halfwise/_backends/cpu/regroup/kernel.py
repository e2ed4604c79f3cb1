"""The regroup kernel. For a block of rows, each run is a rectangle to copy, convert or sum.

A line of a rectangle is covered by moves of one width, the widest that fits, and the last move steps back
to end with the line. Writing some elements twice costs less than a mask or a call, and is harmless because
no output is an input.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from llvmlite import ir

from ...._formats import HALF_DTYPES
from ..isa import Isa
from ..jit import (
    CACHE_LINE,
    F32,
    F64,
    I64,
    STORAGE_TYPES,
    Pointer,
    Record,
    Scratch,
    Value,
    Variable,
    constant,
    either,
    fence,
    kernel,
    loop,
    maximum,
    minimum,
    repeat_while,
    select,
    switch,
)
from .arguments import (
    OPERAND_FIELDS,
    OPERAND_KIND,
    OPERAND_STEP,
    OPERAND_STRIDE,
    RUN_FIELDS,
    RUN_OUTPUT,
    RUN_START,
    RUN_TERMS,
    TERM_FIELDS,
    TERM_OPERAND,
    TERM_SHIFT,
    Partition,
    Tables,
    Variant,
)

# The widest move, in vectors. Four hide the cost of the loop, and leave registers for a conversion.
_UNROLL = 4


class _Operand(NamedTuple):
    """A tensor's part in a rectangle. Offsets and strides count elements."""

    address: Value
    corner: Value
    stride: Value  # between lines
    step: Value  # along a line
    kind: Value

    def at(self, line: Value, index: Value, itemsize: int) -> Pointer:
        elements = Pointer(self.address, ir.IntType(8 * itemsize))
        return elements + (self.corner + line * self.stride + index * self.step)

    def load(self, line: Value, index: Value, itemsize: int, width: int) -> Value:
        """The bits of `width` elements. Unless that is 1, the step is 1 or, if it was expanded, 0."""
        first = self.at(line, index, itemsize)
        if width == 1:
            return first.load(1)
        bits = Variable(constant(0, first.element, width))
        for expanded in either(self.step == 0):
            bits.value = first.load().splat(width) if expanded else first.load(width)
        return bits.value


class _Rectangle:
    """Some rows of some columns of one run. Its lines lie along the tensors' last dimension."""

    def __init__(self, job: Record, corner: tuple[Value, Value], size: tuple[Value, Value], key_dim: int):
        self._job, self._corner, self._key_dim = job, corner, key_dim
        self.lines, self.length = size if key_dim == 1 else size[::-1]

    def operand(self, term: Pointer) -> _Operand:
        number = term[TERM_OPERAND]
        fields = Pointer(self._job.operands, I64) + number * OPERAND_FIELDS
        stride, step = fields[OPERAND_STRIDE], fields[OPERAND_STEP]
        row, column = self._corner[0], self._corner[1] + term[TERM_SHIFT]
        corner = row * stride + column * step if self._key_dim == 1 else column * stride + row * step
        address = Pointer(self._job.addresses, I64)[number]
        return _Operand(address, corner, stride, step, fields[OPERAND_KIND])

    def moves(self, widest: int, step: Value) -> Iterator[tuple[Value, Value, int]]:
        """A loop over each move's line, index and width. `step` is the largest of the operands'."""
        for width in _widths(select(step > 1, 1, self.length), widest):
            if width == widest:
                for line in loop(0, self.lines):
                    for index in loop(0, self.length, width):
                        yield line, minimum(index, self.length - width), width
            else:  # a line takes one or two moves, so the inner loop is the one over lines
                for index in loop(0, self.length, width):
                    for line in loop(0, self.lines):
                        yield line, minimum(index, self.length - width), width


def _widths(limit: Value, widest: int) -> Iterator[int]:
    """A branch for each power of two up to `widest`. The largest that is within `limit` runs."""
    if widest == 1:
        yield 1
        return
    for fits in either(limit >= widest):
        yield from [widest] if fits else _widths(limit, widest // 2)


@kernel(Tables, Partition)
def regroup_runs(job: Record, number: Value, _scratch: Scratch, isa: Isa, variant: Variant) -> None:
    top, left = number // job.column_tasks * job.task_rows, number % job.column_tasks * job.task_columns
    bottom, right = minimum(top + job.task_rows, job.rows), minimum(left + job.task_columns, job.columns)
    runs, terms = Pointer(job.runs, I64), Pointer(job.terms, I64)
    first, last = (_run_holding(column, runs, job.run_count) for column in (left, right - 1))
    for row in loop(top, bottom, job.block_rows):
        rows = minimum(bottom - row, job.block_rows)
        for index in loop(first, last + 1):
            run = runs + index * RUN_FIELDS
            start, stop = maximum(run[RUN_START], left), minimum(run[RUN_FIELDS + RUN_START], right)
            rectangle = _Rectangle(job, (row, start), (rows, stop - start), variant.key_dim)
            if variant.streams:
                following = runs + minimum(index + 1, last) * RUN_FIELDS
                upcoming = _Rectangle(job, (row, following[RUN_START]), (rows, stop - start), variant.key_dim)
                _stream(rectangle, run, upcoming.operand(terms + following[RUN_TERMS]), terms, variant)
            else:
                _fill(rectangle, run, terms, variant, isa)
    if variant.streams:
        fence()


def _stream(
    rectangle: _Rectangle, run: Pointer, upcoming: _Operand, terms: Pointer, variant: Variant
) -> None:
    """Copy whole cache lines past the caches, which spares reading them first, and prefetch the next run."""
    itemsize, one = variant.itemsize, constant(1)
    target = rectangle.operand(run + RUN_OUTPUT)._replace(step=one)
    source = rectangle.operand(terms + run[RUN_TERMS])
    width = CACHE_LINE // itemsize
    for line in loop(0, rectangle.lines):
        for index in loop(0, rectangle.length, width):
            upcoming.at(line, index, itemsize).prefetch()
            target.at(line, index, itemsize).stream(source.load(line, index, itemsize, width))


def _run_holding(column: Value, runs: Pointer, count: Value) -> Value:
    low, high = Variable(0), Variable(count)
    for _ in repeat_while(lambda: low.value + 1 < high.value):
        middle = (low.value + high.value) >> 1
        starts_later = runs[middle * RUN_FIELDS + RUN_START] > column
        low.value = select(starts_later, low.value, middle)
        high.value = select(starts_later, middle, high.value)
    return low.value


def _fill(rectangle: _Rectangle, run: Pointer, terms: Pointer, variant: Variant, isa: Isa) -> None:
    target = rectangle.operand(run + RUN_OUTPUT)._replace(step=constant(1))
    source = rectangle.operand(terms + run[RUN_TERMS])
    if not variant.dtypes:
        _copy(rectangle, target, source, variant.itemsize, isa)
        return
    begin, end = run[RUN_TERMS] + TERM_FIELDS, run[RUN_FIELDS + RUN_TERMS]

    def further_terms() -> Iterator[_Operand]:
        if variant.has_sums:
            for index in loop(begin, end, TERM_FIELDS):
                yield rectangle.operand(terms + index)

    for unchanged in either((begin == end) & (source.kind == 0)):
        if unchanged:
            _copy(rectangle, target, source, variant.itemsize, isa)
            continue
        step = Variable(source.step)
        for term in further_terms():
            step.value = maximum(step.value, term.step)
        for line, index, width in rectangle.moves(_UNROLL * isa.lanes, step.value):
            total = Variable(_load_floats(source, line, index, width, variant, isa))
            for term in further_terms():
                total.value = total.value + _load_floats(term, line, index, width, variant, isa)
            dtype = variant.dtypes[0]
            result = STORAGE_TYPES[dtype].narrow(total.value) if dtype in HALF_DTYPES else total.value
            target.at(line, index, variant.itemsize).store(result)


def _copy(rectangle: _Rectangle, target: _Operand, source: _Operand, itemsize: int, isa: Isa) -> None:
    widest = _UNROLL * isa.lanes * 4 // itemsize
    for dense in either(source.step == 1):
        # Known to be 1, the step leaves the usual case's loop with no branch and no multiplication.
        known = source._replace(step=constant(1)) if dense else source
        for line, index, width in rectangle.moves(widest, known.step):
            target.at(line, index, itemsize).store(known.load(line, index, itemsize, width))


def _load_floats(term: _Operand, line: Value, index: Value, width: int, variant: Variant, isa: Isa) -> Value:
    """As float32, or as float64 where every operand is."""
    element = F64 if variant.dtypes[0] is torch.float64 else F32

    def load(dtype: torch.dtype) -> Value:
        bits = term.load(line, index, dtype.itemsize, width)
        return STORAGE_TYPES[dtype].widen(bits) if dtype in HALF_DTYPES else bits.reinterpret(element)

    if len(variant.dtypes) == 1:
        return load(variant.dtypes[0])
    floats = Variable(constant(0.0, element, width))
    for kind in switch(term.kind, range(len(variant.dtypes))):
        floats.value = load(variant.dtypes[kind])
    return floats.value
