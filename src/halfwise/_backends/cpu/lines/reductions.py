"""Sums, `dot`, the Euclidean norm, `argmax` and `argmin`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...._internals.tensors import empty_on_cpu, is_lazy_zero
from ...._sizes import ceil_div
from ...operands import address, check_storages
from ...strides import Sizes, contiguous_layout, is_dense
from ..isa import Isa
from ..jit import F32, I32, I64, Pointer, Record, Scratch, Value, constant, intrinsic, kernel, minimum, select
from . import walk
from .walk import Line, Shape, Step, Walk

# One line is cut into pieces of this length, for the threads to share.
_PIECE = 1 << 15


class _Arguments(NamedTuple):
    x: int
    other: int
    out: int


@kernel(_Arguments, Walk)
def reduce_lines(
    job: Record,
    task: Value,
    scratch: Scratch,
    isa: Isa,
    are_rows: bool,
    dtypes: tuple[torch.dtype, torch.dtype],
    term: str,
    takes_root: bool,
) -> None:
    """out = Σ term, or its square root. `dtypes` are those that it reads and writes."""
    x, other = Pointer(job.x, dtypes[0]), Pointer(job.other, dtypes[0])
    terms = {
        "element": lambda step: step.load(x),
        "square": lambda step: step.load(x) * step.load(x),
        "product": lambda step: step.load(x) * step.load(other),
    }
    for line in walk.lines(job, task, isa, are_rows, dtypes[0]):
        total = line.sum(terms[term])
        line.put(Pointer(job.out, dtypes[1]), intrinsic("sqrt", total) if takes_root else total)


def _reduced(
    out: torch.Tensor, shape: Shape, term: str, x: torch.Tensor, other: torch.Tensor
) -> torch.Tensor:
    takes_root = term == "square"
    if out.numel() == 1 and shape.length > _PIECE:
        parts = empty_on_cpu((ceil_div(shape.length, _PIECE),), (1,), torch.float32)
        launch = walk.bind(reduce_lines, shape, (x.dtype, parts.dtype), term, False, piece=_PIECE)
        launch.run(address(x), address(other), parts.data_ptr())
        x, shape, term = parts, Shape(1, parts.numel(), 1), "element"
    launch = walk.bind(reduce_lines, shape, (x.dtype, out.dtype), term, takes_root)
    launch.run(address(x), address(other), out.data_ptr())
    return out


def sums(terms: int, shape: Shape, out: torch.Tensor) -> torch.Tensor:
    """Add up each line of the float32 `terms` at an address. The threads do not affect the order."""
    walk.bind(reduce_lines, shape, (torch.float32, out.dtype), "element", False).run(terms, 0, out.data_ptr())
    return out


def dot(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor | None:
    if x.dim() != 1 or x.numel() < walk.MIN_ELEMENTS or (other.dtype, other.shape) != (x.dtype, x.shape):
        return None
    if is_lazy_zero(x) or is_lazy_zero(other):  # unlike other operators, `dot` is given them as they are
        return None
    check_storages(x, other)
    out = empty_on_cpu((), (), x.dtype)
    return _reduced(out, Shape(1, x.numel(), 1), "product", x.contiguous(), other.contiguous())


@functools.lru_cache(maxsize=256)
def _reduction(sizes: Sizes, dims: Sizes, keepdim: bool) -> tuple[Shape, Sizes] | None:
    """The lines and the result's shape, if the dimensions are neighbours. No `dims` means all."""
    rank = len(sizes)
    if not (rank and all(-rank <= dim < rank for dim in dims)):
        return None
    reduced = sorted(dim % rank for dim in dims or range(rank))
    first, last = reduced[0], reduced[-1]
    shape = Shape.along(sizes, first, last)
    # PyTorch takes the size of a lone element, whose square may overflow.
    if reduced != list(range(first, last + 1)) or not 1 < shape.length < walk.MAX_LENGTH:
        return None
    return shape, (*sizes[:first], *[1] * (len(reduced) * keepdim), *sizes[last + 1 :])


def _lines_and_result(
    x: torch.Tensor, dims: Sequence[int] | None, keepdim: bool, dtype: torch.dtype
) -> tuple[Shape, torch.Tensor] | None:
    if x.numel() < walk.MIN_ELEMENTS or not x.is_contiguous():
        return None
    check_storages(x)
    found = _reduction(x.shape, tuple(dims or ()), keepdim)
    return found and (found[0], empty_on_cpu(*contiguous_layout(found[1]), dtype))


def total(
    x: torch.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor | None:
    """A sum with one result. PyTorch shares those between threads, and rounds each thread's part to half."""
    if x.numel() < _PIECE or dtype not in (None, x.dtype):
        return None
    rank = x.dim()
    dims = {each % rank for each in dim or range(rank) if -rank <= each < rank}
    if len(dims) != len(dim or dims) or math.prod(x.shape[each] for each in dims) != x.numel():
        return None
    check_storages(x)
    dense = x if is_dense(x.shape, x.stride()) else x.contiguous()
    out = empty_on_cpu(*contiguous_layout((1,) * (rank if keepdim else rank - len(dims))), x.dtype)
    return _reduced(out, Shape(1, x.numel(), 1), "element", dense, dense)


def vector_norm(
    x: torch.Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor | None:
    if type(ord) not in (int, float) or ord != 2 or dtype not in (None, x.dtype, torch.float32):
        return None
    found = _lines_and_result(x, dim, keepdim, dtype or x.dtype)
    return found and _reduced(found[1], found[0], "square", x, x)


@kernel(_Arguments, Walk)
def find_extreme(
    job: Record, task: Value, scratch: Scratch, isa: Isa, are_rows: bool, dtype: torch.dtype, largest: bool
) -> None:
    """The first place of the largest or smallest element. NaN beats both."""
    x, beats = Pointer(job.x, dtype), operator.gt if largest else operator.lt

    def better(best: Value, other: Value) -> Value:
        return select(beats(other, best) | (other != other), other, best)

    def one(line: Line) -> None:
        best = line.extreme(
            lambda step: step.load(x), better, constant(-math.inf if largest else math.inf, F32)
        )
        nowhere = constant(walk.MAX_LENGTH - 1, I32)

        def place(step: Step) -> Value:
            value = step.load(x)
            return select((value == best) | (value != value), step.places(), nowhere)

        line.put(Pointer(job.out, I64), line.extreme(place, minimum, nowhere).to(I64))

    for line in walk.lines(job, task, isa, are_rows, dtype):
        one(line)


def place_of_extreme(
    largest: bool, x: torch.Tensor, dim: int | None = None, keepdim: bool = False
) -> torch.Tensor | None:
    if not (found := _lines_and_result(x, None if dim is None else [dim], keepdim, torch.int64)):
        return None
    shape, out = found
    walk.bind(find_extreme, shape, x.dtype, largest).run(address(x), 0, out.data_ptr())
    return out
