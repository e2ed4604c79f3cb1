"""One direction of one recurrent layer, with its derivative: fused, or else unrolled in float32."""

import functools
import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.cpu.recurrent import launch
from .._backends.cpu.recurrent.cells import Cell
from .._backends.cpu.recurrent.launch import Steps
from .._backends.operands import check_storages
from .._internals import autograd
from .._internals.dispatch import hide_from_dynamo
from .._internals.interception import hidden_from_modes, profiled_as_products
from . import fused, whole


class _Recurrence(torch.autograd.Function):
    """One direction of one layer, from the inputs' share of the gates, to which it adds the rest in place.

    That share comes from PyTorch's `linear`, which saves what it saves in a stock layer, and not its result.
    """

    @staticmethod
    def forward(ctx: Any, steps: Steps, by_rows: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        with _profiled(inputs[0], inputs[3]):
            output, hidden, carry, kept = launch.forward(steps, *inputs, keep=True)
        fused.save_for_backward(ctx, *kept, *inputs)
        ctx.steps, ctx.by_rows, ctx.own_gates = steps, by_rows, weakref.ref(inputs[0].untyped_storage())
        return output, hidden, carry

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in given):
            return (None,) * 7
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        hidden_before, carry_before, *inputs = saved
        gates, hidden, carry, weight, bias = inputs
        shapes = (*gates.shape[:-1], hidden.shape[1]), hidden.shape, carry.shape
        grads = [hidden.new_zeros(shape) if x is None else x for x, shape in zip(given, shapes, strict=True)]
        with torch.autocast("cpu", enabled=False):
            if not fused.can_fuse_backward(ctx, saved, grads):
                formula = functools.partial(_unfused, ctx.steps, hidden_before)
                return None, None, *fused.gradients_of(ctx, formula, inputs, needed, grads)
            # Memory that a hook gave back may be read-only, or in use.
            last_use = not autograd.keeps_graph() and gates.untyped_storage() is ctx.own_gates()
            with hidden_from_modes(), _profiled(gates, weight):
                gates, *state = launch.backward(ctx.steps, grads, carry_before, last_use, gates, weight, bias)
            rows, grad_weight = gates.flatten(0, -2), None
            if needed[3]:
                shares = rows[:, : len(weight)]
                grad_weight = shares.t() @ hidden_before if ctx.by_rows else (hidden_before.t() @ shares).t_()
            return None, None, gates, *state, grad_weight, rows.sum(0) if needed[4] else None


hide_from_dynamo(_Recurrence.backward)


def _profiled(gates: Tensor, weight: Tensor) -> AbstractContextManager[object]:
    return profiled_as_products(1, gates.numel() // gates.shape[-1], weight.shape[1], len(weight))


def recur(steps: Steps, gates: Tensor, hidden: Tensor, carry: Tensor, weight: Tensor, bias: Tensor) -> Any:
    """The output, the last hidden state and the last carry, by the kernels. `bias` is float32."""
    check_storages(gates, hidden, carry)  # a dispatch mode may have made them
    if not fused.needs_backward(gates, hidden, carry, weight, bias):
        with _profiled(gates, weight):
            return launch.forward(steps, gates, hidden, carry, weight, bias, keep=False)[:3]
    # As for `linear`, the gradient of a weight that is not contiguous is laid out by columns.
    by_rows = weight.stride() == (weight.shape[1], 1) or weight.shape[1] == 1
    # PyTorch saves a state only for some gradients, and a view of the weight, which outlasts a new `.data`.
    weight = torch.ops.aten.alias(weight)
    return _Recurrence.apply(steps, by_rows, gates, hidden.clone(), carry.clone(), weight, bias)


def _advanced(cell: Cell, sums: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
    if cell is Cell.LSTM:
        admit, keep, candidate, emit = sums.chunk(4, 1)
        carry = keep.sigmoid() * carry + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * carry.tanh(), carry
    if cell is Cell.GRU:
        reset, update, from_hidden, from_input = sums.chunk(4, 1)
        candidate = (from_input + reset.sigmoid() * from_hidden).tanh()
        carry = candidate + update.sigmoid() * (carry - candidate)
        return carry, carry
    return sums.relu() if cell is Cell.RELU else sums.tanh(), carry


def _padded(shares: Tensor, width: int) -> Tensor:
    """The hidden state's share of the sums. A GRU's last has none."""
    return shares if shares.shape[1] == width else F.pad(shares, (0, width - shares.shape[1]))


def unrolled(steps: Steps, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `recur`, in PyTorch's float32 operators, so that autograd adds up the steps in float32.

    After the bias may come a weight that projects the hidden state.
    """
    gates, hidden, carry, weight, bias, *projection = map(whole.widened, inputs)
    outputs, order = [], -1 if steps.reverse else 1
    for rows in (gates.flatten(0, -2) + bias).split(list(steps.sizes))[::order]:
        count, width = rows.shape
        output, new_carry = _advanced(
            steps.cell, rows + _padded(F.linear(hidden[:count], weight), width), carry[:count]
        )
        outputs.append(F.linear(output, *projection) if projection else output)
        hidden, carry = torch.cat([outputs[-1], hidden[count:]]), torch.cat([new_carry, carry[count:]])
    output, dtype = torch.cat(outputs[::order]).view(*gates.shape[:-1], -1), inputs[0].dtype
    return output.to(dtype), hidden.to(dtype), carry.to(dtype)


def _unfused(steps: Steps, hidden_before: Tensor, gates: Tensor, *inputs: Tensor) -> list[Tensor]:
    with hidden_from_modes():  # undoing forward's addition is no part of a layer's work
        added = _padded(hidden_before.float() @ inputs[2].detach().float().t(), gates.shape[-1])
        inputs_share = gates - added.view(gates.shape)
    return [each.to(gates.dtype) for each in unrolled(steps, inputs_share, *inputs)]
