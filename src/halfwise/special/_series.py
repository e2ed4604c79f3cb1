"""What the float64 formulas are made of: series, branches, and calls to SciPy."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.tabulated import Formula


def piecewise(x: Tensor, condition: Tensor, if_true: Formula, if_false: Formula) -> Tensor:
    """`torch.where`, except that each formula sees only its own elements."""
    if condition.all():
        return if_true(x)
    if not condition.any():
        return if_false(x)
    result = torch.empty_like(x)
    for chosen, formula in ((condition, if_true), (~condition, if_false)):
        positions = chosen.nonzero().squeeze(1)
        result.index_copy_(0, positions, formula(x.index_select(0, positions)))
    return result


def from_scipy(name: str, x: Tensor, output: int | None = None) -> Tensor:
    from scipy import special  # slow to import, and many programs never need it

    result = getattr(special, name)(x.numpy(force=True))
    return torch.from_numpy(result if output is None else result[output]).to(x.device)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Σ cₖ xᵏ, by Horner's rule."""
    total = torch.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total.mul_(x).add_(coefficient)
    return total


def power_series(x: Tensor, coefficients: Sequence[float], first: float, step: int, order: int) -> Tensor:
    """A derivative of Σ cₖ x^(first + k·step). Taken term by term, it suffers no cancellation."""
    powers = [first + k * step for k in range(len(coefficients))]
    terms = [c * math.prod(p - j for j in range(order)) for c, p in zip(coefficients, powers, strict=True)]
    while terms[0] == 0:
        del terms[0], powers[0]
    return polynomial(x**step, terms) * x ** (powers[0] - order)


def even_and_odd_sums(coefficients: Sequence[float], inverse: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of Σ cₖ (i·inverse)ᵏ: the amplitudes in an oscillating expansion."""
    square = -inverse * inverse
    return polynomial(square, coefficients[::2]), inverse * polynomial(square, coefficients[1::2])
