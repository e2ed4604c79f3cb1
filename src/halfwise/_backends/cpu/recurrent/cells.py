"""The fused pass of each kind of cell, forward and backward.

A GRU has four sums here, since its candidate's two shares stay apart: reset, update, the hidden state's share
of the candidate, and the input's.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..activations import activate, times_slope
from ..isa import Isa
from ..jit import F32, Pointer, Record, Scratch, Value, fma, kernel, loop, minimum, vectors, when


class Cell(enum.Enum):
    """By ATen's names."""

    LSTM = "lstm"
    GRU = "gru"
    TANH = "rnn_tanh"
    RELU = "rnn_relu"

    @property
    def is_gated(self) -> bool:
        """Whether it has four sums and a carry, and not one sum."""
        return self in (Cell.LSTM, Cell.GRU)

    @property
    def activation(self) -> str:
        return "relu" if self is Cell.RELU else "tanh"


class Step(NamedTuple):
    """Addresses, each of one step's contiguous rows. Going backward, the first three hold gradients."""

    hidden: int
    carry: int
    output: int
    gates: int
    carry_before: int
    extra: int  # forward: the hidden state to keep, or 0 if nothing is kept; backward: the gates' gradient
    bias: int  # float32


class Size(NamedTuple):
    rows: int
    task_rows: int
    width: int


class _Units(NamedTuple):
    """A vector of hidden units, in generated code."""

    at: Value
    present: Value | None
    sums_at: list[Value]
    sums: list[Value]


def _units(job: Record, task: Value, cell: Cell, dtype: torch.dtype, isa: Isa) -> Iterator[_Units]:
    gates, bias, count = Pointer(job.gates, dtype), Pointer(job.bias, F32), 4 if cell.is_gated else 1
    for row in loop(task * job.task_rows, minimum((task + 1) * job.task_rows, job.rows)):
        for column, present in vectors(job.width, isa.lanes):
            columns = [job.width * gate + column for gate in range(count)]
            places = [row * job.width * count + each for each in columns]
            sums = [
                (gates + place).load(isa.lanes, present) + (bias + each).load(isa.lanes, present)
                for place, each in zip(places, columns, strict=True)
            ]
            yield _Units(row * job.width + column, present, places, sums)


# Of an LSTM's input, forget, candidate and output gates, in PyTorch's order.
_LSTM_GATES = ("sigmoid", "sigmoid", "tanh", "sigmoid")


def _gru_gates(sums: Sequence[Value]) -> tuple[Value, Value, Value]:
    reset, update = activate("sigmoid", sums[0]), activate("sigmoid", sums[1])
    return reset, update, activate("tanh", fma(reset, sums[2], sums[3]))


def _advanced(cell: Cell, sums: Sequence[Value], before: Value) -> tuple[Value, Value]:
    """The new hidden state and carry."""
    if cell is Cell.LSTM:
        admit, keep, candidate, emit = map(activate, _LSTM_GATES, sums)
        after = fma(keep, before, admit * candidate)
        return emit * activate("tanh", after), after
    _, update, candidate = _gru_gates(sums)
    after = fma(update, before - candidate, candidate)
    return after, after


def _reversed(
    cell: Cell, sums: Sequence[Value], before: Value, grad_hidden: Value, grad_carry: Value
) -> tuple[Sequence[Value], Value]:
    """The gradients of the sums, and of the carry before."""
    if cell is Cell.LSTM:
        admit, keep, candidate, emit = gates = list(map(activate, _LSTM_GATES, sums))
        squashed = activate("tanh", fma(keep, before, admit * candidate))
        grad = fma(times_slope("tanh", grad_hidden, squashed), emit, grad_carry)
        grads = (grad * candidate, grad * before, grad * admit, grad_hidden * squashed)
        return list(map(times_slope, _LSTM_GATES, grads, gates)), grad * keep
    (reset, update, candidate), grad = _gru_gates(sums), grad_hidden + grad_carry
    inner = times_slope("tanh", grad * (1.0 - update), candidate)
    gated = map(times_slope, ["sigmoid"] * 2, (inner * sums[2], grad * (before - candidate)), (reset, update))
    return [*gated, inner * reset, inner], grad * update


@kernel(Step, Size)
def step_forward(
    job: Record, task: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype, cell: Cell
) -> None:
    for at, present, _, sums in _units(job, task, cell, dtype, isa):
        hidden, carry = Pointer(job.hidden, dtype) + at, Pointer(job.carry, F32) + at
        with when(job.extra != 0):
            (Pointer(job.extra, dtype).bits + at).store(hidden.bits.load(isa.lanes, present), present)
            if cell.is_gated:
                (Pointer(job.carry_before, F32) + at).store(carry.load(isa.lanes, present), present)
        if cell.is_gated:
            emitted, after = _advanced(cell, sums, carry.load(isa.lanes, present))
            carry.store(after, present)
        else:
            emitted = activate(cell.activation, sums[0])
        for target in (hidden, Pointer(job.output, dtype) + at):
            target.store(emitted, present)


@kernel(Step, Size)
def step_backward(
    job: Record, task: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype, cell: Cell
) -> None:
    for at, present, places, sums in _units(job, task, cell, dtype, isa):
        later, own = ((Pointer(x, dtype) + at).load(isa.lanes, present) for x in (job.hidden, job.output))
        if cell.is_gated:
            carry, before = (
                Pointer(job.carry, F32) + at,
                (Pointer(job.carry_before, F32) + at).load(isa.lanes, present),
            )
            grads, grad_before = _reversed(cell, sums, before, later + own, carry.load(isa.lanes, present))
            carry.store(grad_before, present)
        else:
            grads = [times_slope(cell.activation, later + own, activate(cell.activation, sums[0]))]
        for place, grad in zip(places, grads, strict=True):
            (Pointer(job.extra, dtype) + place).store(grad, present)
