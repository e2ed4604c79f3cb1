"""Regroup in one threaded pass: output[row, column] = Σ input[row, column + shift], over a run's terms.

The outputs are taken side by side as one row of `columns`. "Rows" are the batch and "columns" the keys,
whichever dimension of the tensors each of them is. For a block of rows, each run is a rectangle to copy,
convert or sum.

A line of a rectangle is covered by moves of one width, the widest that fits, and the last move steps back
to end with the line. Writing some elements twice costs less than a mask or a call, and is harmless because
no output is an input.
"""

import functools
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from ..._formats import FLOAT32_AND_HALF, HALF_DTYPES
from ..._regroup_plan import CACHE_SIZE, Plan
from ..._sizes import ceil_div
from ..operands import address
from ..strides import extent
from . import isa as isas
from .isa import Isa
from .jit import (
    CACHE_LINE,
    F32,
    F64,
    I64,
    STORAGE_TYPES,
    Launch,
    Pointer,
    Record,
    Schedule,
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
from .pages import prefer_huge_pages

# A run: its first column, its first term's place in the table of terms, and its output as a term.
RUN_START, RUN_TERMS, RUN_OUTPUT, RUN_FIELDS = 0, 1, 2, 4
# A term: an operand, and what to add to a column to find that operand's own.
TERM_OPERAND, TERM_SHIFT, TERM_FIELDS = 0, 1, 2
# An operand: its two strides in elements, and its dtype's place in `Variant.dtypes`.
OPERAND_STRIDE, OPERAND_STEP, OPERAND_KIND, OPERAND_FIELDS = 0, 1, 2, 3


# The widest move, in vectors. Four hide the cost of the loop, and leave registers for a conversion.
_UNROLL = 4
# A task copies at least this much, which takes about as long as waking a thread.
_TASK_BYTES = 128 << 10
# Enough tasks that the others can take over most of a slow thread's share.
_TASKS_A_WORKER = 8
# A block of the outputs and what it is read from fit in the smallest L1 cache together.
_BLOCK_BYTES = 16 << 10
# Wide rows overflow it anyway. Taken singly, each key is a cache miss that the prefetchers cannot foresee.
_FEWEST_BLOCK_ROWS = 32
# From a transposed input, a block uses all of each cache line that it touches.
_STRIDED_BLOCK_ROWS = 64
# Outputs of this size would not stay in the caches, so they are written past them.
_STREAMED_BYTES = 8 << 20

# One element of the widest dtype. With strides of 0, it is the input of every run of zeros.
_ZEROS = array("q", [0, 0])

Layout = tuple[torch.dtype, torch.Size, tuple[int, ...]]


class Tables(NamedTuple):
    """Addresses of int64 tables. The operands are the inputs, then one zero element, then the outputs."""

    addresses: int  # of each operand's first element
    operands: int
    runs: int  # with one more at the end, where the last run stops
    terms: int


class Partition(NamedTuple):
    """How the outputs are cut into tasks. A task goes through its runs once for each block of rows."""

    run_count: int
    rows: int
    columns: int
    task_rows: int
    task_columns: int
    column_tasks: int
    block_rows: int


class Variant(NamedTuple):
    """What the kernel is compiled for."""

    itemsize: int  # of the outputs
    dtypes: tuple[torch.dtype, ...]  # the outputs' and then any others; none if bits are only moved
    has_sums: bool
    key_dim: int
    streams: bool  # bits are only moved, no input is strided, and every run is whole lines of the cache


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
    """The index of the run that holds a column, by binary search."""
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
    """Load a term's elements as float32, or as float64 where every operand is."""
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


def regroup(
    values: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], plan: Plan, key_dim: int
) -> bool:
    """Fill new, contiguous `outputs` of one dtype. The shapes of all these CPU tensors fit the plan.

    False means that nothing was written, because this kernel does not convert or add these dtypes.
    """
    layouts = tuple([(value.dtype, value.shape, value.stride()) for value in values])
    starts = [output.data_ptr() for output in outputs]
    aligned = not any(start % CACHE_LINE for start in starts)
    launch, extents = _prepare(
        plan, layouts, outputs[0].dtype, key_dim, aligned, isas.current(), torch.get_num_threads()
    )
    # Ahead of any refusal: PyTorch's own kernels crash on a freed storage.
    addresses = array("q", map(address, values, extents))
    if launch is None:
        return False
    addresses.append(_ZEROS.buffer_info()[0])
    addresses.extend(starts)
    for start, output in zip(starts, outputs, strict=True):
        prefer_huge_pages(start, output.nbytes)
    launch.run(addresses.buffer_info()[0])
    return True


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepare(
    plan: Plan,
    layouts: tuple[Layout, ...],
    dtype: torch.dtype,
    key_dim: int,
    aligned: bool,
    target: Isa,
    threads: int,
) -> tuple[Launch | None, tuple[int, ...]]:
    """The launch, which takes `Tables.addresses`, or None to decline; and the inputs' extents in bytes."""
    extents = tuple(given.itemsize * extent(shape, strides) for given, shape, strides in layouts)
    dtypes = (dtype, *sorted({layout[0] for layout in layouts} - {dtype}, key=str))
    computes = plan.has_sums or len(dtypes) > 1
    rows, columns = layouts[0][1][1 - key_dim], sum(plan.output_widths)
    supported = not computes or dtypes == (torch.float64,) or FLOAT32_AND_HALF.issuperset(dtypes)
    if not (supported and rows and columns):
        return None, extents

    operands = array("q")
    for given, _, strides in layouts:
        operands.extend((*strides, dtypes.index(given)))
    operands.extend((0, 0, 0))
    for width in plan.output_widths:
        operands.extend((width if key_dim == 1 else rows, 1, 0))
    runs, terms = _runs_and_terms(plan)
    strided = any(strides[1] > 1 and shape[1] > 1 for _, shape, strides in layouts)
    partition, schedule = _cut(len(runs) // RUN_FIELDS - 1, rows, columns, dtype, key_dim, strided, threads)
    streams = (
        rows * columns * dtype.itemsize >= _STREAMED_BYTES
        and aligned
        and not (computes or strided)
        and key_dim == partition.column_tasks == 1
        and all(run.length * dtype.itemsize % CACHE_LINE == 0 for output in plan.outputs for run in output)
    )
    variant = Variant(dtype.itemsize, dtypes if computes else (), plan.has_sums, key_dim, streams)
    return regroup_runs.bind(schedule, (operands, runs, terms, *partition), target, variant), extents


@functools.lru_cache(maxsize=CACHE_SIZE)
def _runs_and_terms(plan: Plan) -> tuple["array[int]", "array[int]"]:
    """The plan as the kernel's two tables."""
    runs, terms = array("q"), array("q")
    zeros, start = len(plan.input_widths), 0
    for operand, output in enumerate(plan.outputs, zeros + 1):
        output_start = start
        for run in output:
            runs.extend((start, len(terms), operand, -output_start))
            for source, offset in run.terms or [(zeros, 0)]:
                terms.extend((source, offset - start))
            start += run.length
    runs.extend((start, len(terms), 0, 0))
    return runs, terms


def _cut(
    run_count: int, rows: int, columns: int, dtype: torch.dtype, key_dim: int, strided: bool, threads: int
) -> tuple[Partition, Schedule]:
    """Cut along the tensors' first dimension, and along the second only if that gives too few tasks."""
    most = 1 if threads == 1 else threads * _TASKS_A_WORKER
    wanted = max(1, min(most, rows * columns * dtype.itemsize // _TASK_BYTES))
    if key_dim == 1:
        task_rows = ceil_div(rows, wanted)
        task_columns = ceil_div(columns, ceil_div(wanted, rows))
        block_rows = max(_FEWEST_BLOCK_ROWS, _BLOCK_BYTES // (task_columns * dtype.itemsize))
    else:
        task_columns = ceil_div(columns, wanted)
        block_rows = task_rows = ceil_div(rows, ceil_div(wanted, columns))
    if strided:
        block_rows = _STRIDED_BLOCK_ROWS
    column_tasks = ceil_div(columns, task_columns)
    tasks = ceil_div(rows, task_rows) * column_tasks
    partition = Partition(run_count, rows, columns, task_rows, task_columns, column_tasks, block_rows)
    return partition, Schedule(tasks, min(tasks, threads))
