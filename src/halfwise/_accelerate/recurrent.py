"""`nn.LSTM`, `nn.GRU` and `nn.RNN` under `enable()`, in half and under CPU autocast.

Stock PyTorch runs a half layer as a dozen operators a step, and adds up each weight's gradient in half. Under
autocast it hands an LSTM's half tensors to oneDNN, which raises unless the CPU has instructions for them.
"""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.cpu.native import Work, is_tuned
from .._backends.cpu.recurrent.cells import Cell
from .._backends.cpu.recurrent.launch import Steps
from .._formats import HALF_DTYPES
from .._internals import onednn
from .._internals.interception import hidden_from_modes
from .._internals.operators import OpOverload, name_of
from .._internals.tensors import is_ordinary, is_plain_cpu
from ..amp._operators import cast_argument
from . import fused, recurrence, whole

_GATES = {Cell.LSTM: 4, Cell.GRU: 3, Cell.TANH: 1, Cell.RELU: 1}


class _Network(NamedTuple):
    """A kind of cell, and the arguments that both forms of its operator take after the sequence."""

    cell: Cell
    state: Sequence[Tensor]  # the hidden state, and an LSTM's cell state
    parameters: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool

    @classmethod
    def of(cls, cell: Cell, state: Any, *others: Any) -> "_Network":
        return cls(cell, state if cell is Cell.LSTM else [state], *others)

    @property
    def projects(self) -> bool:
        return len(self.state) == 2 and self.state[0].shape[2:] != self.state[1].shape[2:]


def _sums(cell: Cell, shares: Tensor, biases: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """From the inputs' share of each gate, the sums that a cell starts from, and their float32 bias."""
    for_input, for_hidden = (each.float() for each in biases or shares.new_zeros(2, shares.shape[-1]))
    if cell is not Cell.GRU:
        return shares.contiguous(), for_input + for_hidden
    width = shares.shape[-1] // 3
    (gates, candidate), bias = (
        shares.split([2 * width, width], -1),
        for_hidden + F.pad(for_input[: 2 * width], (0, width)),
    )
    return torch.cat([gates, torch.zeros_like(candidate), candidate], -1), torch.cat(
        [bias, for_input[2 * width :]]
    )


def _direction(
    steps: Steps, x: Tensor, state: Sequence[Tensor], parameters: Sequence[Tensor], is_fused: bool
) -> Sequence[Tensor]:
    input_weight, weight, *others = parameters
    biases, projection = others[: len(others) & 2], others[len(others) & 2 :]
    shares = F.linear(x, input_weight)
    with hidden_from_modes() if is_fused else nullcontext():
        gates, bias = _sums(steps.cell, shares, biases)
        carry = state[-1] if steps.cell.is_gated else state[0].new_empty(len(state[0]), 0)
        return (recurrence.recur if is_fused else recurrence.unrolled)(
            steps, gates, state[0], carry, weight, bias, *projection
        )


def _layers(x: Tensor, sizes: list[int], network: _Network, is_fused: bool) -> tuple[Tensor, ...]:
    """Run every layer and direction. `x` is packed or has time first, and so has the output."""
    directions = 1 + network.bidirectional
    count = len(network.parameters) // (network.layers * directions)
    states, last = list(zip(*(each.unbind() for each in network.state), strict=True)), []
    for layer in range(network.layers):
        if layer and network.dropout and network.train:
            x = torch.dropout(x, network.dropout, True)
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            steps, parameters = (
                Steps(network.cell, sizes, i % directions == 1),
                network.parameters[i * count :][:count],
            )
            output, *final = _direction(steps, x, states[i], parameters, is_fused)
            outputs.append(output)
            last.append(final[: len(network.state)])
        x = torch.cat(outputs, -1) if network.bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*last, strict=True))


