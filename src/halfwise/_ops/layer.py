"""`hw.linear`: one layer, which is `halfwise::linear`, `scaled_linear`, or an `mlp` of one."""

from collections.abc import Callable

import torch

from .._backends.operands import check_memory
from .._backends.reference.activations import ACTIVATIONS
from .._internals.tensors import is_ordinary
from .define import call
from .matmul import linear_op
from .mlp import check_activation, mlp
from .scaled_linear import scaled_linear


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    *,
    scale: torch.Tensor | float | None = None,
) -> torch.Tensor:
    """A linear layer and its activation: `activation(x @ (weight * scale).T + bias)`.

    On a CPU, half products are summed in float32. The scale, the bias and the activation are applied to
    those sums, which are then rounded once. See `matmul` for autocast, derivatives and compiling.

    Args:
        x: The input, `[..., in]`.
        weight: `[out, in]`. It has the dtype of `x`, or else is `int8`, `float8_e4m3fn` or `float8_e5m2`.
            An 8-bit weight gets no gradient.
        bias: `[out]`, in the dtype of `x`.
        activation: `"relu"`, `"sigmoid"`, `"tanh"`, `"gelu"`, `"silu"`, or `None`.
        scale: For an 8-bit weight only. It is one number, or a tensor with one for each output channel,
            `[out]` or `[out, 1]`.

    Returns:
        A contiguous tensor, `[..., out]`, in the dtype of `x` or of autocast.

    Raises:
        TypeError: The weight has another 8-bit dtype, or has a scale but is not 8-bit.
        ValueError: The activation is unknown, or a shape does not fit an 8-bit weight.
        RuntimeError: `torch.nn.functional.linear` would raise it.
    """
    if scale is not None or (
        isinstance(weight, torch.Tensor) and weight.dtype.itemsize == 1 and weight.dtype is not x.dtype
    ):
        return scaled_linear(x, weight, scale, bias, "none" if activation is None else activation)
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
