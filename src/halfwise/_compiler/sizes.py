"""Sizes and layouts that may be symbolic, and their values at a call."""

import functools
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import sympy
import torch

from .._internals.compiler import SIZE_NAMES, size_source

Size = Any  # an int, or a SymPy expression
Shape = tuple[Size, ...]
Result = TypeVar("Result")

# Where a choice depends on a symbol, it counts as this. So none follows from the first call's sizes.
_TYPICAL, _LEAST_TYPICAL = 1009, 64
# Thread counts, and ways in which symbols agree, that a table is kept ready for.
_KEPT = 8
_NAME = re.compile(r"[a-z]\w*")


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    strides: Shape


def size_of(number: int | torch.SymInt) -> Size:
    return _expanded(number.node.expr) if isinstance(number, torch.SymInt) else number


@functools.lru_cache(maxsize=4096)
def _expanded(size: Size) -> Size:
    expanded = sympy.expand(size)
    return int(expanded) if expanded.is_Integer else expanded


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.dtype, tuple(map(size_of, tensor.shape)), tuple(map(size_of, tensor.stride())))


def symbols_in(item: Any) -> set[sympy.Symbol]:
    """Of a size, or of nested tuples of them."""
    if isinstance(item, tuple):
        return set().union(*(symbols_in(each) for each in item if type(each) is not int))
    return item.free_symbols if isinstance(item, sympy.Expr) else set()


def same(first: Size, second: Size) -> bool:
    """Whether they are provably equal."""
    return first == second or (not isinstance(gap := first - second, int) and _expanded(gap) == 0)


@functools.lru_cache(maxsize=4096)
def typical(size: Size) -> int:
    """A number to choose by. What varies is always large, so that nothing takes it for 0, 1 or a few."""
    if not symbols_in(size):
        return int(size)
    estimate = int(_estimate(size))
    return estimate if estimate >= _LEAST_TYPICAL else _TYPICAL


def is_negative(size: Size) -> bool:
    """Typically, if it varies."""
    return bool(_estimate(sympy.sympify(size)) < 0)


def _estimate(size: Size) -> Size:
    if not size.args:
        return sympy.Integer(_TYPICAL) if size.is_Symbol else size
    if size.is_Add or size.is_Mul:
        return size.func(*map(_estimate, size.args))
    # Such as a quotient, whose divisor must not be 0.
    parts = (typical(x) if x.free_symbols and x.is_integer else _estimate(x) for x in size.args)
    return size.func(*map(sympy.sympify, parts))


def is_provably_dense(shape: Shape, strides: Shape) -> bool:
    dims, reach = {dim for dim, size in enumerate(shape) if size != 1}, 1
    while (dim := next((each for each in dims if same(strides[each], reach)), None)) is not None:
        dims.remove(dim)
        reach *= shape[dim]
    return not dims


def contiguous(shape: Shape) -> Shape:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1][: len(shape)])


def lie_alike(shape: Shape, first: Shape, second: Shape) -> bool:
    return all(size == 1 or same(*pair) for size, *pair in zip(shape, first, second, strict=True))


class Values(NamedTuple):
    """The symbols' values at a call."""

    distinct: tuple[int, ...]
    places: tuple[int, ...]  # of each symbol's value among those

    @classmethod
    def of(cls, values: Sequence[int]) -> "Values":
        distinct = tuple(dict.fromkeys(values))
        return cls(distinct, tuple(map(distinct.index, values)))


class Table(Generic[Result]):
    """A tuple of `convert(item, *context)`, for items that are nested tuples of sizes.

    Generation has new sizes at every token, and a symbol for each layer's cache, though all have one value.
    So an item without symbols is converted once, and items whose symbols agree are converted once a call.
    """

    def __init__(
        self,
        items: Sequence[Any],
        symbols: Sequence[sympy.Symbol],
        convert: Callable[..., Result] | None = None,
    ) -> None:
        self._convert = convert
        self._sources = [_source(item) for item in items]
        self._numbers = {str(symbol): number for number, symbol in enumerate(symbols)}
        self._fixed = functools.lru_cache(_KEPT)(self._convert_fixed)
        self._varying = functools.lru_cache(_KEPT)(self._compile_varying)
        self._constants = dict.fromkeys(each for each in self._sources if not self._has_symbol(each))

    def _has_symbol(self, source: str) -> bool:
        return not self._numbers.keys().isdisjoint(_NAME.findall(source))

    def _converted(self, items: Sequence[Any], context: Sequence[Hashable]) -> list[Result]:
        return [self._convert(item, *context) for item in items] if self._convert else list(items)

    def _convert_fixed(self, context: tuple[Hashable, ...]) -> list[Result]:
        return self._converted(eval(f"[{', '.join(self._constants)}]"), context)

    def _compile_varying(self, places: tuple[int, ...]) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """A function for the distinct items, and one that picks the whole table from the fixed and those."""
        names = {name: f"values[{places[number]}]" for name, number in self._numbers.items()}
        sources = [_NAME.sub(lambda found: names.get(found[0], found[0]), each) for each in self._sources]
        order = list(dict.fromkeys((*self._constants, *sources)))
        evaluate = eval(f"lambda values: [{', '.join(order[len(self._constants) :])}]", dict(SIZE_NAMES))
        picks = list(map({source: place for place, source in enumerate(order)}.get, sources))
        return evaluate, operator.itemgetter(*picks) if picks[1:] else tuple

    def at(self, values: Values, *context: Hashable) -> tuple[Result, ...]:
        evaluate, pick = self._varying(values.places)
        return pick(self._fixed(context) + self._converted(evaluate(values.distinct), context))


def _source(item: Any) -> str:
    if isinstance(item, tuple):
        return f"({''.join(_source(each) + ', ' for each in item)})"
    return _size_source(item) if isinstance(item, sympy.Expr) else repr(item)


_size_source = functools.lru_cache(maxsize=4096)(size_source)
