"""Which nodes are views, and what they do to a value that is not in memory yet."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from .._internals.compiler import larger, name_of
from .formulas import Formula, Pieces, Product, Value
from .sizes import Shape


def _transposed(x: Formula, shape: Shape, first: int = 0, second: int = -1) -> Formula:
    order = list(range(len(shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.picked(shape, order)


def _sliced(x: Formula, shape: Shape, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    if isinstance(start, fx.Node) or isinstance(step, fx.Node):
        return None
    dim %= len(shape)
    start = start or 0
    if start < 0:
        start += x.shape[dim]
        start = max(start, 0) if isinstance(start, int) else larger(start, 0)
    return x.sliced(dim, start, shape[dim], step)


def _selected(x: Formula, shape: Shape, dim: int, index: Any) -> Formula | None:
    if isinstance(index, fx.Node):
        return None
    dim %= len(x.shape)
    return x.selected(dim, index + x.shape[dim] if index < 0 else index)


_RESHAPES = frozenset(
    ("view", "_unsafe_view", "alias", "detach", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
)
# Each takes the formula, the view's shape and the operator's other arguments. None means "store it first".
OF_FORMULAS: dict[str, Callable[..., Formula | None]] = {
    **dict.fromkeys(_RESHAPES, lambda x, shape, *others: x.reshaped(shape)),
    "expand": lambda x, shape, *others, **options: x.expanded(shape),
    "permute": lambda x, shape, dims: x.picked(shape, dims),
    "t": _transposed,
    "transpose.int": _transposed,
    "slice.Tensor": _sliced,
    "select.int": _selected,
}
_LISTS = frozenset(("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unbind.int"))
# Each stays inside its base, so the strides that were traced for it are all that is needed.
_VIEWS = frozenset((*OF_FORMULAS, *_LISTS, "diagonal", "unfold"))


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return name_of(node.all_input_nodes[0]) in _LISTS
    return name_of(node) in _VIEWS


def can_view_unstored(node: fx.Node) -> bool:
    return name_of(node) in OF_FORMULAS


def view(node: fx.Node, base: Value, shape: Shape) -> Value | None:
    """The view that `node` takes of `base`, or None if that has to be stored first."""
    name = name_of(node)
    if isinstance(base, Product):
        return replace(base, shape=shape) if name in _RESHAPES else None
    if isinstance(base, Pieces):
        return base if name in _RESHAPES and shape == base.shape else None
    return OF_FORMULAS[name](base, shape, *node.args[1:], **node.kwargs)
