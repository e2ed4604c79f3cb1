"""The activations in plain PyTorch, each with its first two derivatives."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..._formats import HALF_DTYPES

Function = Callable[[torch.Tensor], torch.Tensor]


class Activation(NamedTuple):
    """An activation. Its backward reads one kept tensor: the output if that is enough, else the input."""

    function: Function
    in_place: Function
    keeps_input: bool
    slope: Function  # the function's derivative, from the kept tensor
    slope_derivative: Function  # of `slope`, by the kept tensor


def _density(x: torch.Tensor) -> torch.Tensor:
    return torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _flat_far_out(function: Function) -> Function:
    """Clamp the input to ±1000, beyond which these are constant. An overflowed input would give ∞ × 0."""
    return lambda x: function(x.clamp(-1000, 1000))


ACTIVATIONS = {
    "none": Activation(lambda x: x, lambda x: x, False, torch.ones_like, torch.zeros_like),
    "relu": Activation(torch.relu, torch.relu_, False, lambda y: (~(y <= 0)).to(y.dtype), torch.zeros_like),
    "sigmoid": Activation(torch.sigmoid, torch.sigmoid_, False, lambda y: y * (1 - y), lambda y: 1 - 2 * y),
    "tanh": Activation(torch.tanh, torch.tanh_, False, lambda y: 1 - y * y, lambda y: -2 * y),
    "gelu": Activation(
        F.gelu,
        torch.ops.aten.gelu_.default,
        True,
        _flat_far_out(lambda x: torch.erfc(-x / math.sqrt(2)) / 2 + x * _density(x)),
        _flat_far_out(lambda x: _density(x) * (2 - x * x)),
    ),
    "silu": Activation(
        F.silu,
        lambda x: F.silu(x, inplace=True),
        True,
        _flat_far_out(lambda x: x.sigmoid() * (1 + x * (-x).sigmoid())),
        _flat_far_out(lambda x: x.sigmoid() * (-x).sigmoid() * (2 - x * (x / 2).tanh())),
    ),
}

# PyTorch's one-pass kernels for grad × slope.
_TIMES_SLOPE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "none": lambda grad, kept: grad.clone(),
    "relu": lambda grad, kept: torch.ops.aten.threshold_backward.default(grad, kept, 0),
    "sigmoid": torch.ops.aten.sigmoid_backward.default,
    "tanh": torch.ops.aten.tanh_backward.default,
    "gelu": torch.ops.aten.gelu_backward.default,
    "silu": torch.ops.aten.silu_backward.default,
}


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def activation_backward(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    result = _TIMES_SLOPE[activation](grad, kept).contiguous()
    return [result, result.sum(list(range(result.dim() - 1))) if result.dim() > 1 else result.clone()]
