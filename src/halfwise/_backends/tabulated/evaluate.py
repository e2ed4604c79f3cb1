"""Which back end computes `tabulate` and `tabulate_backward`."""

from types import ModuleType

import torch

from ..._formats import FORMATS, HALF_DTYPES
from .. import triton
from ..cpu import lookup as cpu
from ..operands import check_storages
from ..reference import lookup as reference
from ..strides import elementwise_strides
from ..tables import lend
from .definition import Definition, find, has_float64


def check_input(x: torch.Tensor, name: str, argument: str = "the input") -> None:
    if x.dtype not in FORMATS:
        raise NotImplementedError(
            f"{name}: {argument} must be float16, bfloat16, float32 or float64, but it is {x.dtype}"
        )
    if x.layout is not torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else x.layout
        raise NotImplementedError(f"{name}: {argument} must be a dense tensor, but it is {kind}")


def check_gradient(grad: torch.Tensor, x: torch.Tensor, name: str, order: int) -> None:
    check_input(x, name)
    check_input(grad, name, "the gradient")
    if order < 1:
        raise ValueError(f"{name}: the order of a derivative must be at least 1, but it is {order}")
    if grad.shape != x.shape or grad.device != x.device:
        raise ValueError(
            f"{name}: the gradient has shape {list(grad.shape)} on {grad.device}, but the input has shape "
            f"{list(x.shape)} on {x.device}"
        )


def values(x: torch.Tensor, name: str) -> torch.Tensor:
    check_input(x, name)
    definition, out = find(name), _result_of(x)
    if x.numel() == 0:
        return out
    if x.is_cpu or x.is_cuda:
        check_storages(x)
    if x.dtype not in HALF_DTYPES:
        return _into(out, _in_float64(definition, x, 0))
    return _lookup_for(x).values(lend(definition.table(0, x.dtype, x.device)), x, out)


def scaled_derivatives(grad: torch.Tensor, x: torch.Tensor, name: str, order: int) -> torch.Tensor:
    """`grad` times a derivative at `x`, in the dtype of `x`. `grad` may be wider."""
    check_gradient(grad, x, name, order)
    definition, out = find(name), _result_of(x, grad)
    if x.numel() == 0:
        return out
    if x.is_cpu or x.is_cuda:
        check_storages(x, grad)
    if x.dtype not in HALF_DTYPES:
        slopes = _in_float64(definition, x, order)
        return _into(out, slopes * grad.to(slopes.device))
    backend = _lookup_for(x) if grad.dtype is x.dtype else reference
    return backend.scaled_derivatives(lend(definition.table(order, x.dtype, x.device)), grad, x, out)


def _result_of(x: torch.Tensor, factor: torch.Tensor | None = None) -> torch.Tensor:
    """A new tensor, laid out as PyTorch lays out `f(x)`, or `factor * f(x)`."""
    strides = elementwise_strides(x.shape, x.stride())
    if factor is not None:
        strides = elementwise_strides(x.shape, factor.stride(), strides)
    return x.new_empty_strided(x.shape, strides)


def _lookup_for(x: torch.Tensor) -> ModuleType:
    if triton.serves(x):
        from ..triton import lookup

        return lookup
    return cpu if x.is_cpu else reference


def _in_float64(definition: Definition, x: torch.Tensor, order: int) -> torch.Tensor:
    wide = (x if has_float64(x.device) else x.cpu()).double()
    return definition.evaluate(wide.reshape(-1), order).reshape(x.shape)


def _into(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return out.copy_(result if result.device == out.device else result.to(out.dtype))
