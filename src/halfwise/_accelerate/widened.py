"""`zeta` and the orthogonal polynomials, which `enable()` computes in float64 for half arguments."""

import functools
from typing import Any

import torch

from .._backends.storage import check_storages, overlap_in_part
from .._formats import HALF_DTYPES, round_once
from .._internals import autograd, dispatch
from .._internals.operators import OpOverload
from .._ops.tabulate import write_out
from . import overrides
from .recomputation import as_in_forward

SERVED = (
    "zeta",
    *(f"{shifted}chebyshev_polynomial_{kind}" for shifted in ("", "shifted_") for kind in "tuvw"),
    "hermite_polynomial_h",
    "hermite_polynomial_he",
    "laguerre_polynomial_l",
    "legendre_polynomial_p",
)


def _half_result_type(first: Any, second: Any) -> torch.dtype | None:
    dtype = torch.result_type(first, second)
    return dtype if dtype in HALF_DTYPES else None


def _widened(operand: Any) -> torch.Tensor:
    """A number is not rounded to half on the way: a degree of 257 would become 256."""
    if isinstance(operand, torch.Tensor):
        return operand.double()
    return torch.scalar_tensor(operand, dtype=torch.float64, device="cpu")


def _as_tensors(first: Any, second: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch wraps a number in a tensor, which reaches Python as a number that cannot be handed back.

    It would be cast to the dtype of the computation, so a 0-d tensor of that dtype gives the same bits.
    """
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first, second
    dtype = torch.result_type(first, second)
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()

    def wrapped(number: complex) -> torch.Tensor:
        exact = {float: torch.float64, complex: torch.complex128}.get(type(number))
        if isinstance(number, int) and number > torch.iinfo(torch.int64).max:
            exact = torch.uint64
        return torch.tensor(number, dtype=exact, device="cpu").to(dtype)

    return (first, wrapped(second)) if isinstance(first, torch.Tensor) else (wrapped(first), second)


def _serve(functional: OpOverload, first: Any, second: Any, **out: Any) -> torch.Tensor | None:
    if (dtype := _half_result_type(first, second)) is None:
        return None
    for operand in (first, second):
        if isinstance(operand, torch.Tensor):
            check_storages(operand)
            if out and overlap_in_part(out["out"], operand):
                return None  # for PyTorch to refuse
    result = round_once(functional(_widened(first), _widened(second)), dtype)
    return write_out(result, **out) if out else result


def _kernel(op: OpOverload, seat: overrides.Seat, keys: Any, first: Any, second: Any, **out: Any) -> Any:
    """The overloads that take a number call these two, `default` and `out`."""
    served = keys.raw_repr() == dispatch.DENSE_CPU_KEYS and as_in_forward(seat, overrides.active)
    if served and (result := seat.serve(first, second, **out)) is not None:
        return result
    redispatch = dispatch.redispatcher(op)
    return redispatch(keys & dispatch.AFTER_BACKEND_SELECT, *_as_tensors(first, second), **out)


def _zeta_above_autograd(op: OpOverload, keys: Any, x: Any, q: Any) -> torch.Tensor:
    """PyTorch's derivative by q is −x ζ(x + 1, q). In half, x + 1 alone would lose it several digits."""
    transformed = autograd.is_transformed()
    recorded = transformed or (isinstance(q, torch.Tensor) and q.requires_grad)
    if recorded and as_in_forward(op, overrides.active) and (dtype := _half_result_type(x, q)):
        exact = torch.special.zeta(_widened(x), _widened(q))
        # Moved onto the rounded value by a constant, so that the cast is exact and autograd passes through.
        correction = round_once(exact.detach(), dtype).double() - exact.detach()
        return (exact + correction.nan_to_num(0, 0, 0)).to(dtype)
    operands = _as_tensors(x, q) if op is torch.ops.aten.special_zeta.default else (x, q)
    return dispatch.redispatcher(op)(dispatch.to_stock_autograd(keys), *operands)


def _register(library: torch.library.Library) -> None:
    for name in SERVED:
        packet = getattr(torch.ops.aten, f"special_{name}")
        for op in (packet.default, packet.out):
            seat = overrides.Seat(op, functools.partial(_serve, packet.default))
            dispatch.register_kernel(
                library, op, functools.partial(_kernel, op, seat), "BackendSelect", with_keyset=True
            )
    for op in (torch.ops.aten.special_zeta.default, torch.ops.aten.special_zeta.self_scalar):
        dispatch.register_kernel(
            library, op, functools.partial(_zeta_above_autograd, op), "AutogradCPU", with_keyset=True
        )


overrides.at_first_enable(_register)
