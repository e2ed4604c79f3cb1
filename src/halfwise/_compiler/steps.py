"""A step is a kernel's launch whose sizes may still be symbolic. This makes those of formulas."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .._backends.cpu import chain, fused
from .._backends.cpu.fused import REDUCTIONS, Lanes, Nest, Pattern, Term
from .formulas import Access, Formula, apply, merged
from .sizes import Shape, Size, typical

# An operand that is the address of the chain's status, and one that is 0.
STATUS, ABSENT = Access(None, "status", ()), Access(None, 0, ())


class Step(NamedTuple):
    bind: Callable[..., chain.Step]  # takes the sizes' values, the instruction set and the number of threads
    sizes: Shape  # with nested tuples
    operands: tuple[Access, ...]


@functools.cache
def recipe(bind: Callable[..., chain.Step], *settings: Hashable) -> Callable[..., chain.Step]:
    """`bind` with its first arguments. Equal recipes are one object, so equal steps are bound once."""
    return functools.partial(bind, *settings)


def allocation(target: Formula) -> Step:
    """The step that fills a tensor without elements."""
    return Step(_nothing, (), (target.access,))


def _nothing(*target: object) -> chain.Step:
    return chain.Step()


def store(value: Formula, target: Formula, offsets: Formula | None = None) -> Step:
    """The step that writes a formula to a view of a buffer, at further offsets if any."""
    if (
        target.dtype.is_floating_point
        and target.dtype.itemsize < 4
        and value.terms[-1] == Term("cast", (len(value.terms) - 2,), target.dtype)
    ):
        value = replace(value, terms=value.terms[:-1])  # storing rounds anyway
    whole = apply("store", value, *([offsets] if offsets else []), detail=target.access)
    accesses, written = list(whole.accesses), target.access.strides
    dims = [dim for dim, size in enumerate(whole.shape) if size != 1]
    dims.sort(key=lambda dim: -(typical(written[dim]) or float("inf")))
    reducing = frozenset().union(*whole.dims_of_reductions()) if whole.reduces else dims
    outer, row = [dim for dim in dims if dim in reducing], [dim for dim in dims if dim not in reducing]
    lanes = Lanes.OUTER
    if whole.reduces:
        lanes, outer = _lanes_of_reductions(accesses, outer)
    (outer_sizes, outer), (row_sizes, row) = (merged(whole.shape, each, accesses) for each in (outer, row))

    terms, arguments = [], []
    for term in whole.terms:
        detail = term.detail
        if isinstance(detail, Access):
            groups = ([detail.strides[dim] for dim in outer] or [0], [detail.strides[dim] for dim in row])
            strides, inner = (*_known(groups[0]), *_known(groups[1])), _known(detail.inner)
            pairs = zip((*strides, *inner), (*groups[0], *groups[1], *detail.inner), strict=True)
            arguments += [detail.offset] * (detail.buffer is None)
            arguments += [stride for known, stride in pairs if known is None]
            detail = Pattern(detail.buffer.layout.dtype if detail.buffer else torch.int64, strides, inner)
        elif term.op in REDUCTIONS:
            arguments += detail
            detail = len(detail)
        elif term.op in ("float", "integer"):
            arguments.append(detail)
            detail = None
        terms.append(term._replace(detail=detail))
    nest = Nest(tuple(terms), max(len(outer), 1), len(row), lanes)
    operands = (*(access for access in accesses if access.buffer), STATUS)
    return Step(recipe(fused.bind, nest), ((*(outer_sizes or [1]), *row_sizes), tuple(arguments)), operands)


def _lanes_of_reductions(accesses: Sequence[Access], outer: list[int]) -> tuple[Lanes, list[int]]:
    """Put the lanes where most loads are contiguous. Also gives the outer dimensions' order."""
    bound = [access for access in accesses if access.inner and any(step != 0 for step in access.inner)]
    votes = {dim: sum(access.strides[dim] == 1 for access in bound) for dim in outer}
    best = max(outer, key=votes.__getitem__, default=None)
    if best is None or votes[best] <= sum(access.inner[-1] == 1 for access in bound):
        return Lanes.INNER, outer
    return Lanes.OUTER, sorted(outer, key=lambda dim: dim == best)


def _known(strides: Sequence[Size]) -> tuple[int | None, ...]:
    """What a kernel is compiled for: each 0, and a 1 where there may be lanes."""
    last = len(strides) - 1
    return tuple(
        0 if step == 0 else 1 if step == 1 and at == last else None for at, step in enumerate(strides)
    )
