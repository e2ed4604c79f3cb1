"""Activations, powers and special functions, which `enable()` looks up in tables."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from .._backends import tabulated
from .._backends.cpu.lines import walk
from .._backends.operands import check_storages
from .._backends.strides import elementwise_strides
from .._backends.tabulated import Definition
from .._internals import autograd
from .._internals.dispatch import hide_from_dynamo
from .._internals.interception import hidden_from_modes
from .._internals.operators import OpOverload
from .._internals.tensors import takes_custom_operators
from .._ops.tabulate import tabulate_op
from . import fused, whole

Tensor = torch.Tensor


def _normal(x: Tensor) -> Tensor:
    return torch.erfc(x * -math.sqrt(0.5)) / 2


def _gelu_slope(x: Tensor) -> Tensor:
    return _normal(x) + x * torch.exp(x * x / -2) / math.sqrt(2 * math.pi)


def _cubic(x: Tensor) -> tuple[Tensor, Tensor]:
    """The tanh form of gelu is x sigmoid(u), which keeps its negative tail. This is u, and its slope."""
    scale = math.sqrt(8 / math.pi)
    return scale * (x + 0.044715 * x**3), scale * (1 + 3 * 0.044715 * x**2)


def _gated_slope(x: Tensor, u: Tensor, u_slope: Tensor | float) -> Tensor:
    return u.sigmoid() * (1 + x * u_slope * (-u).sigmoid())


def _mish_slope(x: Tensor) -> Tensor:
    softplus = torch.logaddexp(x, torch.zeros_like(x))
    return softplus.tanh() + x * x.sigmoid() / softplus.cosh() ** 2


_GELU = {
    "none": Definition("aten.gelu", lambda x: x * _normal(x), _gelu_slope),
    "tanh": Definition(
        "aten.gelu_tanh", lambda x: x * _cubic(x)[0].sigmoid(), lambda x: _gated_slope(x, *_cubic(x))
    ),
}
SILU = Definition("aten.silu", F.silu, lambda x: _gated_slope(x, x, 1))
MISH = Definition("aten.mish", F.mish, _mish_slope)
SIGMOID = Definition("aten.sigmoid", torch.sigmoid, lambda x: x.sigmoid() * (-x).sigmoid())
TANH = Definition("aten.tanh", torch.tanh, lambda x: 4 * (2 * x).sigmoid() * (-2 * x).sigmoid())
ERF = Definition("aten.erf", torch.erf)
# PyTorch's float16 power is scalar code, even for a square. These occur in models and their derivatives.
_POWERS: Mapping[float, Definition] = {
    exponent: Definition(f"aten.pow {exponent}", functools.partial(torch.pow, exponent=exponent))
    for exponent in (2, 3, 4, -2, -3, 1.5, -1.5)
}


def values(definition: Definition | None, x: Tensor) -> Tensor | None:
    if x.numel() < walk.MIN_ELEMENTS or definition is None:
        return None
    return tabulated.values(x, definition.name)


def gradient(definition: Definition | None, grad: Tensor, x: Tensor) -> Tensor | None:
    if x.numel() < walk.MIN_ELEMENTS or definition is None:
        return None
    # With other strides, a lookup would first have to copy one of them.
    if (grad.dtype, grad.shape, grad.stride()) != (x.dtype, x.shape, x.stride()):
        return None
    return tabulated.scaled_derivatives(grad, x, definition.name, 1)


def saturating(op: OpOverload, definition: Definition, x: Tensor) -> Tensor | None:
    """Sigmoid or tanh, with a slope from the input. PyTorch's, from the rounded output, soon becomes 0."""
    if not whole.is_differentiated(x):
        return None
    if whole.is_traced(x) and not autograd.is_transformed() and whole.are_dense(x):
        return _Saturating.apply(x.clone(), x.detach(), definition)
    if not (fused.can_fuse(x) and x.numel() >= walk.MIN_ELEMENTS):
        return whole.call(op, x)
    with hidden_from_modes():
        check_storages(x)
        return _Saturating.apply(x.clone(), x.detach(), definition)


class _Saturating(torch.autograd.Function):
    """It saves a copy, since PyTorch lets the caller change the input. The input itself gives the strides."""

    @staticmethod
    def forward(ctx: Any, copy: Tensor, x: Tensor, definition: Definition) -> Tensor:
        out = definition.formulas[0](x)
        fused.save_for_backward(ctx, copy)
        ctx.definition, ctx.strides = definition, out.stride()
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        (x,), definition = ctx.saved_tensors, ctx.definition
        if fused.can_fuse_backward(ctx, [x], [grad]):
            with hidden_from_modes():
                strides = elementwise_strides(x.shape, grad.stride(), ctx.strides)
                return tabulated.scaled_derivatives(grad, x, definition.name, 1, strides), None, None
        return (grad * definition.formulas[1](x.float())).to(x.dtype), None, None


hide_from_dynamo(_Saturating.backward)


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor | None:
    return values(_GELU.get(approximate), x)


def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor | None:
    return gradient(_GELU.get(approximate), grad, x)


def power(x: Tensor, exponent: Any) -> Tensor | None:
    return values(_POWERS.get(exponent), x) if type(exponent) in (int, float) else None


def recorded(name: str, x: Tensor) -> Tensor | None:
    """A special function as halfwise's own operator, which autograd and `torch.compile` then record.

    An exported program keeps PyTorch's operator, so that it runs without halfwise.
    """
    return tabulate_op(x, name) if takes_custom_operators(x) and not torch.compiler.is_exporting() else None
