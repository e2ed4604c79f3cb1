"""The code of a fused kernel: the loops of its `Nest`, with each term at its level."""

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from llvmlite import ir

from .. import chain
from ..isa import Isa
from ..jit import (
    F32,
    F64,
    I1,
    I64,
    STORAGE_TYPES,
    Kernel,
    Number,
    Pointer,
    Record,
    Scratch,
    Value,
    Variable,
    constant,
    lane_numbers,
    loop,
    minimum,
    select,
    vector_of,
    when,
)
from . import functions
from .nest import REDUCTIONS, Lanes, Nest, Pattern, Term, argument_count

# A line is an index of all the outer dimensions but the last, along which the columns lie.
PARTITION = ("lines", "task_lines", "task_columns", "column_tasks")


def _fields(nest: Nest) -> dict[str, ir.Type]:
    """The addresses, the partition, the sizes, and then each term's own arguments."""
    count = nest.addresses + len(PARTITION) + nest.outer + nest.row + sum(map(argument_count, nest.terms))
    return {f"word{place}": I64 for place in range(count)}


class _Emitter:
    """Axes are numbered as a `Pattern`'s strides are. Those of a reduction follow the row's."""

    def __init__(self, job: Record, nest: Nest, isa: Isa) -> None:
        self.nest, self.terms, self.rank = nest, nest.terms, nest.outer + nest.row
        words = (getattr(job, name) for name in _fields(nest))
        self.starts = {
            place: next(words) for place, term in enumerate(self.terms) if term.op in ("load", "store")
        }
        self.status = Pointer(next(words), I64)
        self.partition = [next(words) for _ in PARTITION]
        self.sizes = [next(words) for _ in range(self.rank)]
        self.arguments = [[next(words) for _ in range(argument_count(term))] for term in self.terms]
        self.axes: list[set[int]] = []  # that each term depends on
        for place, term in enumerate(self.terms):
            axes = set(self._strides(place)).union(*(self.axes[operand] for operand in term.operands))
            self.axes.append({axis for axis in axes if axis < self.rank or term.op not in REDUCTIONS})
        self.indices: dict[int, Value] = {}  # of the loops that are open
        self.vector: tuple[int, int] | None = None  # the axis that has lanes, and their number
        self.known: ChainMap[int, Value] = ChainMap()

        source = self.terms[-1].operands[0]
        self.is_copy = (  # of bits, which are neither widened nor narrowed
            self.terms[source].op == "load"
            and self.terms[source].detail.dtype is self.terms[-1].detail.dtype
            and sum(term.operands.count(source) for term in self.terms) == 1
        )
        # Down a column, a step must use whole cache lines. A copy needs no registers for arithmetic.
        is_wide = self.is_copy or (nest.lanes is Lanes.OUTER and any(t.op in REDUCTIONS for t in self.terms))
        is_wide &= all(self.terms[place].detail.strides[nest.outer - 1] is not None for place in self.starts)
        self.widths = sorted({32 if is_wide else isa.lanes, isa.lanes, 1}, reverse=True)

    def _strides(self, place: int) -> dict[int, Number]:
        """By axis, those that are not zero."""
        term = self.terms[place]
        if not isinstance(term.detail, Pattern):
            return {}
        given = iter(self.arguments[place][term.op == "position" :])
        pattern = enumerate((*term.detail.strides, *term.detail.inner))
        return {axis: next(given) if stride is None else stride for axis, stride in pattern if stride != 0}

    def task(self, number: Value) -> None:
        lines, task_lines, task_columns, column_tasks = self.partition
        root, last = len(self.terms) - 1, self.nest.outer - 1
        top, left = number // column_tasks * task_lines, number % column_tasks * task_columns
        self._hoist(root)
        for line in loop(top, minimum(top + task_lines, lines)):
            with self._scope():
                for axis in reversed(range(last)):
                    self.indices[axis] = line % self.sizes[axis] if axis else line
                    line = line // self.sizes[axis]
                right = minimum(left + task_columns, self.sizes[last])
                for _ in self._loop(root, last, left, right, self.nest.lanes is Lanes.OUTER):
                    for _ in self._loops(root, self.nest.outer, self.sizes[self.nest.outer :]):
                        self._store(root)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outside = self.indices, self.vector, self.known
        self.indices, self.known = dict(self.indices), self.known.new_child()
        yield
        self.indices, self.vector, self.known = outside

    def _loop(self, root: int, axis: int, start: Value, stop: Value, has_lanes: bool) -> Iterator[int]:
        """A loop of whole vectors, and one of scalars for the rest. Their body gets the width."""
        self._hoist(root)
        for width in self.widths if has_lanes else [1]:
            end = start + ((stop - start) & -width)
            for index in loop(start, end, width):
                with self._scope():
                    self.indices[axis] = index
                    if width > 1:
                        self.vector = axis, width
                    yield width
            start = end

    def _loops(self, root: int, axis: int, sizes: Sequence[Value]) -> Iterator[int]:
        """Loops over a row's dimensions or a reduction's, of which the first is `axis`."""
        if not sizes:
            yield 1
            return
        has_lanes = len(sizes) == 1 and self.nest.lanes is Lanes.INNER
        for width in self._loop(root, axis, constant(0), sizes[0], has_lanes):
            yield from self._loops(root, axis + 1, sizes[1:]) if sizes[1:] else [width]

    def _hoist(self, root: int) -> None:
        """Compute all that `root` needs and that depends only on the open loops."""
        needed = {root}
        for place in range(root, -1, -1):
            if place in needed and place not in self.known:
                term = self.terms[place]
                if term.op != "store" and self.axes[place] <= self.indices.keys():
                    self._value(place)
                else:
                    needed.update(term.operands)

    def _value(self, place: int) -> Value:
        if place not in self.known:
            self.known[place] = self._compute(place, self.terms[place])
        return self.known[place]

    def _compute(self, place: int, term: Term) -> Value:
        if term.op in REDUCTIONS:
            return self._reduce(place, term)
        operands = [self._value(operand) for operand in term.operands]
        lanes = max((operand.lanes or 0 for operand in operands), default=0)
        operands = [each.splat(lanes) if lanes and not each.lanes else each for each in operands]
        match term.op:
            case "integer":
                return self.arguments[place][0]
            case "float":
                return self.arguments[place][0].reinterpret(F64).to(F32)
            case "position":
                return self._each_lane(place, self._offset(place)) + self.arguments[place][0]
            case "load":
                loaded = self._load(place, *operands)
                is_copied = self.is_copy and place == self.terms[-1].operands[0]
                return loaded if is_copied else functions.widen(loaded, term.detail.dtype)
            case "cast":
                return functions.cast(operands[0], term.detail)
            case "checked":
                return self._checked(operands[0], operands[1], term.detail)
        return functions.FUNCTIONS[term.op](*operands)

    def _offset(self, place: int, *further: Value) -> Value:
        """Of the first lane's element, or of each lane's if a further offset has lanes."""
        steps = (self.indices[axis] * stride for axis, stride in self._strides(place).items())
        return sum((*steps, *further), constant(0))

    def _lane_stride(self, place: int) -> Number | None:
        return self._strides(place).get(self.vector[0]) if self.vector else None

    def _each_lane(self, place: int, offset: Value) -> Value:
        if self.vector is None or (stride := self._lane_stride(place)) is None:
            return offset
        return lane_numbers(self.vector[1]).to(I64) * stride + offset

    def _pointers(self, place: int, *further: Value) -> list[Pointer]:
        """One, if the lanes' elements are neighbours or all the same. Otherwise one for each lane."""
        dtype: torch.dtype = self.terms[place].detail.dtype
        element = (
            STORAGE_TYPES[dtype].element if dtype in STORAGE_TYPES else functions.ELEMENTS[dtype.itemsize]
        )
        start, stride = Pointer(self.starts[place], element), self._lane_stride(place)
        offset = self._offset(place, *further)
        if self.vector is None or not (offset.lanes or isinstance(stride, Value)):
            return [start + offset]
        firsts = [offset[lane] if offset.lanes else offset for lane in range(self.vector[1])]
        return [start + (at if stride is None else at + stride * lane) for lane, at in enumerate(firsts)]

    def _load(self, place: int, *further: Value) -> Value:
        pointers = self._pointers(place, *further)
        if len(pointers) > 1:
            return vector_of([pointer.load() for pointer in pointers])
        return pointers[0].load(
            self.vector[1] if self.vector and self._lane_stride(place) is not None else None
        )

    def _store(self, place: int) -> None:
        term = self.terms[place]
        value, *further = map(self._value, term.operands)
        if not self.is_copy:
            value = functions.narrow(value, term.detail.dtype)
        pointers = self._pointers(place, *further)
        if self.vector and not value.lanes:
            value = value.splat(self.vector[1])
        if len(pointers) > 1:
            for lane, pointer in enumerate(pointers):
                pointer.store(value[lane])
        elif value.lanes and self._lane_stride(place) is None:  # every lane has one address: the last wins
            pointers[0].store(value[value.lanes - 1])
        else:
            pointers[0].store(value)

    def _checked(self, index: Value, size: Value, may_be_negative: bool) -> Value:
        """A bad index is reported, and replaced by 0. No launch is made on a dimension of size 0."""
        wrapped = select(index < 0, index + size, index) if may_be_negative else index
        is_bad = (wrapped < 0) | (wrapped >= size)
        with when(is_bad.reduce(Value.__or__) if index.lanes else is_bad):
            bad = select(is_bad, index, 0)
            if index.lanes:
                bad, size = bad.reduce(lambda one, other: select(one != 0, one, other)), size[0]
            self.status[chain.INDEX], self.status[chain.INDEXED_SIZE] = bad, size
            self.status[chain.STATUS] = constant(chain.BAD_INDEX)
        return select(is_bad, 0, wrapped)

    def _reduce(self, place: int, term: Term) -> Value:
        """Floats are summed in float64, so that the error does not grow with the length."""
        body, element = term.operands[0], self._element(term.operands[0])
        combine = functions.FUNCTIONS[{"sum": "add", "amax": "maximum", "amin": "minimum"}[term.op]]
        least, most = {F32: (-math.inf, math.inf), I64: (-(2**63), 2**63 - 1), I1: (0, 1)}[element]
        start = {"sum": 0, "amax": least, "amin": most}[term.op]
        kept = F64 if element is F32 and term.op == "sum" else element
        columns = self.vector[1] if self.vector and self.vector[0] in self.axes[place] else None
        widths = self.widths if self.nest.lanes is Lanes.INNER else [1]
        totals = {width: Variable(constant(start, kept, width if width > 1 else columns)) for width in widths}
        for width in self._loops(body, self.rank, self.arguments[place]):
            total = totals[width].value
            totals[width].value = combine(total, total.like(self._value(body).to(kept)))
        result = totals.pop(1).value
        for vector in totals.values():
            result = combine(vector.value.reduce(combine), result)
        return result.to(element)

    def _element(self, place: int) -> ir.Type:
        """The type of a term that is not yet computed."""
        term = self.terms[place]
        if term.op in ("load", "cast"):
            dtype = term.detail if term.op == "cast" else term.detail.dtype
            return F32 if dtype.is_floating_point else I1 if dtype is torch.bool else I64
        if term.op in ("eq", "ne", "lt", "le", "gt", "ge"):
            return I1
        return self._element(term.operands[-1]) if term.operands else F32 if term.op == "float" else I64


def fused_loops(job: Record, task: Value, scratch: Scratch, isa: Isa, nest: Nest) -> None:
    _Emitter(job, nest, isa).task(task)


fused = Kernel(fused_loops, _fields)
