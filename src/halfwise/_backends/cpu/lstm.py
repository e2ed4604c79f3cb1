"""One direction of one LSTM layer: a product and one fused pass over the gates for each step of time.

The sequence is packed, as rows: `sizes[t]` of them for step t, which belong to the first `sizes[t]` items.
The cell state and its gradient stay in float32 from the first step to the last.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..._internals import onednn
from ..._sizes import ceil_div
from ..operands import address, address_to_write
from . import isa as isas
from .activations import activate, times_slope
from .gemm import Form, plan_product
from .isa import Isa
from .jit import (
    F32,
    Kernel,
    Launch,
    Pointer,
    Record,
    Schedule,
    Scratch,
    Value,
    fma,
    kernel,
    loop,
    minimum,
    vectors,
    when,
)

# About 3 µs of work, which repays waking a thread.
_TASK_CELLS = 2048
# Of the input, forget, candidate and output gates, in PyTorch's order.
_GATES = ("sigmoid", "sigmoid", "tanh", "sigmoid")


class Steps(NamedTuple):
    sizes: Sequence[int]
    reverse: bool

    def in_order(self, backward: bool = False) -> list[tuple[int, int]]:
        """The first row and the number of rows of each."""
        steps = list(zip(itertools.accumulate(self.sizes, initial=0), self.sizes, strict=False))
        return steps[::-1] if self.reverse != backward else steps


class _Step(NamedTuple):
    """Addresses, each of one step's contiguous rows. Going backward, the first three hold gradients."""

    hidden: int
    cell: int
    output: int
    gates: int
    cell_before: int  # 0 where nothing is kept
    extra: int  # forward: the hidden state to keep; backward: the gates' gradient
    bias: int  # float32


class _Size(NamedTuple):
    rows: int
    task_rows: int
    width: int


class _Cells(NamedTuple):
    """A vector of cells, in generated code."""

    at: Value
    present: Value | None
    gates_at: list[Value]
    gates: list[Value]


def _cells(job: Record, task: Value, dtype: torch.dtype, isa: Isa) -> Iterator[_Cells]:
    sums, bias = Pointer(job.gates, dtype), Pointer(job.bias, F32)
    for row in loop(task * job.task_rows, minimum((task + 1) * job.task_rows, job.rows)):
        for column, present in vectors(job.width, isa.lanes):
            columns = [job.width * gate + column for gate in range(4)]
            places = [row * job.width * 4 + each for each in columns]
            gates = [
                activate(
                    name,
                    (sums + place).load(isa.lanes, present) + (bias + each).load(isa.lanes, present),
                )
                for name, place, each in zip(_GATES, places, columns, strict=True)
            ]
            yield _Cells(row * job.width + column, present, places, gates)


@kernel(_Step, _Size)
def step_forward(job: Record, task: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype) -> None:
    """cell = keep · cell + admit · candidate, and hidden = emit · tanh(cell)."""
    for at, present, _, (admit, keep, candidate, emit) in _cells(job, task, dtype, isa):
        hidden, cell = Pointer(job.hidden, dtype) + at, Pointer(job.cell, F32) + at
        before = cell.load(isa.lanes, present)
        with when(job.cell_before != 0):
            (Pointer(job.cell_before, F32) + at).store(before, present)
            (Pointer(job.extra, dtype).bits + at).store(hidden.bits.load(isa.lanes, present), present)
        after = fma(keep, before, admit * candidate)
        cell.store(after, present)
        emitted = emit * activate("tanh", after)
        for target in (hidden, Pointer(job.output, dtype) + at):
            target.store(emitted, present)


@kernel(_Step, _Size)
def step_backward(job: Record, task: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype) -> None:
    """From the gradients of a step's hidden state and cell, those of its gates and of the cell before."""
    for at, present, places, (admit, keep, candidate, emit) in _cells(job, task, dtype, isa):
        later, own = ((Pointer(x, dtype) + at).load(isa.lanes, present) for x in (job.hidden, job.output))
        before = (Pointer(job.cell_before, F32) + at).load(isa.lanes, present)
        cell = Pointer(job.cell, F32) + at
        squashed = activate("tanh", fma(keep, before, admit * candidate))
        grad_hidden = later + own
        grad_cell = fma(times_slope("tanh", grad_hidden, squashed), emit, cell.load(isa.lanes, present))
        cell.store(grad_cell * keep, present)
        grads = (grad_cell * candidate, grad_cell * before, grad_cell * admit, grad_hidden * squashed)
        for name, place, grad, gate in zip(
            _GATES, places, grads, (admit, keep, candidate, emit), strict=True
        ):
            (Pointer(job.extra, dtype) + place).store(times_slope(name, grad, gate), present)


