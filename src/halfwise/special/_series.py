"""What the float64 formulas are made of: series, branches, and calls to SciPy."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.tabulated import Formula

# From here on, the first omitted term of Hankel's expansions is below 2⁻⁶⁰ of their sum.
HANKEL_FROM = 25.0
_HANKEL_TERMS = 24

# Up to here, the same holds for the ascending series.
ASCENDING_UP_TO = 8.0
_ASCENDING_TERMS = 23


def piecewise(x: Tensor, condition: Tensor, if_true: Formula, if_false: Formula) -> Tensor:
    """Each formula sees only its own elements."""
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


def with_sign_of(x: Tensor, at_magnitude: Tensor) -> Tensor:
    """An odd function at `x`, from its values at |x|. Zero keeps its sign."""
    return torch.where(x.signbit(), -at_magnitude, at_magnitude)


def with_pole(x: Tensor, result: Tensor, limit: float) -> Tensor:
    """For a function that is infinite at zero. Just right of it, terms overflow and leave ∞ − ∞."""
    return result.masked_fill((x == 0) | ((x > 0) & (x < 1) & result.isnan()), limit)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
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


@functools.cache
def ascending_coefficients(nu: int) -> tuple[float, ...]:
    return tuple(1 / (math.factorial(k) * math.factorial(k + nu)) for k in range(_ASCENDING_TERMS))


def ascending(nu: int, q: Tensor) -> Tensor:
    """Σ qᵏ / (k! (k + ν)!). Times (x/2)^ν, it is I_ν(x) at q = x²/4 and J_ν(x) at q = −x²/4."""
    return polynomial(q, ascending_coefficients(nu))


def ascending_by_rank(sign: int, rank: int, x: Tensor) -> Tensor:
    """By rank: I₀, I₁, I₁' and I₁''. With a sign of −1, the same of J."""
    half = x / 2
    q = sign * half * half
    match rank:
        case 0:
            return ascending(0, q)
        case 1:
            return half * ascending(1, q)
        case 2:
            return ascending(0, q) - ascending(1, q) / 2
        case _:
            return sign * half * (ascending(1, q) - ascending(2, q) / 2)


@functools.cache
def hankel_coefficients(nu: int) -> tuple[float, ...]:
    """The aₖ(ν) that the large-argument expansions of all four kinds of Bessel function share."""
    coefficients = [1.0]
    for k in range(1, _HANKEL_TERMS):
        coefficients.append(coefficients[-1] * (4 * nu**2 - (2 * k - 1) ** 2) / (8 * k))
    return tuple(coefficients)


def alternating(coefficients: Sequence[float]) -> list[float]:
    return [-c if k % 2 else c for k, c in enumerate(coefficients)]


def even_and_odd_sums(coefficients: Sequence[float], inverse: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of Σ cₖ (i·inverse)ᵏ: the amplitudes in an oscillating expansion."""
    square = -inverse * inverse
    return polynomial(square, coefficients[::2]), inverse * polynomial(square, coefficients[1::2])
