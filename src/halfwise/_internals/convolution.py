"""PyTorch's convolution operators, and how it would compute a call."""

from collections.abc import Sequence
from typing import Any

import torch

# `convolution` calls this, and so does traced TorchScript. Its last four arguments are cuDNN's flags.
FORWARD = torch.ops.aten._convolution.default
BACKWARD = torch.ops.aten.convolution_backward.default

_C: Any = torch._C
# The second is oneDNN's transposed convolution, which Python's copy of the enumeration does not name.
_ONEDNN = (int(_C._ConvBackend.Mkldnn), int(_C._ConvBackend.Mkldnn) + 1)


def choice(input: torch.Tensor, weight: torch.Tensor, *settings: Sequence[int] | int) -> tuple[bool, bool]:
    """For a valid call, whether PyTorch gives it to oneDNN, and whether the results are channels-last."""
    backend = _C._select_conv_backend(input, weight, None, *settings)
    if input.dim() == 3:  # PyTorch makes the input contiguous, and computes in two dimensions
        # One channel is contiguous whatever its stride, and so can still pass for channels-last.
        input = input.unsqueeze(2) if input.is_contiguous() else input.new_empty(1, 1, 1, 1)
        weight = weight.unsqueeze(2)
    memory_format = _C._conv_determine_backend_memory_format(input, weight, backend)
    return int(backend) in _ONEDNN, memory_format is not torch.contiguous_format
