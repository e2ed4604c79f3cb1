"""Running a lowered graph: binding its sizes, checking its tensors, and making its native calls."""

import functools
import itertools
import logging
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .._accelerate import hooks, ledger
from .._backends.cpu import chain
from .._backends.cpu import isa as isas
from .._backends.cpu.jit import Launch, Schedule
from .._backends.cpu.jit.kernel import POOL_FAILED
from .._backends.strides import extent
from .._internals.tensors import empty_on_cpu
from . import memory
from .checks import Expected, addresses_of, overlap
from .driver import Run, code_of
from .formulas import Buffer
from .lowering import Lowering
from .sizes import Table, Values
from .steps import STATUS

log = logging.getLogger("halfwise.compile")

# Bindings that a graph keeps. Generation never meets a size twice, and other work has a few.
_BINDINGS = 16

# For each symbol, the input that holds its value, and how to take it from there.
Sources = dict[Any, tuple[int, Callable[[Any], int]]]


class _BoundRun(NamedTuple):
    given: Expected
    made: tuple[Sequence[Any], ...]  # the shapes, strides and dtypes of its new tensors
    steps: Sequence[chain.Step]  # kept alive for the launch
    launch: Launch


class _RunPlan:
    """A run's tables. Its buffers are numbered: nothing, the status, the slots, the given, the made."""

    def __init__(self, run: Run, symbols: Sequence[Any], slots: memory.Slots, written: set[Buffer]) -> None:
        given, operands = run.given(), [access for step in run.steps for access in step.operands]
        numbers = {buffer: 2 + slot for buffer, slot in slots.numbers.items()}
        numbers |= {buffer: place for place, buffer in enumerate((*given, *run.made), 2 + slots.count)}
        self._buffers = array(
            "q", [numbers[at.buffer] if at.buffer else int(at is STATUS) for at in operands]
        )
        self._firsts = array("q", itertools.accumulate((len(step.operands) for step in run.steps), initial=0))
        offsets = [at.offset * at.buffer.layout.dtype.itemsize if at.buffer else 0 for at in operands]
        self._offsets: Table[int] = Table(offsets, symbols)

        recipes = {step.bind: None for step in run.steps}
        binds, places = list(recipes), {bind: place for place, bind in enumerate(recipes)}
        items = [(places[step.bind], step.sizes) for step in run.steps]
        self._steps = Table(items, symbols, lambda item, *target: binds[item[0]](*item[1], *target))
        self._given = Table(
            [buffer.layout[1:] for buffer in given], symbols, lambda item: (*item, extent(*item))
        )
        self._made: Table[Any] = Table([buffer.layout[1:] for buffer in run.made], symbols)
        self._dtypes = [[buffer.layout.dtype for buffer in group] for group in (given, run.made)]
        self._itemsizes = [dtype.itemsize for dtype in self._dtypes[0]]
        self._written = [place for place, buffer in enumerate(given) if buffer in written]

    def bind(self, values: Values, isa: isas.Isa, threads: int) -> _BoundRun:
        steps = self._steps.at(values, isa, threads)
        starts, offsets = array("q", map(_address, steps)), array("q", self._offsets.at(values))
        tables = (len(steps), starts, self._firsts, self._buffers, offsets)
        shapes, strides, extents = tuple(zip(*self._given.at(values), strict=True)) or ((), (), ())
        expected = Expected(self._dtypes[0], self._itemsizes, shapes, strides, extents, self._written)
        made = (*(tuple(zip(*self._made.at(values), strict=True)) or ((), ())), self._dtypes[1])
        return _BoundRun(expected, made, steps, chain.run_chain.bind(Schedule(1, 1), tables, isa))


_address = operator.attrgetter("address")


class _Binding(NamedTuple):
    """All that follows from the symbols' values and the number of threads."""

    runs: list[_BoundRun]
    sizes: Sequence[int]
    places: list[int]  # in the workspace, of the kernels' scratch, of each slot, and of its end