def forward(
    steps: Steps,
    gates: torch.Tensor,
    hidden: torch.Tensor,
    cell: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    keep: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """The output, the last hidden and cell states, and with `keep` the two states before each row.

    `gates` is new and contiguous, and holds the inputs' share of them. The hidden state's share is added to
    it, but not the float32 `bias`. Everything has been checked.
    """
    hidden, cell = _own(hidden, gates.dtype), _own(cell, torch.float32)
    output, gates = gates.new_empty(*gates.shape[:-1], hidden.shape[1]), gates.detach().flatten(0, -2)
    kept = [state.new_empty(len(gates), state.shape[1]) for state in (hidden, cell) if keep]
    output_at, gates_at = _rows_of(output), _rows_of(gates)
    hidden_before_at, cell_before_at = map(_rows_of, kept) if keep else (lambda row: 0,) * 2
    multiplier = functools.cache(lambda rows: _multiplier(hidden, weight.t(), gates, rows, adding=True))
    state, bias_at = (address(hidden), address(cell)), address(bias)
    for first, rows in steps.in_order():
        multiplier(rows)(0, first)
        at = output_at(first), gates_at(first), cell_before_at(first), hidden_before_at(first)
        _pass(step_forward, rows, hidden).run(*state, *at, bias_at)
    return output, hidden, cell.to(gates.dtype), kept


def backward(
    steps: Steps,
    grads: Sequence[torch.Tensor],
    cell_before: torch.Tensor,
    last_use: bool,
    gates: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From the gradients of `forward`'s three results, those of the gates and of the first two states.

    At their `last_use`, the gates are overwritten by their gradient.
    """
    dtype, bias = gates.dtype, bias.contiguous()
    grad_output, hidden, cell = grads[0].contiguous(), _own(grads[1], dtype), _own(grads[2], torch.float32)
    # A hook on saved tensors may give them back in another layout.
    gates, cell_before = gates.contiguous(), cell_before.contiguous()
    grad_gates = gates.detach() if last_use else torch.empty_like(gates)
    address_to_write(grad_gates, grad_gates.nbytes)
    torch.autograd.graph.increment_version(grad_gates)
    rows_at = [_rows_of(each) for each in (grad_output, gates, cell_before, grad_gates)]
    grad_rows = grad_gates.flatten(0, -2)
    multiplier = functools.cache(lambda rows: _multiplier(grad_rows, weight, hidden, rows, adding=False))
    state, bias_at = (address(hidden), address(cell)), address(bias)
    for first, rows in steps.in_order(backward=True):
        _pass(step_backward, rows, hidden).run(*state, *[at(first) for at in rows_at], bias_at)
        multiplier(rows)(first, 0)
    return grad_gates, hidden, cell.to(dtype)


def _own(state: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return state.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _rows_of(rows: torch.Tensor) -> Callable[[int], int]:
    start, row_bytes = address(rows), rows.shape[-1] * rows.itemsize
    return lambda row: start + row * row_bytes


def _multiplier(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, rows: int, adding: bool
) -> Callable[[int, int], object]:
    """`rows` rows of `a` times `b`, into as many of `out`, as a function of the first row of each."""
    first, second, result = ((x.dtype, x.shape, x.stride()) for x in (a[:rows], b, out[:rows]))
    settings = ("none", isas.current(), torch.get_num_threads(), onednn.is_enabled())
    plan = plan_product(Form.MM, first, second, result if adding else None, result, *settings)
    if plan is None:
        return lambda i, j: out[j : j + rows].addmm_(a[i : i + rows], b, beta=int(adding))
    a_at, b_at, out_at = _rows_of(a), address(b), _rows_of(out)
    return lambda i, j: plan.run(a_at(i), b_at, out_at(j), out_at(j) if adding else 0)


def _pass(step: Kernel, rows: int, hidden: torch.Tensor) -> Launch:
    return _bound(step, rows, hidden.shape[1], hidden.dtype, isas.current(), torch.get_num_threads())


@functools.lru_cache(maxsize=256)
def _bound(step: Kernel, rows: int, width: int, dtype: torch.dtype, isa: Isa, threads: int) -> Launch:
    task_rows = ceil_div(_TASK_CELLS, width)
    tasks = ceil_div(rows, task_rows)
    return step.bind(Schedule(tasks, min(tasks, threads)), _Size(rows, task_rows, width), isa, dtype)
