"""Tensors that are not computed yet: formulas over strided loads. A view changes only the strides."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from .._backends.cpu.fused import COSTLY, REDUCTIONS, Term
from .._formats import HALF_DTYPES
from .sizes import Layout, Shape, Size, same, typical

# A formula of this few terms costs no more to repeat than to store and load again.
_CHEAP_TERMS = 12


class Unsupported(Exception):
    """A node is left to PyTorch. The message says why, as in "it has a float64 tensor"."""


@dataclass(eq=False)
class Buffer:
    """Memory. It is part of the workspace unless something needs it as a tensor."""

    layout: Layout
    tensor: fx.Node | None = None  # in the driver's graph
    is_given: bool = False  # whether that tensor comes from the caller or from PyTorch


class Access(NamedTuple):
    """Where a term reads or writes, in elements. Without a buffer, that number is itself the value."""

    buffer: Buffer | None
    offset: Size
    strides: Shape  # 0 along a dimension of size 1
    inner: Shape = ()  # along the dimensions of the reduction that it belongs to, if any


@dataclass(frozen=True, eq=False)
class Formula:
    """Each element as the last of `terms`. A half formula is not rounded until it is cast or stored.

    The terms are those of a fused kernel. But the detail of a load or position is an `Access`, that of a
    number is its bits or its size, and that of a reduction is its inner dimensions' sizes.
    """

    shape: Shape
    dtype: torch.dtype
    terms: tuple[Term, ...] = field(repr=False)

    @property
    def accesses(self) -> Iterator[Access]:
        return (term.detail for term in self.terms if isinstance(term.detail, Access))

    @property
    def is_stored(self) -> bool:
        """Whether it is a view of a buffer, which `access` then describes."""
        first = self.terms[0]
        return len(self.terms) == 1 and first.op == "load" and first.detail.buffer.layout.dtype is self.dtype

    @property
    def access(self) -> Access:
        return self.terms[0].detail

    @property
    def buffer(self) -> Buffer:
        return self.terms[0].detail.buffer

    @property
    def looks_up(self) -> bool:
        return any(term.op == "checked" for term in self.terms)

    @property
    def reduces(self) -> bool:
        return any(term.op in REDUCTIONS for term in self.terms)

    @property
    def is_cheap(self) -> bool:
        is_costly = self.looks_up or self.reduces or any(term.op in COSTLY for term in self.terms)
        return len(self.terms) <= _CHEAP_TERMS and not is_costly

    def dims_of_terms(self) -> list[frozenset[int]]:
        """The dimensions along which each term changes."""
        found: list[frozenset[int]] = []
        for term in self.terms:
            strides = term.detail.strides if isinstance(term.detail, Access) else ()
            own = frozenset(dim for dim, stride in enumerate(strides) if stride != 0)
            found.append(own.union(*(found[operand] for operand in term.operands)))
        return found

    def dims_of_reductions(self) -> set[frozenset[int]]:
        """One kernel holds only reductions that change along the same dimensions, or it would repeat some."""
        pairs = zip(self.terms, self.dims_of_terms(), strict=True)
        return {dims for term, dims in pairs if term.op in REDUCTIONS}

    def with_accesses(self, shape: Shape, change: Callable[[Access], Access]) -> Formula:
        def changed(access: Access) -> Access:
            new = change(access)
            return new._replace(strides=_zero_for_units(shape, new.strides))

        terms = (
            t._replace(detail=changed(t.detail)) if isinstance(t.detail, Access) else t for t in self.terms
        )
        return Formula(shape, self.dtype, tuple(terms))

    def picked(self, shape: Shape, sources: Sequence[int | None]) -> Formula:
        """Each new dimension is the old one that `sources` names, or repeats the value."""
        return self.with_accesses(
            shape, lambda at: at._replace(strides=tuple(0 if d is None else at.strides[d] for d in sources))
        )

    def expanded(self, shape: Shape) -> Formula:
        if shape == self.shape:
            return self
        return self.picked(shape, [*[None] * (len(shape) - len(self.shape)), *range(len(self.shape))])

    def sliced(self, dim: int, start: Size, length: Size, step: Size = 1) -> Formula:
        def change(at: Access) -> Access:
            strides = (*at.strides[:dim], at.strides[dim] * step, *at.strides[dim + 1 :])
            return at._replace(offset=at.offset + start * at.strides[dim], strides=strides)

        return self.with_accesses((*self.shape[:dim], length, *self.shape[dim + 1 :]), change)

    def selected(self, dim: int, index: Size) -> Formula:
        kept = [each for each in range(len(self.shape)) if each != dim]
        return self.sliced(dim, index, 1).picked(self.shape[:dim] + self.shape[dim + 1 :], kept)

    def reshaped(self, shape: Shape) -> Formula | None:
        """None if some load does not step evenly over dimensions that would merge."""
        old, new = ([dim for dim, size in enumerate(each) if size != 1] for each in (self.shape, shape))
        sources: dict[int, tuple[int, Size]] = {}  # for each new dimension, an old one and a multiple of it
        while old and new:
            base = outermost = old.pop()
            have, want = self.shape[base], 1
            while not same(have, want):
                if new and typical(want) <= typical(have):
                    sources[new[-1]] = base, want
                    want *= shape[new.pop()]
                elif old and steps_evenly(list(self.accesses), old[-1], outermost, self.shape[outermost]):
                    outermost = old.pop()
                    have *= self.shape[outermost]
                else:
                    return None
        if old or new:
            return None
        steps = [sources.get(dim) for dim in range(len(shape))]
        return self.with_accesses(
            shape, lambda at: at._replace(strides=tuple(at.strides[s[0]] * s[1] if s else 0 for s in steps))
        )

    def reduced(self, op: str, dims: Sequence[int]) -> Formula:
        """With size 1 in `dims`. No reduction that it already has may change along them."""
        free = [access for access in self.accesses if not access.inner]
        order = sorted((dim for dim in dims if self.shape[dim] != 1), key=lambda dim: _spread(free, dim))
        sizes, kept = merged(self.shape, order, free)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        if not sizes:
            return self
        bound = self.with_accesses(
            shape, lambda at: at if at.inner else at._replace(inner=tuple(at.strides[dim] for dim in kept))
        )
        return bound.then(op, sizes)

    def part(self, last: int, dtype: torch.dtype) -> Formula:
        """The formula of one of its terms."""
        needed = {last}
        for place in range(last, -1, -1):
            needed.update(self.terms[place].operands if place in needed else ())
        moved = {place: new for new, place in enumerate(sorted(needed))}
        terms = (self.terms[place] for place in moved)
        return Formula(
            self.shape,
            dtype,
            tuple(t._replace(operands=tuple(moved[at] for at in t.operands)) for t in terms),
        )

    def then(self, op: str, detail: Any = None, dtype: torch.dtype | None = None) -> Formula:
        return Formula(
            self.shape, dtype or self.dtype, (*self.terms, Term(op, (len(self.terms) - 1,), detail))
        )

    def cast(self, dtype: torch.dtype) -> Formula:
        """The value that a tensor of this dtype would hold."""
        last = self.terms[-1]
        held = last.detail.buffer.layout.dtype if last.op == "load" else last.op == "cast" and last.detail
        is_exact = held is dtype or dtype is self.dtype is torch.bool or dtype is self.dtype is torch.int64
        if is_exact or (dtype is torch.float32 and self.dtype.is_floating_point):
            return replace(self, dtype=dtype)
        if dtype in HALF_DTYPES:
            return self.cast(torch.float32).then("cast", dtype, dtype)
        # Half a step more or less would make another integer.
        rounded = self.cast(self.dtype) if self.dtype in HALF_DTYPES and not dtype.is_floating_point else self
        return rounded.then("cast", dtype, dtype)

    def promoted(self, dtype: torch.dtype) -> Formula:
        """As an operand of arithmetic in this dtype. No float is rounded."""
        return replace(self.cast(torch.float32), dtype=dtype) if dtype.is_floating_point else self.cast(dtype)

    def __add__(self, other: Operand) -> Formula:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Formula:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> Formula:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Formula:
        return apply("div", self, other)


Operand = Formula | float


def _zero_for_units(shape: Shape, strides: Shape) -> Shape:
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def _spread(accesses: Sequence[Access], dim: int) -> list[float]:
    """A key that sorts dimensions from the outermost in memory, by the access that changes along most."""
    fullest = sorted(accesses, key=lambda access: access.strides.count(0))
    return [-abs(typical(access.strides[dim])) or -math.inf for access in fullest]


def steps_evenly(accesses: Sequence[Access], outer: int, inner: int, inner_size: Size) -> bool:
    return all(same(access.strides[outer], access.strides[inner] * inner_size) for access in accesses)


def merged(shape: Shape, order: Sequence[int], accesses: Sequence[Access]) -> tuple[Shape, list[int]]:
    """The fewest loops over these dimensions: their sizes, and the dimension whose stride each takes."""
    sizes: list[Size] = []
    kept: list[int] = []
    for dim in order:
        if kept and steps_evenly(accesses, kept[-1], dim, shape[dim]):
            sizes[-1], kept[-1] = sizes[-1] * shape[dim], dim
        else:
            sizes.append(shape[dim])
            kept.append(dim)
    return tuple(sizes), kept


def load(buffer: Buffer, layout: Layout | None = None, offset: Size = 0) -> Formula:
    dtype, shape, strides = layout or buffer.layout
    return Formula(shape, dtype, (Term("load", (), Access(buffer, offset, _zero_for_units(shape, strides))),))


def positions(length: Size) -> Formula:
    """0, 1, 2 and so on."""
    access = Access(None, 0, _zero_for_units((length,), (1,)))
    return Formula((length,), torch.int64, (Term("position", (), access),))


def number(value: Any, shape: Shape = ()) -> Formula:
    """A Python number or a size, as float32 or int64."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise Unsupported("it has an integer of more than 64 bits")
    if isinstance(value, float):
        return Formula(
            shape, torch.float32, (Term("float", (), *struct.unpack("q", struct.pack("d", value))),)
        )
    return Formula(shape, torch.int64, (Term("integer", (), int(value) if type(value) is bool else value),))


