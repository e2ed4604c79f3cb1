"""`hw.linear`: one layer, which is `halfwise::linear` or, with an activation, a `halfwise::mlp` of one."""

from collections.abc import Callable

import torch

from .._backends.operands import check_memory
from .._backends.reference.activations import ACTIVATIONS
from .._internals.tensors import is_ordinary
from .define import call
from .matmul import linear_op
from .mlp import check_activation, mlp


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, activation: str | None = None
) -> torch.Tensor:
    """`torch.nn.functional.linear`, and then `activation`, which is one of `mlp`'s.

    For half CPU tensors, the bias and the activation are applied in float32, before the one rounding.
    """
    ordinary = is_ordinary(x) and is_ordinary(weight) and (bias is None or is_ordinary(bias))
    if not ordinary:
        check_memory(x, weight, bias)
    compute: Callable[..., torch.Tensor] = _linear if ordinary else torch.nn.functional.linear
    if activation is None or activation == "none":
        return compute(x, weight, bias)
    check_activation("linear", activation)
    if ordinary and _is_plain_layer(x, weight, bias):
        return mlp(x, [weight], [bias], activation, activate_last=True)
    # PyTorch's rarer shapes, and its errors.
    return ACTIVATIONS[activation].function(compute(x, weight, bias))


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return call(linear_op, x, weight, bias)


def _is_plain_layer(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    fits = weight.dim() == 2 and x.shape[-1:] == weight.shape[1:] and x.is_floating_point()
    return fits and (bias is None or bias.shape == weight.shape[:1])
