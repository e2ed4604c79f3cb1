"""Compare a result with a float64 reference, in units in the last place."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends.operands import check_memory
from .._formats import FORMATS, ulp


def assert_within_ulps(
    actual: Tensor,
    expected: Any,
    ulps: float | Tensor,
    *,
    atol: float | Tensor = 0.0,
    dtype: torch.dtype | None = None,
) -> None:
    """Assert that every element of `actual` is within `ulps` units in the last place of `expected`.

    A correctly rounded result is within 0.5. A NaN matches only a NaN, and an infinite reference matches only
    the same infinity. An infinite result counts as the next step after the largest finite value, or as
    anything beyond that.

    Args:
        actual: A float16, bfloat16, float32 or float64 tensor.
        expected: The reference, of the same shape. It is a float64 tensor or array, or Python numbers.
        ulps: The bound. Its unit is the gap between neighbouring values at `expected`. A tensor gives one
            bound for each element.
        atol: An absolute error that is subtracted first. Use it for sums whose terms cancel. It may be a
            tensor too.
        dtype: The dtype whose gaps are the unit. By default, it is that of `actual`.

    Raises:
        AssertionError: The shapes differ, or an element is out of bounds. The message counts those elements,
            and gives the worst one's index, values and error.
        TypeError: `actual` is not a tensor, its dtype or `dtype` is not one of the four, or `expected` is not
            float64.
        ValueError: A bound is negative, is not finite, or does not broadcast to the shape of `actual`.
    """
    __tracebackhide__ = True
    if not isinstance(actual, Tensor):
        raise TypeError(f"assert_within_ulps: actual must be a tensor, but got {type(actual).__name__}")
    dtype = actual.dtype if dtype is None else dtype
    for name, given in (("actual", actual.dtype), ("dtype", dtype)):
        if given not in FORMATS:
            choices = ", ".join(map(str, FORMATS))
            raise TypeError(f"assert_within_ulps: {name} must be one of {choices}, but is {given}")
    check_memory(actual, expected, ulps, atol)
    values, reference = actual.detach().cpu().double(), _reference(expected)
    if values.shape != reference.shape:
        raise AssertionError(
            f"actual has shape {tuple(values.shape)}, but expected has shape {tuple(reference.shape)}"
        )
    allowed, forgiven = _bound("ulps", ulps, values.shape), _bound("atol", atol, values.shape)

    errors = _errors(values, reference, forgiven, dtype)
    out = errors > allowed
    if not out.any():
        return
    worst = int(torch.where(out, errors - allowed, -1.0).argmax())
    index = tuple(int(i) for i in torch.unravel_index(torch.tensor(worst, device="cpu"), values.shape))
    count = int(out.sum())
    raise AssertionError(
        f"{count} of {out.numel()} elements ({count / out.numel():.2%}) are out of bounds for {dtype}\n"
        f"worst at index {index}: actual {values[index].item()!r}, expected {reference[index].item()!r}, "
        f"off by {errors[index].item():.6g} ulps where {allowed[index].item():.6g} are allowed"
        + (f", beyond atol {forgiven[index].item():.6g}" if forgiven[index] else "")
    )


def _on_cpu(values: Any, dtype: torch.dtype | None) -> Tensor:
    # PyTorch refuses a reversed array, and warns of a read-only one.
    values = values.copy() if isinstance(values, np.ndarray) else values
    return torch.as_tensor(values, dtype=dtype, device="cpu").detach()


def _reference(expected: Any) -> Tensor:
    has_dtype = hasattr(expected, "dtype")
    reference = _on_cpu(expected, None if has_dtype else torch.float64)
    if reference.dtype is not torch.float64:
        raise TypeError(
            f"assert_within_ulps: expected must be float64, but is {reference.dtype}; "
            "compute the reference from float64 inputs"
        )
    return reference.resolve_neg()


def _bound(name: str, given: float | Tensor, shape: torch.Size) -> Tensor:
    bound = _on_cpu(given, torch.float64)
    if (invalid := ~(bound.isfinite() & (bound >= 0))).any():
        first = bound[invalid][0].item()
        raise ValueError(f"assert_within_ulps: {name} must be finite and not negative, but got {first}")
    try:
        return bound.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"assert_within_ulps: {name} has shape {tuple(bound.shape)}, but actual has shape {tuple(shape)}"
        ) from None


def _errors(values: Tensor, reference: Tensor, forgiven: Tensor, dtype: torch.dtype) -> Tensor:
    """In ulps, and never NaN, which would pass any comparison."""
    spacing = ulp(reference, dtype)
    largest = torch.finfo(dtype).max
    last_step = largest * 2.0 ** -FORMATS[dtype].precision / (1 - 2.0 ** -FORMATS[dtype].precision)
    short_of_infinity = largest - reference * values.sign() + last_step
    distance = torch.where(values.isinf(), short_of_infinity, (values - reference).abs())
    errors = (distance - forgiven).clamp(min=0) / spacing
    same = (values == reference) | (values.isnan() & reference.isnan())
    return errors.masked_fill(errors.isnan(), math.inf).masked_fill(same, 0)
