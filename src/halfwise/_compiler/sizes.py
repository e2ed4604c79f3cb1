"""Sizes and layouts that may be symbolic, and their values at a call."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import sympy
import torch

from .._internals.compiler import SIZE_NAMES, size_source

Size = Any  # an int, or a SymPy expression
Shape = tuple[Size, ...]
Result = TypeVar("Result")

# Where speed alone depends on a symbol, it counts as this. So no choice follows from the first call's sizes.
_TYPICAL = 1009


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
    if isinstance(size, int):
        return size
    return int(size.xreplace(dict.fromkeys(size.free_symbols, sympy.Integer(_TYPICAL))))


def contiguous(shape: Shape) -> Shape:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1][: len(shape)])


def lie_alike(shape: Shape, first: Shape, second: Shape) -> bool:
    return all(size == 1 or same(*pair) for size, *pair in zip(shape, first, second, strict=True))


def _source(item: Any) -> str:
    if isinstance(item, tuple):
        return f"({''.join(_source(each) + ', ' for each in item)})"
    return _size_source(item) if isinstance(item, sympy.Expr) else repr(item)


_size_source = functools.lru_cache(maxsize=4096)(size_source)


class Table(Generic[Result]):
    """A list of `convert(item, *context)`, for items that are nested tuples of sizes.

    Generation has new sizes at every token. So an item without symbols is converted once, and items that
    come out equal, as each layer's do, are converted once for a call.
    """

    def __init__(
        self,
        items: Sequence[Any],
        symbols: Sequence[sympy.Symbol],
        convert: Callable[..., Result] | None = None,
    ) -> None:
        self._convert: Callable[..., Any] = convert or (lambda item: item)
        self._places = [place for place, item in enumerate(items) if symbols_in(item)]
        varying = _source(tuple(items[place] for place in self._places))
        self._varying = eval(f"lambda {', '.join(map(str, symbols))}: {varying}", dict(SIZE_NAMES))
        self._items = [None if symbols_in(item) else _as_integers(item) for item in items]
        self._fixed: dict[Hashable, list[Any]] = {}

    def at(self, values: Sequence[int], *context: Hashable) -> list[Result]:
        """The list, for these values of the symbols."""
        if (fixed := self._fixed.get(context)) is None:
            converted = {item: self._convert(item, *context) for item in set(self._items) - {None}}
            fixed = self._fixed[context] = list(map(converted.get, self._items))
        results, items = fixed.copy(), self._varying(*values)
        converted = {item: self._convert(item, *context) for item in set(items)}
        for place, item in zip(self._places, items, strict=True):
            results[place] = converted[item]
        return results


def _as_integers(item: Any) -> Any:
    """Symbols that cancel leave one of SymPy's integers."""
    if isinstance(item, tuple):
        return tuple(map(_as_integers, item))
    return int(item) if isinstance(item, sympy.Expr) else item
