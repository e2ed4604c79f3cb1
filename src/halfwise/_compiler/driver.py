"""The Python around a graph's native runs: an FX graph of those runs and of the calls left to PyTorch."""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import fx

from .formulas import Buffer
from .sizes import Size
from .steps import Step


@dataclass(eq=False)
class Run:
    """Steps with no call of PyTorch's between them."""

    node: fx.Node
    steps: list[Step] = field(default_factory=list)
    made: list[Buffer] = field(default_factory=list)  # the new tensors that it returns

    def given(self) -> list[Buffer]:
        """The tensors that it takes."""
        used = dict.fromkeys(access.buffer for step in self.steps for access in step.operands)
        made = set(self.made)
        return [buffer for buffer in used if buffer and buffer.tensor and buffer not in made]


class Driver:
    """Builds `forward(inputs, frame)`. It empties `inputs`, and drops each tensor after its last use."""

    def __init__(self, count: int) -> None:
        self.graph = fx.Graph()
        inputs, self._frame = self.graph.placeholder("inputs"), self.graph.placeholder("frame")
        self.inputs = [self.graph.call_function(operator.getitem, (inputs, place)) for place in range(count)]
        self.graph.call_method("clear", (inputs,))
        self.runs: list[Run] = []
        self.sizes: dict[Size, fx.Node] = {}  # that PyTorch's calls and the outputs need
        self._open: Run | None = None
        self._makers: dict[Buffer, Run] = {}

    def add(self, step: Step) -> None:
        if self._open is None:
            self._open = Run(self.graph.call_method("run", (self._frame, len(self.runs))))
            self.runs.append(self._open)
        self._open.steps.append(step)
        for access in step.operands:
            if access.buffer:
                self._makers.setdefault(access.buffer, self._open)

    def end_run(self) -> None:
        """Later steps go after whatever is copied into the graph now."""
        self._open = None

    def tensor(self, buffer: Buffer) -> fx.Node:
        """From now on the buffer is a tensor, which the run that first writes it allocates."""
        if buffer.tensor is None:
            run = self._makers[buffer]
            with self.graph.inserting_after(run.node):
                buffer.tensor = self.graph.call_function(operator.getitem, (run.node, len(run.made)))
            run.made.append(buffer)
        return buffer.tensor

    def size(self, size: Size) -> Any:
        if not isinstance(size, int) and size not in self.sizes:
            with self.graph.inserting_after(self._frame):
                self.sizes[size] = self.graph.call_method("size", (self._frame, len(self.sizes)))
        return self.sizes.get(size, size)

    def copy(self, node: fx.Node, fetch: Callable[[fx.Node], Any]) -> fx.Node:
        """One of the traced graph's nodes, on the driver's own arguments. It keeps no fake tensor alive."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), fetch)
        return self.graph.create_node(node.op, node.target, args, kwargs, node.name)

    def copy_before_run(self, node: fx.Node, fetch: Callable[[fx.Node], Any]) -> fx.Node:
        """A node that needs nothing from the open run, which may go on and read it."""
        with self.graph.inserting_before(self._open.node) if self._open else nullcontext():
            return self.copy(node, fetch)

    def finish(self, attributes: fx.GraphModule) -> Callable[..., Any]:
        for run in self.runs:
            run.node.args = (*run.node.args, [buffer.tensor for buffer in run.given()])
        return code_of(self.graph, attributes)


def code_of(graph: fx.Graph, attributes: fx.GraphModule) -> Callable[..., Any]:
    """A graph as a function, which does not keep it alive. A large model's nodes take many megabytes."""
    module = fx.GraphModule(attributes, graph)
    constants = SimpleNamespace(**{name: getattr(module, name) for name in _attribute_names(graph)})
    return partial(type(module).forward, constants)


def _attribute_names(graph: fx.Graph) -> set[str]:
    return {str(node.target).partition(".")[0] for node in graph.find_nodes(op="get_attr")}
