"""The Kaiser window."""

import numbers
import sys

import torch
from torch.autograd import forward_ad

from .._backends.operands import check_memory
from .._formats import FORMATS, round_once
from ._functions import i0e


def kaiser_window(
    window_length: int,
    periodic: bool = True,
    beta: float = 12.0,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """Make a Kaiser window, as `torch.kaiser_window` does, but finite for any `beta`.

    It is computed in float64 and rounded once.

    Args:
        window_length: The number of points.
        periodic: `True` for a periodic window, as in spectral analysis. `False` for a symmetric one, as in
            filter design.
        beta: The shape parameter. A larger one gives a narrower window.
        dtype: float16, bfloat16, float32 or float64. If it is `None`, the default dtype is used.
        device: The result's device.
        requires_grad: Whether the result requires grad.

    Returns:
        A tensor of shape `[window_length]`.

    Raises:
        TypeError: An argument has a wrong type, `dtype` is not one of the four, or `beta` is a tensor that
            requires grad or has a tangent.
        ValueError: `window_length` is negative, or `beta` is NaN.
    """
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if isinstance(window_length, bool) or not isinstance(window_length, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"kaiser_window: window_length must be an int, but it is {window_length!r}")
    if window_length < 0:
        raise ValueError(f"kaiser_window: window_length must not be negative, but it is {window_length}")
    if not isinstance(periodic, bool):  # or a beta in second place would be dropped without a word
        raise TypeError(f"kaiser_window: periodic must be a bool, but it is {periodic!r}")
    if isinstance(beta, torch.Tensor):
        if beta.requires_grad:
            raise TypeError("kaiser_window: beta requires grad, but the window has no gradient by beta")
        if forward_ad.unpack_dual(beta).tangent is not None:
            raise TypeError("kaiser_window: beta has a tangent, but the window has no derivative by beta")
        check_memory(beta)
    elif not isinstance(beta, (numbers.Real, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"kaiser_window: beta must be a real number, but it is {beta!r}")
    if beta != beta:
        raise ValueError("kaiser_window: beta is NaN")
    if dtype not in FORMATS:
        raise TypeError(f"kaiser_window: dtype must be float16, bfloat16, float32 or float64, not {dtype}")
    window = torch.ones(window_length, dtype=dtype, device=device)
    if window_length > 1:
        span = window_length if periodic else window_length - 1
        window.copy_(round_once(_in_float64(window_length, span, beta), dtype))
    return window.requires_grad_() if requires_grad else window


def _in_float64(length: int, span: int, beta: float) -> torch.Tensor:
    """I₀(β·height) / I₀(β), where the height is that of a unit half circle over 0 … span."""
    steps = torch.arange(length, dtype=torch.float64, device="cpu")
    offset = (2 * steps - span) / span
    height = 2 * (steps * (span - steps)).sqrt() / span
    shape = torch.tensor(abs(float(beta)), dtype=torch.float64, device="cpu").clamp(max=sys.float_info.max)
    # The exponentials are divided first, so nothing overflows. 1 − height would cancel near the middle.
    return i0e(shape * height) / i0e(shape) * (-shape * (offset * offset / (1 + height))).exp()
