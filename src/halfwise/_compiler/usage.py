"""How a graph uses its tensors: which nodes share memory, who reads it, and what is worth storing."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from .._backends.cpu.fused import DTYPES
from .._formats import name_of as dtype_name
from .._internals.compiler import name_of
from .._internals.tensors import is_ordinary
from . import views
from .sizes import layout_of, size_of, symbols_in, typical

# Each is its first argument with some elements replaced. Those of a view are named with that view.
SCATTERS = {
    "index_put": None,
    "index_copy": None,
    "slice_scatter": "slice.Tensor",
    "select_scatter": "select.int",
}

# A backward run is ended to free at least this many bytes, and into at most this many runs.
_LEAST_FREED, _MOST_RUNS = 16 << 20, 16


def traced(node: Any) -> Any:
    """The fake tensor, or other value, that a node had when it was traced. A constant is its own."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(traced(node), torch.Tensor)


def is_number(node: fx.Node) -> bool:
    return isinstance(traced(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def tensors_of(node: fx.Node) -> Iterator[torch.Tensor]:
    value = traced(node)
    return (x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, torch.Tensor))


def objection(x: torch.Tensor, symbols: Any = None) -> str | None:
    """Why no kernel can take this tensor, if none can. Its sizes may hold only any `symbols` given."""
    if not x.is_cpu:
        return f"it has a tensor on {x.device.type}"
    if x.dtype not in DTYPES:
        return f"it has a {dtype_name(x.dtype)} tensor"
    if not is_ordinary(x) or x.is_neg():
        return "it has a tensor that is not plain and dense"
    if symbols is not None and not symbols_in((*layout_of(x)[1:], size_of(x.storage_offset()))) <= symbols:
        return "a size depends on the data"
    return None


class Usage:
    def __init__(self, graph: fx.Graph, symbols: Any, can_fuse: Callable[[fx.Node], bool]) -> None:
        self.position = {node: place for place, node in enumerate(graph.nodes)}
        self.objections = {
            node: next(filter(None, (objection(x, symbols) for x in tensors_of(node))), None)
            for node in graph.nodes
        }
        self.root: dict[fx.Node, fx.Node] = {}  # what each node is a view of; any other is its own
        self.readers: defaultdict[fx.Node, list[fx.Node]] = defaultdict(
            list
        )  # of each root, through any view
        for node in graph.nodes:
            base = node.args[0] if views.is_view(node) else None
            if isinstance(base, fx.Node) and not (self.objections[node] or self.objections[base]):
                self.root[node] = self.root[base]
                continue
            self.root[node] = node
            sources: list[fx.Node] = []  # with repeats
            fx.map_arg((node.args, node.kwargs), sources.append)
            for source in sources:
                self.readers[self.root[source]].append(node)

        self.wanted: set[fx.Node] = set()  # in memory, by a node that is no formula
        self.shared: set[fx.Node] = set()  # by formulas that end in different kernels
        ends: dict[fx.Node, set[fx.Node]] = {}
        for node in reversed(graph.nodes):
            readers = self.readers[node]
            reached = set().union(*(ends[reader] for reader in readers))
            if not all(map(can_fuse, readers)):
                self.wanted.add(node)
            elif len(reached) > 1:
                self.shared.add(node)
            ends[node] = reached if len(reached) == 1 and node not in self.wanted else {node}

        # For each scatter whose result is at last copied to the input that it started from, the later nodes
        # that read that input only to overwrite it.
        self.copied_back: dict[fx.Node, set[fx.Node]] = {}
        for node in graph.nodes:
            if name_of(node) == "copy_":
                self._follow(node.args[1], node.args[0], {node})

    def _follow(self, last: Any, start: Any, overwriters: set[fx.Node]) -> None:
        """`start` is the input, or the name and the arguments of a view of it."""
        scatters = []
        while name_of(last) in SCATTERS:
            scatters.append(last)
            last = last.args[0]
        for node in scatters if start in (last, (name_of(last), *last.args)) else ():
            self.copied_back[node] = overwriters
            if view := SCATTERS[name_of(node)]:  # its source may be a scatter into that very view
                self._follow(node.args[1], (view, node.args[0], *node.args[2:]), {node, *overwriters})

    def is_read_after(self, root: fx.Node, node: fx.Node, but: Any = ()) -> bool:
        later = (each for each in self.readers[root] if self.position[each] > self.position[node])
        return any(each not in but for each in later)

    def places_to_free_inputs(self) -> set[fx.Node]:
        """Where a backward graph's native run should end, so that the tensors saved for it can be freed.

        In one run they would all live until the last gradient had been allocated.
        """
        released: Counter[fx.Node] = Counter()
        for node, readers in self.readers.items():
            if node.op == "placeholder" and readers and is_tensor(node) and not self.objections[node]:
                dtype, shape, _ = layout_of(traced(node))
                released[readers[-1]] += dtype.itemsize * math.prod(map(typical, shape))
        enough, waiting, places = max(_LEAST_FREED, released.total() // _MOST_RUNS), 0, set()
        for node in sorted(released, key=self.position.__getitem__):
            if (waiting := waiting + released[node]) >= enough:
                places.add(node)
                waiting = 0
        return places

    def is_returned(self, root: fx.Node) -> bool:
        return any(reader.op == "output" for reader in self.readers[root])


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem
