"""Activations and powers, which `enable()` looks up in tables where that is faster than computing them."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from .._backends import tabulated
from .._backends.tabulated import Definition
from .._formats import HALF_DTYPES
from .overrides import Server, take_over

Tensor = torch.Tensor

# Below this, PyTorch has finished in about the time that a lookup takes to start.
MIN_ELEMENTS = 1 << 14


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
_PLAIN = {
    "silu": Definition("aten.silu", F.silu, lambda x: _gated_slope(x, x, 1)),
    "mish": Definition("aten.mish", F.mish, _mish_slope),
    "sigmoid": Definition("aten.sigmoid", torch.sigmoid),
    "tanh": Definition("aten.tanh", torch.tanh),
    "erf": Definition("aten.erf", torch.erf),
}
# PyTorch's float16 power is scalar code, even for a square. These occur in models and their derivatives.
_POWERS: Mapping[float, Definition] = {
    exponent: Definition(f"aten.pow {exponent}", functools.partial(torch.pow, exponent=exponent))
    for exponent in (2, 3, 4, -2, -3, 1.5, -1.5)
}


def _values(definition: Definition | None, x: Tensor) -> Tensor | None:
    if x.dtype not in HALF_DTYPES or x.numel() < MIN_ELEMENTS or definition is None:
        return None
    return tabulated.values(x, definition.name)


def _gradient(definition: Definition | None, grad: Tensor, x: Tensor) -> Tensor | None:
    if x.dtype not in HALF_DTYPES or x.numel() < MIN_ELEMENTS or definition is None:
        return None
    # With other strides, a lookup would first have to copy one of them.
    if (grad.dtype, grad.shape, grad.stride()) != (x.dtype, x.shape, x.stride()):
        return None
    return tabulated.scaled_derivatives(grad, x, definition.name, 1)


def _in_place(serve: Server, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor | None:
    result = serve(x, *arguments, **keywords)
    return None if result is None else x.copy_(result)


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor | None:
    return _values(_GELU.get(approximate), x)


def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor | None:
    return _gradient(_GELU.get(approximate), grad, x)


def _power(x: Tensor, exponent: Any) -> Tensor | None:
    if x.dtype is not torch.float16 or type(exponent) not in (int, float):
        return None
    return _values(_POWERS.get(exponent), x)


_aten = torch.ops.aten
for _name in ("gelu", *_PLAIN):
    _serve: Server = _gelu if _name == "gelu" else functools.partial(_values, _PLAIN[_name])
    take_over(getattr(_aten, _name).default, _serve)
    take_over(getattr(_aten, f"{_name}_").default, functools.partial(_in_place, _serve))
take_over(_aten.pow.Tensor_Scalar, _power)
take_over(_aten.gelu_backward.default, _gelu_backward)
for _name in ("silu", "mish"):
    take_over(getattr(_aten, f"{_name}_backward").default, functools.partial(_gradient, _PLAIN[_name]))
