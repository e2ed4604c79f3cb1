"""`nn.LSTM` under `enable()`, in half and under CPU autocast.

Stock PyTorch runs a half LSTM as a dozen operators a step, and adds up each weight's gradient in half. Under
autocast it hands half tensors to oneDNN, which raises unless the CPU has instructions for them.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .._backends.cpu import lstm
from .._backends.cpu.native import Work, is_tuned
from .._backends.operands import check_storages
from .._formats import HALF_DTYPES
from .._internals import autograd, onednn
from .._internals.dispatch import hide_from_dynamo
from .._internals.interception import hidden_from_modes, profiled_as_products
from .._internals.operators import OpOverload
from .._internals.tensors import is_plain_cpu
from ..amp._operators import cast_argument
from . import fused

Tensor = torch.Tensor


class _Network(NamedTuple):
    """The arguments that both forms of `torch.lstm` take after the sequence."""

    state: Sequence[Tensor]
    parameters: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool


class _Recurrence(torch.autograd.Function):
    """One direction of one layer, from the inputs' share of the gates, to which it adds the rest in place.

    That share comes from PyTorch's `linear`, which saves what it saves in a stock LSTM, and not its result.
    """

    @staticmethod
    def forward(ctx: Any, steps: lstm.Steps, by_rows: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        with _profiled(inputs[0]):
            output, hidden, cell, kept = lstm.forward(steps, *inputs, keep=True)
        fused.save_for_backward(ctx, *kept, *inputs)
        ctx.steps, ctx.by_rows, ctx.own_gates = steps, by_rows, weakref.ref(inputs[0].untyped_storage())
        return output, hidden, cell

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in given):
            return (None,) * 7
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        hidden_before, cell_before, *inputs = saved
        gates, hidden, _, weight, bias = inputs
        shapes = (*gates.shape[:-1], hidden.shape[1]), hidden.shape, hidden.shape
        grads = [hidden.new_zeros(shape) if x is None else x for x, shape in zip(given, shapes, strict=True)]
        with torch.autocast("cpu", enabled=False):
            if not fused.can_fuse_backward(ctx, saved, grads):
                formula = functools.partial(_unfused, ctx.steps, hidden_before)
                return None, None, *fused.gradients_of(ctx, formula, inputs, needed, grads)
            # Memory that a hook gave back may be read-only, or in use.
            last_use = not autograd.keeps_graph() and gates.untyped_storage() is ctx.own_gates()
            with hidden_from_modes(), _profiled(gates):
                gates, *state = lstm.backward(ctx.steps, grads, cell_before, last_use, gates, weight, bias)
            rows, grad_weight = gates.flatten(0, -2), None
            if needed[3]:
                grad_weight = rows.t() @ hidden_before if ctx.by_rows else (hidden_before.t() @ rows).t_()
            return None, None, gates, *state, grad_weight, rows.sum(0) if needed[4] else None


hide_from_dynamo(_Recurrence.backward)


def _profiled(gates: Tensor) -> AbstractContextManager[object]:
    columns = gates.shape[-1]
    return profiled_as_products(1, gates.numel() // columns, columns // 4, columns)


def _unfused(steps: lstm.Steps, hidden_before: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gates, hidden, cell, weight, bias = (each.float() for each in inputs)
    with hidden_from_modes():  # undoing forward's addition is no part of an LSTM's work
        inputs_share = gates.flatten(0, -2) - hidden_before.float() @ weight.detach().t()
    outputs, order = [], -1 if steps.reverse else 1
    for rows in inputs_share.split(steps.sizes)[::order]:
        count = len(rows)
        admit, keep, candidate, emit = (rows + F.linear(hidden[:count], weight, bias)).chunk(4, 1)
        new_cell = keep.sigmoid() * cell[:count] + admit.sigmoid() * candidate.tanh()
        outputs.append(emit.sigmoid() * new_cell.tanh())
        hidden, cell = torch.cat([outputs[-1], hidden[count:]]), torch.cat([new_cell, cell[count:]])
    output, dtype = torch.cat(outputs[::order]).view(*gates.shape[:-1], -1), inputs[0].dtype
    return output.to(dtype), hidden.to(dtype), cell.to(dtype)


def _recur(
    steps: lstm.Steps, gates: Tensor, state: Sequence[Tensor], weight: Tensor, biases: Sequence[Tensor]
) -> Sequence[Tensor]:
    hidden, cell = state
    check_storages(gates, hidden, cell)  # a dispatch mode may have made them
    bias = biases[0].float() + biases[1] if biases else gates.new_zeros(len(weight), dtype=torch.float32)
    if not fused.needs_backward(gates, hidden, cell, weight, bias):
        with _profiled(gates):
            return lstm.forward(steps, gates, hidden, cell, weight, bias, keep=False)[:3]
    # As for `linear`, the gradient of a weight that is not contiguous is laid out by columns.
    by_rows = weight.stride() == (weight.shape[1], 1) or weight.shape[1] == 1
    # PyTorch saves a state only for some gradients, and a view of the weight, which outlasts a new `.data`.
    weight = torch.ops.aten.alias(weight)
    return _Recurrence.apply(steps, by_rows, gates, hidden.clone(), cell.clone(), weight, bias)


def _layers(x: Tensor, sizes: list[int], network: _Network) -> tuple[Tensor, Tensor, Tensor]:
    """Run every layer and direction. `x` is packed or has time first, and so has the output."""
    count, directions = 4 if network.has_biases else 2, 1 + network.bidirectional
    states, last = list(zip(*(each.unbind() for each in network.state), strict=True)), []
    for layer in range(network.layers):
        if layer and network.dropout and network.train:
            x = torch.dropout(x, network.dropout, True)
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            input_weight, weight, *biases = network.parameters[i * count : (i + 1) * count]
            steps, gates = lstm.Steps(sizes, i % directions == 1), F.linear(x, input_weight).contiguous()
            with hidden_from_modes():
                output, *final = _recur(steps, gates, states[i], weight, biases)
            del gates  # or it would still be held while the next are made
            outputs.append(output)
            last.append(final)
        x = torch.cat(outputs, -1) if network.bidirectional else outputs[0]
    return x, torch.stack([hidden for hidden, _ in last]), torch.stack([cell for _, cell in last])


def _suits(x: Tensor, steps: int, batch: int, network: _Network) -> bool:
    """Whether the call is half, valid, not empty, and has no projections."""
    # A single step has no sum over time, and PyTorch's operators then save less than the fused layer would.
    if steps == 1 and torch.is_grad_enabled() and not onednn.takes_lstm(x.dtype):
        return False
    state, directions = network.state, 1 + network.bidirectional
    tensors = (x, *state, *network.parameters)
    if x.dtype not in HALF_DTYPES or not fused.can_fuse(*tensors) or not 0 <= network.dropout <= 1:
        return False
    if len(state) != 2 or state[0].dim() != 3:
        return False
    if any(each.dtype is not x.dtype or not each.numel() for each in tensors):
        return False
    width = state[0].shape[2]
    shapes: list[tuple[int, ...]] = [(network.layers * directions, batch, width)] * 2
    for layer in range(network.layers):
        weights = [(4 * width, directions * width if layer else x.shape[-1]), (4 * width, width)]
        shapes += [*weights, *[(4 * width,)] * (2 * network.has_biases)] * directions
    if [each.shape for each in tensors[1:]] != shapes:
        return False
    check_storages(*tensors)
    return True


def _padded(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor] | None:
    network, batch_first = _Network(*arguments[:-1]), arguments[-1]
    work = Work.LSTM_TRAINING if torch.is_grad_enabled() else Work.LSTM_INFERENCE
    if x.dim() != 3 or x.dtype not in HALF_DTYPES or is_tuned(work, x.dtype):
        return None
    steps, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    if not _suits(x, steps, batch, network):
        return None
    output, hidden, cell = _layers(x.transpose(0, 1) if batch_first else x, [batch] * steps, network)
    return output.transpose(0, 1) if batch_first else output, hidden, cell


def _packed(x: Tensor, batch_sizes: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor] | None:
    if x.dim() != 2 or x.dtype not in HALF_DTYPES or not fused.can_fuse(batch_sizes):
        return None
    sizes = batch_sizes.tolist() if (batch_sizes.dim(), batch_sizes.dtype) == (1, torch.int64) else []
    if not sizes or sum(sizes) != len(x) or any(a < b for a, b in itertools.pairwise([*sizes, 1])):
        return None
    network = _Network(*arguments)
    return _layers(x, sizes, network) if _suits(x, len(sizes), sizes[0], network) else None


def _is_ragged(batch_sizes: Tensor) -> bool:
    return is_plain_cpu(batch_sizes) and batch_sizes.dim() == 1 and len(set(batch_sizes.tolist())) > 1


def _serve(op: OpOverload, *arguments: Any) -> Any:
    is_packed = op is torch.ops.aten.lstm.data
    fuse, state = (_packed, arguments[2]) if is_packed else (_padded, arguments[1])
    if not torch.is_autocast_enabled("cpu"):
        return fuse(*arguments)
    if len(state) != 2 or state[0].shape != state[1].shape:
        return None  # with projections, PyTorch works, and keeps the cell in float32
    dtype, cast = torch.get_autocast_dtype("cpu"), cast_argument(list(arguments), None)
    with torch.autocast("cpu", enabled=False):
        if onednn.takes_lstm(arguments[0].dtype) and not (is_packed and _is_ragged(arguments[1])):
            return op(*cast)
        results = fuse(*cast)
    # Away from oneDNN PyTorch works too, and a program may rely on the dtype that it gives.
    return results and tuple(each.to(torch.promote_types(dtype, state[1].dtype)) for each in results)


padded = functools.partial(_serve, torch.ops.aten.lstm.input)
packed = functools.partial(_serve, torch.ops.aten.lstm.data)