def apply(op: str, *operands: Operand, detail: Any = None, dtype: torch.dtype | None = None) -> Formula:
    """A term on formulas of one shape. It and any numbers have the dtype of the last formula."""
    model = next(each for each in reversed(operands) if isinstance(each, Formula))
    places: dict[Term, int] = {}
    results = []
    for operand in operands:
        if not isinstance(operand, Formula):
            operand = number(float(operand) if model.dtype.is_floating_point else operand).promoted(
                model.dtype
            )
        moved: list[int] = []
        for term in operand.terms:
            term = term._replace(operands=tuple(moved[place] for place in term.operands))
            moved.append(places.setdefault(term, len(places)))
        results.append(moved[-1])
    return Formula(model.shape, dtype or model.dtype, (*places, Term(op, tuple(results), detail)))


@dataclass(frozen=True, eq=False)
class Pieces:
    """A concatenation. An elementwise operator goes into each part, and each part is stored in its place."""

    shape: Shape
    dtype: torch.dtype
    dim: int
    parts: tuple[Formula | Pieces, ...]

    @property
    def accesses(self) -> Iterator[Access]:
        return (access for part in self.parts for access in part.accesses)

    @property
    def cuts(self) -> tuple[Any, ...]:
        return self.dim, *((part.shape, isinstance(part, Pieces) and part.cuts) for part in self.parts)

    def split(self, whole: Formula | Pieces) -> Sequence[Formula | Pieces]:
        """The matching parts of a formula of this shape, or of pieces with the same cuts."""
        if isinstance(whole, Pieces):
            return whole.parts
        parts, start = [], 0
        for part in self.parts:
            parts.append(whole.sliced(self.dim, start, part.shape[self.dim]))
            start += part.shape[self.dim]
        return parts


def by_pieces(function: Callable[..., Formula], *operands: Any) -> Formula | Pieces:
    model = next((each for each in operands if isinstance(each, Pieces)), None)
    if model is None:
        return function(*operands)
    parts = tuple(by_pieces(function, *group) for group in zip(*map(model.split, operands), strict=True))
    return replace(model, dtype=parts[0].dtype, parts=parts)


@dataclass(frozen=True, eq=False)
class Product:
    """activation(alpha · scale · a b + beta · addend), of stored batches of matrices.

    It may have any contiguous shape. The scale multiplies element by element.
    """

    shape: Shape
    dtype: torch.dtype
    a: Formula
    b: Formula
    addend: Formula | None = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: str = "none"
    scale: Formula | None = None

    @property
    def accesses(self) -> Iterator[Access]:
        return (each.access for each in (self.a, self.b, self.addend, self.scale) if each)

    @property
    def matrices(self) -> Shape:
        return (*self.a.shape[:2], self.b.shape[2])


Value = Formula | Pieces | Product
