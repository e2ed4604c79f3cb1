"""The walk over a graph, and what its rules may ask for.

A rule gives a node's value, and nothing is computed until some value is needed in memory. It is then stored
with the strides that it was traced with, so that its views, and PyTorch's calls, find what they expect.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .._backends.strides import may_overlap_itself
from .._internals.compiler import may_write, name_of
from .._internals.operators import UNDECLARED_VIEWS, OpOverload
from . import products, steps, views
from .dequantizing import dequantized
from .driver import Driver
from .formulas import Buffer, Formula, Pieces, Product, Unsupported, Value, load, number
from .sizes import (
    Layout,
    Shape,
    Size,
    contiguous,
    is_provably_dense,
    layout_of,
    lie_alike,
    same,
    size_of,
    symbols_in,
    typical,
)
from .usage import Usage, is_item, is_number, is_tensor, tensors_of, traced

# A longer formula is stored, which bounds a kernel's compile time and the registers that it spills.
_MOST_TERMS = 80


class Rule(NamedTuple):
    """`lower(lowering, node, *args, **kwargs)` gives the node's value, or a buffer for each of its results.

    It gives None if it has seen to the node's memory. It may raise `Unsupported` until it has done that.
    """

    lower: Callable[..., Any]
    fuses: bool = True  # whether it takes formulas that are not stored
    reads: bool = True  # whether its tensors give more than a dtype and a shape


class Lowering:
    def __init__(
        self, graph: fx.Graph, symbols: Sequence[Any], rules: Mapping[str, Rule], is_backward: bool
    ) -> None:
        self._symbols, self._rules = set(symbols), rules
        self.usage = Usage(graph, self._symbols, lambda node: rules.get(name_of(node), _NO_RULE).fuses)
        inputs = graph.find_nodes(op="placeholder")
        self.driver = Driver(len(inputs))
        self.left: list[tuple[fx.Node, str]] = []  # to PyTorch, with the reason
        self.positive: set[Size] = set()  # what the steps assume of the sizes at a call
        self.zero: set[Size] = set()
        self.written: set[Buffer] = set()  # inputs that steps write to

        self.pending: dict[fx.Node, Value] = {}  # nodes that are not computed yet
        self.homes: dict[fx.Node, Formula] = {}  # nodes that are in memory, with their traced strides
        self._results: dict[fx.Node, Sequence[Buffer | None]] = {}
        self._sizes: dict[fx.Node, Size] = {}
        self._copies: dict[fx.Node, Any] = {}  # in the driver
        self.in_place_of: dict[fx.Node, fx.Node] = {}  # nodes that have overwritten another
        self.aliased: set[Buffer] = set()  # PyTorch may have returned a view of these
        self._reads_storages = any("as_strided" in name_of(node) for node in graph.nodes)
        self.layout = functools.cache(lambda node: layout_of(traced(node)))

        for node, copy in zip(inputs, self.driver.inputs, strict=True):
            self._receive(node, copy)
        ends = self.usage.places_to_free_inputs() if is_backward else set()
        for node in graph.nodes:
            if node.op != "placeholder" and self.usage.root[node] is node:
                self._visit(node)
            if node in ends:
                self.driver.end_run()

    def _visit(self, node: fx.Node) -> None:
        sources = node.all_input_nodes
        if is_item(node) and sources[0] in self._results:
            if buffer := self._results[sources[0]][node.args[1]]:  # type: ignore[index]
                self.homes[node] = load(buffer)
            else:
                self._copies[node] = None
        elif node.op == "output":
            self.driver.copy(node, self._fetch)
        elif self._is_size(node) and (name_of(node).startswith("sym_") or not any(map(is_tensor, sources))):
            self._sizes[node] = size_of(traced(node))
        elif node.op == "get_attr" or is_item(node) or all(map(is_number, (node, *sources))):
            self._receive(node, self.driver.copy_before_run(node, self._fetch))
        else:
            try:
                self._lower(node)
            except Unsupported as reason:
                self._leave(node, str(reason))

    def _is_size(self, node: fx.Node) -> bool:
        value = traced(node)
        return isinstance(value, torch.SymInt) and symbols_in(size_of(value)) <= self._symbols

    def _lower(self, node: fx.Node) -> None:
        involved = (node, *node.all_input_nodes)
        if objection := next(filter(None, map(self.usage.objections.get, involved)), None):
            raise Unsupported(objection)
        rule = self._rules.get(name_of(node), _NO_RULE)
        shapes = [
            layout_of(x).shape for each in involved[: None if rule.reads else 1] for x in tensors_of(each)
        ]
        if is_tensor(node) and rule.fuses:
            self._check_room(node)
            if 0 in shapes[0] and not (may_write(node) or any(0 not in shape for shape in shapes[1:])):
                self.pending[node] = number(0, shapes[0]).cast(traced(node).dtype)
                return
        has_rule = rule is not _NO_RULE and traced(node) is not None
        if any(0 in shape for shape in shapes[: None if has_rule and name_of(node) != "cat" else 1]):
            raise Unsupported("it has an empty tensor")
        if not has_rule:
            raise Unsupported("the back end has no rule for it")
        value = rule.lower(self, node, *node.args, **node.kwargs)
        self.positive.update(size for shape in shapes for size in shape if not isinstance(size, int))
        if isinstance(value, Buffer):
            self.homes[node] = load(value)
        elif isinstance(value, list):
            self._results[node] = value
        elif value is not None:
            self.pending[node] = value
            if self._should_store(node, value):
                self.settle(node)

    def _check_room(self, node: fx.Node) -> None:
        """A functional `copy` or scatter keeps its first argument's strides and offset, whatever they are."""
        _, shape, strides = self.layout(node)
        if 0 in shape or (is_provably_dense(shape, strides) and self._offset(node) == 0):
            return
        if may_overlap_itself(tuple(map(typical, shape)), tuple(map(typical, strides))):
            raise Unsupported("its result may overlap itself")
        if self._reads_storages:
            raise Unsupported("as_strided may read the gaps in its result")

    def _should_store(self, node: fx.Node, value: Value) -> bool:
        is_wanted, is_shared = node in self.usage.wanted, node in self.usage.shared
        if isinstance(value, Product):
            return is_wanted or len(self.usage.readers[node]) > 1
        if isinstance(value, Pieces):
            return is_wanted or is_shared or sum(1 for _ in value.accesses) > _MOST_TERMS
        if value.is_stored or dequantized(value):  # a product reads 8-bit weights where they lie
            return False
        # Repeating it in each kernel must read no more than loading it would.
        units = value.shape.count(1)
        full = (at.buffer for at in value.accesses if at.buffer and at.strides.count(0) == units)
        is_light = value.is_cheap and sum(each.layout.dtype.itemsize for each in full) <= value.dtype.itemsize
        return is_wanted or (is_shared and not is_light) or len(value.terms) > _MOST_TERMS

    def _leave(self, node: fx.Node, reason: str) -> None:
        self.left.append((node, reason))
        if may_write(node):
            for each in [each for each in self.pending if self.usage.is_read_after(each, node)]:
                self.settle(each)
        copies = {each: self._fetch(each) for each in node.all_input_nodes}
        op = node.target
        if not isinstance(op, OpOverload) or op.is_view or name_of(node).startswith(UNDECLARED_VIEWS):
            homes = (self.homes.get(self.usage.root[each]) for each in copies)
            self.aliased.update(home.buffer for home in homes if home)
        self.driver.end_run()
        self._receive(node, self.driver.copy(node, copies.__getitem__))

    def _receive(self, node: fx.Node, copy: fx.Node) -> None:
        self._copies[node] = copy
        if self._is_size(node):
            self._sizes[node] = size_of(traced(node))
        elif is_tensor(node) and not self.usage.objections[node]:
            self.homes[node] = load(Buffer(self.layout(node), copy, is_given=True))

    def _fetch(self, node: fx.Node) -> Any:
        """The node as the driver has it: a real tensor, or a number."""
        if node in self._copies:
            return self._copies[node]
        if node in self._sizes:
            return self.driver.size(self._sizes[node])
        if node in self.in_place_of:
            return self._fetch(self.in_place_of[node])
        if node in self._results:
            return [buffer and self.driver.tensor(buffer) for buffer in self._results[node]]
        if self.usage.root[node] is not node:
            return self.driver.copy(node, self._fetch)
        return self.driver.tensor(self.settle(node).buffer)

    def _offset(self, node: fx.Node) -> Size:
        return size_of(traced(node).storage_offset())

    def number(self, argument: Any) -> Any:
        """A Python number as it is, or a node's size."""
        if isinstance(argument, fx.Node) and argument not in self._sizes:
            raise Unsupported("it takes a number that only PyTorch computes")
        return self._sizes[argument] if isinstance(argument, fx.Node) else argument

    def assume_equal(self, first: Shape, second: Shape) -> None:
        if len(first) != len(second):
            raise Unsupported("its shapes do not match")
        for one, other in zip(first, second, strict=True):
            if not same(one, other):
                if not symbols_in((one, other)):
                    raise Unsupported("its shapes do not match")
                self.zero.add(one - other)

    def value(self, node: fx.Node) -> Value:
        root = self.usage.root[node]
        if root is node and node not in self.pending and node not in self.homes:
            raise Unsupported("it takes a tensor that was not traced")
        if root is node:
            return self.pending.get(node) or self.homes[node]
        if root in self.pending and views.can_view_unstored(node):
            base: Any = node.args[0]
            if viewed := views.view(node, self.value(base), self.layout(node).shape):
                return viewed
        return self.settle(node)

    def formula(self, node: fx.Node) -> Formula:
        value = self.value(node)
        return value if isinstance(value, Formula) else self.settle(node)

    def stored(self, node: fx.Node) -> Formula:
        """In memory, with any strides."""
        value = self.formula(node)
        return value if value.is_stored else self.settle(node)

    def settle(self, node: fx.Node) -> Formula:
        """In memory, with the strides that it was traced with."""
        root = self.usage.root[node]
        if root in self.pending:
            self.homes[root] = self.store(self.pending.pop(root), load(Buffer(self.layout(root))))
        home = self.homes[root]
        if root is node:
            return home
        return load(
            home.buffer, self.layout(node), home.access.offset + self._offset(node) - self._offset(root)
        )

    def temporary(self, value: Value) -> Formula:
        """A contiguous copy."""
        return self.store(value, load(Buffer(Layout(value.dtype, value.shape, contiguous(value.shape)))))

    def store(self, value: Value, target: Formula) -> Formula:
        if 0 in value.shape:
            self.driver.add(steps.allocation(target))
        elif isinstance(value, Pieces):
            for part, place in zip(value.parts, value.split(target), strict=True):
                self.store(part, place)  # type: ignore[arg-type]
        elif isinstance(value, Formula):
            self.driver.add(steps.store(value, target))
        elif matrices := target.reshaped(value.matrices):
            self.driver.add(products.step(value, matrices))
        elif lie_alike(value.shape, target.access.strides, contiguous(value.shape)):
            layout = Layout(value.dtype, value.matrices, contiguous(value.matrices))
            self.driver.add(products.step(value, load(target.buffer, layout, target.access.offset)))
        else:
            self.store(self.temporary(value), target)
        return target


def _no_rule() -> None: ...


_NO_RULE = Rule(_no_rule, fuses=False)
