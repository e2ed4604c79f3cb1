"""I₀ and I₁, their scaled forms and log I₀, with two derivatives each. `nu` is 0 or 1."""

import math

import torch
from torch import Tensor

from ._series import (
    ASCENDING_UP_TO,
    HANKEL_FROM,
    alternating,
    ascending_by_rank,
    ascending_coefficients,
    hankel_coefficients,
    piecewise,
    polynomial,
    power_series,
    with_sign_of,
)

# Both functions have overflowed float64 by here. Stopping here keeps 0 × ∞ out of the value at infinity.
_OVERFLOWED = 720.0

# From here the curvature of log I₀ is 1 / 2x² to the last bit. Further on, its terms would underflow.
_LEADING_TERM_FROM = 1e20


def bessel_i(nu: int, order: int, x: Tensor) -> Tensor:
    size = x.abs().clamp(max=_OVERFLOWED)

    def large(x: Tensor) -> Tensor:
        # eˣ alone overflows before the product does.
        root = (x / 2).exp()
        return _damped(nu, order, x) * root * root

    result = piecewise(size, size <= ASCENDING_UP_TO, lambda x: _small(nu, order, x), large)
    return with_sign_of(x, result) if (nu + order) % 2 else result


def scaled_bessel_i(nu: int, order: int, x: Tensor) -> Tensor:
    result = _scaled(nu, order, x.abs())
    if (nu + order) % 2 == 0:
        return result
    # Where the two sides of zero disagree, their mean, as for abs.
    return with_sign_of(x, result.masked_fill(x == 0, 0))


def log_i0(order: int, x: Tensor) -> Tensor:
    size = x.abs()
    if order == 0:
        result = piecewise(size, size <= ASCENDING_UP_TO, _small_log, lambda x: x + _scaled(0, 0, x).log())
        return result.masked_fill(x.isinf(), math.inf)
    scaled = _scaled(0, 0, size)
    if order == 1:
        return with_sign_of(x, (_scaled(1, 0, size) / scaled).masked_fill(x.isinf(), 1))
    # log I₀ and log(e⁻ˣI₀) have the same curvature, and the terms of the second do not cancel.
    curvature = _scaled(0, 2, size) / scaled - (_scaled(0, 1, size) / scaled).square()
    return torch.where(size >= _LEADING_TERM_FROM, 0.5 / size / size, curvature)


def _small_log(x: Tensor) -> Tensor:
    q = (x / 2).square()
    # q can be a tie between two half values. Added last, the correction cannot land on the wrong side of it.
    tiny = q + q * q * polynomial(q, (-1 / 4, 1 / 9, -11 / 192))
    return torch.where(q < 2.0**-16, tiny, torch.log1p(q * polynomial(q, ascending_coefficients(0)[1:])))


def _small(nu: int, order: int, x: Tensor) -> Tensor:
    """A derivative of I_ν. All terms are positive, so it is closer than PyTorch's Chebyshev series."""
    return ascending_by_rank(1, nu + order, x)  # I₀' is I₁


def _damped(nu: int, order: int, x: Tensor) -> Tensor:
    """e⁻ˣ times a derivative of I_ν, for x ≥ 0."""

    def large(x: Tensor) -> Tensor:
        match nu + order:
            case 0:
                return torch.special.i0e(x)
            case 1:
                return torch.special.i1e(x)
            case 2:
                return torch.special.i0e(x) - torch.special.i1e(x) / x
            case _:
                return torch.special.i1e(x) * (1 + 2 / (x * x)) - torch.special.i0e(x) / x

    return piecewise(x, x <= ASCENDING_UP_TO, lambda x: _small(nu, order, x) * (-x).exp(), large)


def _scaled(nu: int, order: int, x: Tensor) -> Tensor:
    """A derivative of e⁻ˣI_ν, for x ≥ 0."""
    if order == 0:
        return _damped(nu, 0, x)

    def by_product_rule(x: Tensor) -> Tensor:
        value, slope = _damped(nu, 0, x), _damped(nu, 1, x)
        return slope - value if order == 1 else _damped(nu, 2, x) - 2 * slope + value

    def by_expansion(x: Tensor) -> Tensor:
        series = power_series(x, alternating(hankel_coefficients(nu)), -0.5, -1, order)
        return series / math.sqrt(2 * math.pi)

    # The product rule's terms cancel to one part in x for each order.
    return piecewise(x, x < HANKEL_FROM, by_product_rule, by_expansion)