class _Frame:
    """One call. The driver's graph calls its methods."""

    def __init__(self, binding: _Binding, workspace: memory.Workspace) -> None:
        self._runs, self.size, self._status = binding.runs, binding.sizes.__getitem__, workspace.status
        self._scratch, *slots = (workspace.address + place for place in binding.places[:-1])
        self._common = [0, workspace.address, *slots]

    def run(self, number: int, given: list[Tensor]) -> list[Tensor]:
        expected, layouts, _, launch = self._runs[number]
        read = addresses_of(given, expected)
        made = list(map(empty_on_cpu, *layouts))
        buffers = array("q", [*self._common, *read, *map(Tensor.data_ptr, made)])
        arguments = self._common[1], self._scratch, buffers.buffer_info()[0]
        if ledger.is_started:
            ledger.time_compiled_run(lambda: launch.run(*arguments), (*given, *made))
        else:
            launch.run(*arguments)
        if status := self._status[chain.STATUS]:
            if status != chain.BAD_INDEX:
                raise RuntimeError(POOL_FAILED)
            index, size = self._status[chain.INDEX], self._status[chain.INDEXED_SIZE]
            raise IndexError(f"halfwise: index {index} is out of bounds for a dimension of size {size}")
        return made


class Program:
    """A compiled graph. It takes a list of the inputs, which it empties. Any thread may call it."""

    def __init__(self, module: fx.GraphModule, lowering: Lowering, sources: Sources) -> None:
        driver, symbols = lowering.driver, list(sources)
        self._traced, self._forward = code_of(module.graph, module), driver.finish(module)
        self._sources = list(sources.values())
        self._slots = memory.Slots([step for run in driver.runs for step in run.steps], symbols)
        self._runs = [_RunPlan(run, symbols, self._slots, lowering.written) for run in driver.runs]
        self._sizes: Table[int] = Table(list(driver.sizes), symbols)
        self._positive: Table[int] = Table(list(lowering.positive), symbols)
        self._zero: Table[int] = Table(list(lowering.zero), symbols)
        inputs = {
            place: lowering.homes.get(node)
            for place, node in enumerate(module.graph.find_nodes(op="placeholder"))
        }
        self._written = [place for place, x in inputs.items() if x and x.buffer in lowering.written]
        self._only_read = [place for place, x in inputs.items() if x and x.buffer not in lowering.written]
        self._bound = functools.lru_cache(_BINDINGS)(self._bind)

    def _bind(self, numbers: tuple[int, ...], isa: isas.Isa, threads: int) -> _Binding | None:
        """None if a size is 0, huge or at odds with another. PyTorch then runs the graph, or raises."""
        if max(map(abs, numbers), default=0) >= 2**62:
            return None
        values = Values.of(numbers)
        if any(self._zero.at(values)) or min(self._positive.at(values), default=1) <= 0:
            return None
        runs = [run.bind(values, isa, threads) for run in self._runs]
        steps = set().union(*(run.steps for run in runs))
        block = chain.STATUS_BYTES + max((step.block_bytes for step in steps), default=0)
        scratch = max((step.scratch_bytes for step in steps), default=0)
        places = memory.places([block, scratch, *self._slots.sizes(values)])
        return _Binding(runs, self._sizes.at(values), places)

    def __call__(self, inputs: list[Any]) -> Any:
        values = tuple([take(inputs[place]) for place, take in self._sources])
        binding = self._bound(values, isas.current(), torch.get_num_threads())
        with hooks.serving():
            if binding is None or (self._written and overlap(inputs, self._written, self._only_read)):
                why = "its inputs overlap" if binding else "a size is 0, or is not as the graph assumes"
                log.info("left to PyTorch: one call of a whole graph, as %s", why)
                return self._traced(*inputs)
            workspace = memory.borrow(binding.places[-1])
            outputs = self._forward(inputs, _Frame(binding, workspace))
        memory.give_back(workspace)
        return outputs
