"""Matrix products in plain PyTorch. These also raise the errors, and serve as the fake kernels."""

import torch

from ..operands import check_meta
from .activations import ACTIVATIONS, widened


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    check_meta("matmul", a, b)
    return _dense_in_order(torch.matmul(a, b))


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    check_meta("linear", x, weight, bias)
    return _dense_in_order(torch.nn.functional.linear(x, weight, bias))


def scaled_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    activation: str,
) -> torch.Tensor:
    """In float32 at least, since the sums may overflow float16 before they are scaled."""
    wide = widened(x)
    sums = torch.nn.functional.linear(wide, weight.to(wide.dtype))
    sums = sums if scale is None else sums * scale
    return ACTIVATIONS[activation].function(sums if bias is None else sums + bias).to(x.dtype).contiguous()


def _dense_in_order(result: torch.Tensor) -> torch.Tensor:
    """Make a dense result contiguous. Compiled code relies on every back end giving the same strides."""
    return result.contiguous() if result.layout is torch.strided else result
