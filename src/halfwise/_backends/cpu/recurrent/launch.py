"""The loops over time, on checked tensors."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...._internals import onednn
from ...._sizes import ceil_div
from ...operands import address, address_to_write
from .. import isa as isas
from ..gemm import Form, plan_product
from ..isa import Isa
from ..jit import Kernel, Launch, Schedule
from .cells import Cell, Size, step_backward, step_forward

# About 3 µs of work, which repays waking a thread.
_TASK_UNITS = 2048


class Steps(NamedTuple):
    cell: Cell
    sizes: Sequence[int]
    reverse: bool

    def in_order(self, backward: bool = False) -> list[tuple[int, int]]:
        """The first row and the number of rows of each."""
        steps = list(zip(itertools.accumulate(self.sizes, initial=0), self.sizes, strict=False))
        return steps[::-1] if self.reverse != backward else steps


def forward(
    steps: Steps,
    gates: torch.Tensor,
    hidden: torch.Tensor,
    carry: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    keep: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """The output, the last hidden state and carry, and with `keep` the two states before each row.

    `gates` is new and contiguous, and holds the inputs' share of them. The hidden state's share is added to
    it, but not the float32 `bias`. Everything has been checked.
    """
    hidden, carry = _own(hidden, gates.dtype), _own(carry, torch.float32)
    output, gates = gates.new_empty(*gates.shape[:-1], hidden.shape[1]), gates.detach().flatten(0, -2)
    kept = [state.new_empty(len(gates), state.shape[1]) for state in (hidden, carry) if keep]
    output_at, gates_at = _rows_of(output), _rows_of(gates)
    hidden_before_at, carry_before_at = map(_rows_of, kept) if keep else (lambda row: 0,) * 2
    multiplier = functools.cache(
        lambda rows: _multiplier(hidden, weight.t(), gates[:, : len(weight)], rows, adding=True)
    )
    state, bias_at = (address(hidden), address(carry)), address(bias)
    fused_pass = functools.cache(functools.partial(_pass, step_forward, steps.cell, hidden))
    for first, rows in steps.in_order():
        multiplier(rows)(0, first)
        at = output_at(first), gates_at(first), carry_before_at(first), hidden_before_at(first)
        fused_pass(rows).run(*state, *at, bias_at)
    return output, hidden, carry.to(gates.dtype), kept


def backward(
    steps: Steps,
    grads: Sequence[torch.Tensor],
    carry_before: torch.Tensor,
    last_use: bool,
    gates: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From the gradients of `forward`'s three results, those of the gates and of the first two states.

    At their `last_use`, the gates are overwritten by their gradient.
    """
    dtype, bias = gates.dtype, bias.contiguous()
    grad_output, hidden, carry = grads[0].contiguous(), _own(grads[1], dtype), _own(grads[2], torch.float32)
    # A hook on saved tensors may give them back in another layout.
    gates, carry_before = gates.contiguous(), carry_before.contiguous()
    grad_gates = gates.detach() if last_use else torch.empty_like(gates)
    address_to_write(grad_gates, grad_gates.nbytes)
    torch.autograd.graph.increment_version(grad_gates)
    rows_at = [_rows_of(each) for each in (grad_output, gates, carry_before, grad_gates)]
    grad_rows = grad_gates.flatten(0, -2)[:, : len(weight)]
    multiplier = functools.cache(lambda rows: _multiplier(grad_rows, weight, hidden, rows, adding=False))
    state, bias_at = (address(hidden), address(carry)), address(bias)
    fused_pass = functools.cache(functools.partial(_pass, step_backward, steps.cell, hidden))
    for first, rows in steps.in_order(backward=True):
        fused_pass(rows).run(*state, *[at(first) for at in rows_at], bias_at)
        multiplier(rows)(first, 0)
    return grad_gates, hidden, carry.to(dtype)


def _own(state: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return state.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _rows_of(rows: torch.Tensor, width: int | None = None) -> Callable[[int], int]:
    start, row_bytes = address(rows), (width or rows.shape[-1]) * rows.itemsize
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
    a_at, b_at, out_at = _rows_of(a, a.stride(0)), address(b), _rows_of(out, out.stride(0))
    return lambda i, j: plan.run(a_at(i), b_at, out_at(j), out_at(j) if adding else 0)


def _pass(step: Kernel, cell: Cell, hidden: torch.Tensor, rows: int) -> Launch:
    return _bound(step, cell, rows, hidden.shape[1], hidden.dtype, isas.current(), torch.get_num_threads())


@functools.lru_cache(maxsize=256)
def _bound(
    step: Kernel, cell: Cell, rows: int, width: int, dtype: torch.dtype, isa: Isa, threads: int
) -> Launch:
    task_rows = ceil_div(_TASK_UNITS, width)
    tasks = ceil_div(rows, task_rows)
    return step.bind(Schedule(tasks, min(tasks, threads)), Size(rows, task_rows, width), isa, dtype, cell)