def _is_valid(x: Tensor, batch: int, network: _Network) -> bool:
    """Whether the call is half, valid and not empty."""
    state, directions = network.state, 1 + network.bidirectional
    tensors = (x, *state, *network.parameters)
    if len(state) != 1 + (network.cell is Cell.LSTM) or any(each.dim() != 3 for each in state):
        return False
    if (
        any(each.dtype is not x.dtype or not each.numel() for each in tensors)
        or not 0 <= network.dropout <= 1
    ):
        return False
    emitted, width = state[0].shape[2], state[-1].shape[2]
    rows = _GATES[network.cell] * width
    shapes: list[tuple[int, ...]] = [(network.layers * directions, batch, each.shape[2]) for each in state]
    for layer in range(network.layers):
        weights = [(rows, directions * emitted if layer else x.shape[-1]), (rows, emitted)]
        shapes += [
            *weights,
            *[(rows,)] * (2 * network.has_biases),
            *[(emitted, width)] * network.projects,
        ] * directions
    return (
        [each.shape for each in tensors[1:]] == shapes
        and all(map(is_ordinary, tensors))
        and whole.are_dense(*tensors)
    )


def _run(x: Tensor, sizes: list[int], network: _Network) -> tuple[Tensor, ...] | None:
    with hidden_from_modes():
        if not _is_valid(x, sizes[0], network):
            return None
    is_fused = not network.projects and fused.can_fuse(x, *network.state, *network.parameters)
    is_onednns = network.cell is Cell.LSTM and onednn.takes_lstm(x.dtype)
    # A single step has no sum over time, and PyTorch's operators then save less than the fused layer would.
    if len(sizes) == 1 and (not is_fused or (torch.is_grad_enabled() and not is_onednns)):
        return None
    return _layers(x, sizes, network, is_fused)


def _padded(cell: Cell, x: Tensor, *arguments: Any) -> tuple[Tensor, ...] | None:
    network, batch_first = _Network.of(cell, *arguments[:-1]), arguments[-1]
    if x.dim() != 3 or x.dtype not in HALF_DTYPES or not x.numel():
        return None
    work = Work.LSTM_TRAINING if torch.is_grad_enabled() else Work.LSTM_INFERENCE
    if cell is Cell.LSTM and not network.projects and is_tuned(work, x.dtype):
        return None
    x = x.transpose(0, 1) if batch_first else x
    results = _run(x, [x.shape[1]] * x.shape[0], network)
    if not (results and batch_first):
        return results
    # Of PyTorch's outputs, only an LSTM's is a view.
    return results[0].transpose(0, 1) if cell is Cell.LSTM else results[0].transpose_(0, 1), *results[1:]


def _packed(cell: Cell, x: Tensor, batch_sizes: Tensor, *arguments: Any) -> tuple[Tensor, ...] | None:
    if x.dim() != 2 or x.dtype not in HALF_DTYPES:
        return None
    sizes = _sizes(batch_sizes)
    if not sizes or sum(sizes) != len(x) or any(a < b for a, b in itertools.pairwise([*sizes, 1])):
        return None
    return _run(x, sizes, _Network.of(cell, *arguments))


def _sizes(batch_sizes: Tensor) -> list[int]:
    with hidden_from_modes():
        is_valid = is_plain_cpu(batch_sizes) and (batch_sizes.dim(), batch_sizes.dtype) == (1, torch.int64)
        return batch_sizes.tolist() if is_valid else []


def serve(op: OpOverload, /, *arguments: Any) -> Any:
    cell, is_packed = Cell(name_of(op)), op.name().endswith(".data")
    run = _packed if is_packed else _padded
    if not torch.is_autocast_enabled("cpu"):
        return run(cell, *arguments)
    network = _Network.of(cell, *arguments[1 + is_packed :][:7])
    dtype, cast = torch.get_autocast_dtype("cpu"), cast_argument(list(arguments), None)
    with torch.autocast("cpu", enabled=False):
        is_ragged = is_packed and len(set(_sizes(arguments[1]))) > 1
        if (
            cell is Cell.LSTM
            and onednn.takes_lstm(arguments[0].dtype)
            and not (is_ragged or network.projects)
        ):
            return op(*cast)
        if not (results := run(cell, *cast)):
            return None
    # Away from oneDNN PyTorch works too, and a program may rely on the dtypes that it gives.
    carried = torch.promote_types(dtype, network.state[-1].dtype) if cell.is_gated else dtype
    dtypes = (dtype, dtype, carried) if network.projects else [carried] * len(results)
    return tuple(map(Tensor.to, results, dtypes))
