"""The unary special functions that `enable()` serves from tables, with their derivatives."""

import functools

import torch

from .. import special
from .._backends import tabulated
from .._backends.storage import overlap_in_part
from .._formats import HALF_DTYPES
from .._internals import autograd
from .._internals.tensors import has_own_dispatch, is_in_memory, is_ordinary
from .._ops.tabulate import tabulate_op, write_out
from .overrides import take_over, take_over_derivative

# By our name for each: PyTorch's. `torch.special.i0` is an alias that calls `i0`.
SERVED = {
    name: name if name == "i0" else f"special_{name}"
    for name in special.__all__
    if name not in ("kaiser_window", "log_i0")
}


def _knows_our_operators(x: torch.Tensor) -> bool:
    return is_ordinary(x) or (x.layout is torch.strided and not x.is_nested and not has_own_dispatch(x))


def _looked_up(name: str, x: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor | None:
    if x.dtype not in HALF_DTYPES or (out is not None and overlap_in_part(out, x)):
        return None
    result = tabulated.values(x, name)
    return result if out is None else write_out(result, out)


def _looked_up_in_place(name: str, x: torch.Tensor) -> torch.Tensor | None:
    return _looked_up(name, x, out=x)


def _recorded(name: str, x: torch.Tensor) -> torch.Tensor | None:
    return tabulate_op(x, name) if x.dtype in HALF_DTYPES and _knows_our_operators(x) else None


def _recorded_out(name: str, x: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor | None:
    """There is no derivative to record, but a tracer must see our operator, or Inductor writes its own."""
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or out.requires_grad)
    if needs_gradient or autograd.inside_forward_ad():
        return None  # for PyTorch to refuse
    if is_in_memory(x) and is_in_memory(out):
        return None  # nothing traces these, and the call is served below autograd
    result = _recorded(name, x) if _knows_our_operators(out) else None
    return None if result is None else write_out(result, out)


def _recorded_in_place(name: str, x: torch.Tensor) -> torch.Tensor | None:
    if x.dtype not in HALF_DTYPES or not _knows_our_operators(x):
        return None
    # The derivative needs the values that are about to be overwritten.
    needs_input = x.requires_grad or autograd.inside_func_transform()
    return x.copy_(tabulate_op(x.clone() if needs_input else x, name))


for _name, _aten_name in SERVED.items():
    _packet = getattr(torch.ops.aten, _aten_name)
    take_over(_packet.default, functools.partial(_looked_up, _name))
    take_over(_packet.out, functools.partial(_looked_up, _name))
    take_over_derivative(_packet.default, functools.partial(_recorded, _name))
    take_over_derivative(_packet.out, functools.partial(_recorded_out, _name))
take_over(torch.ops.aten.i0_.default, functools.partial(_looked_up_in_place, "i0"))
take_over_derivative(torch.ops.aten.i0_.default, functools.partial(_recorded_in_place, "i0"))
