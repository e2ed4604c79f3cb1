"""PyTorch's convolution operators, and how it would compute a call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .tensors import suggested_format

# `convolution` calls this, and so does traced TorchScript. Its last four arguments are cuDNN's flags.
FORWARD = torch.ops.aten._convolution.default
BACKWARD = torch.ops.aten.convolution_backward.default

_C: Any = torch._C
# The second is oneDNN's transposed convolution, which Python's copy of the enumeration does not name.
_ONEDNN = (int(_C._ConvBackend.Mkldnn), int(_C._ConvBackend.Mkldnn) + 1)


class Choice(NamedTuple):
    """Whether PyTorch gives a call to oneDNN, and which of its results are channels-last."""

    on_onednn: bool
    output: bool
    input_gradient: bool
    weight_gradient: bool


def choice(input: torch.Tensor, weight: torch.Tensor, output: Sequence[int], *settings: Any) -> Choice:
    """How PyTorch would compute a valid call, whose output has this shape."""
    backend, groups = _C._select_conv_backend(input, weight, None, *settings), settings[-1]
    shapes = (output, input.shape, (1, groups * weight.shape[1], *weight.shape[2:]))
    if input.dim() == 3:  # PyTorch makes the input contiguous, and computes in two dimensions
        # One channel is contiguous whatever its stride, and so can still pass for channels-last.
        input = input.unsqueeze(2) if input.is_contiguous() else input.new_empty(1, 1, 1, 1)
        weight = weight.unsqueeze(2)
    memory_format = _C._conv_determine_backend_memory_format(input, weight, backend)
    channels_last = memory_format is not torch.contiguous_format
    if int(backend) in _ONEDNN or input.dim() == 5:
        return Choice(int(backend) in _ONEDNN, channels_last, channels_last, channels_last)
    # The other kernels work a group at a time, and `cat` takes parts of one element for contiguous.
    of_output, of_input, of_weight = (groups == 1 or math.prod(shape[1:]) > groups for shape in shapes)
    weight_is_last = suggested_format(_first_group(weight, 0, groups, memory_format)) is torch.channels_last
    if of_input:
        of_output &= channels_last
    else:  # such a part may suggest another format than the whole
        part = _first_group(input, 1, groups, memory_format)
        of_output &= weight_is_last or suggested_format(part) is torch.channels_last
    of_weight &= weight_is_last or backend == _C._ConvBackend.SlowDilated2d
    return Choice(False, of_output, channels_last and of_input, channels_last and of_weight)


def _first_group(x: torch.Tensor, dim: int, groups: int, memory_format: torch.memory_format) -> torch.Tensor:
    """The first group of `x`, laid out as PyTorch hands it to a kernel."""
    x = _as_if_contiguous(x, memory_format)
    return _as_if_contiguous(x.narrow(dim, 0, x.shape[dim] // groups), suggested_format(x))


def _as_if_contiguous(x: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    if x.is_contiguous(memory_format=memory_format):
        return x
    return torch.empty(x.shape, device="meta", memory_format=memory_format)
