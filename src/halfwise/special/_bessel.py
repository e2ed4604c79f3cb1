"""The Bessel functions I, J, Y and K of order `nu`, which is 0 or 1, with two derivatives each.

Also the scaled forms of I and K, log I₀ and the spherical j₀. `order` is that of the derivative.
"""

import functools
import math

import torch
from torch import Tensor

from ._series import even_and_odd_sums, from_scipy, piecewise, polynomial, power_series

# From here on, the first omitted term of Hankel's expansions is below 2⁻⁶⁰ of their sum.
_HANKEL_FROM = 25.0
_HANKEL_TERMS = 24

# Up to here, the same holds for the ascending series.
_ASCENDING_UP_TO = 8.0
_ASCENDING_TERMS = 23

# I₀ and I₁ have overflowed float64 by here. Stopping here keeps 0 × ∞ out of the value at infinity.
_OVERFLOWED = 720.0

# From here the curvature of log I₀ is 1 / 2x² to the last bit. Further on, its terms would underflow.
_LEADING_TERM_FROM = 1e20


_SINC_COEFFICIENTS = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(12))


def bessel_i(nu: int, order: int, x: Tensor) -> Tensor:
    size = x.abs().clamp(max=_OVERFLOWED)

    def large(x: Tensor) -> Tensor:
        # eˣ alone overflows before the product does.
        root = (x / 2).exp()
        return _damped_i(nu, order, x) * root * root

    result = piecewise(size, size <= _ASCENDING_UP_TO, lambda x: _ascending_by_rank(1, nu + order, x), large)
    return _with_sign_of(x, result) if (nu + order) % 2 else result


def scaled_bessel_i(nu: int, order: int, x: Tensor) -> Tensor:
    result = _scaled_i(nu, order, x.abs())
    if (nu + order) % 2 == 0:
        return result
    # Where the two sides of zero disagree, their mean, as for abs.
    return _with_sign_of(x, result.masked_fill(x == 0, 0))


def log_i0(order: int, x: Tensor) -> Tensor:
    size = x.abs()
    if order == 0:
        result = piecewise(size, size <= _ASCENDING_UP_TO, _small_log, lambda x: x + _scaled_i(0, 0, x).log())
        return result.masked_fill(x.isinf(), math.inf)
    scaled = _scaled_i(0, 0, size)
    if order == 1:
        return _with_sign_of(x, (_scaled_i(1, 0, size) / scaled).masked_fill(x.isinf(), 1))
    # log I₀ and log(e⁻ˣI₀) have the same curvature, and the terms of the second do not cancel.
    curvature = _scaled_i(0, 2, size) / scaled - (_scaled_i(0, 1, size) / scaled).square()
    return torch.where(size >= _LEADING_TERM_FROM, 0.5 / size / size, curvature)


def _small_log(x: Tensor) -> Tensor:
    q = (x / 2).square()
    # q can be a tie between two half values. Added last, the correction cannot land on the wrong side of it.
    tiny = q + q * q * polynomial(q, (-1 / 4, 1 / 9, -11 / 192))
    return torch.where(q < 2.0**-16, tiny, torch.log1p(q * polynomial(q, _ascending_coefficients(0)[1:])))


def _damped_i(nu: int, order: int, x: Tensor) -> Tensor:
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

    return piecewise(
        x, x <= _ASCENDING_UP_TO, lambda x: _ascending_by_rank(1, nu + order, x) * (-x).exp(), large
    )


def _scaled_i(nu: int, order: int, x: Tensor) -> Tensor:
    """A derivative of e⁻ˣI_ν, for x ≥ 0."""
    if order == 0:
        return _damped_i(nu, 0, x)

    def by_product_rule(x: Tensor) -> Tensor:
        value, slope = _damped_i(nu, 0, x), _damped_i(nu, 1, x)
        return slope - value if order == 1 else _damped_i(nu, 2, x) - 2 * slope + value

    def by_expansion(x: Tensor) -> Tensor:
        alternating = [-c if k % 2 else c for k, c in enumerate(_hankel_coefficients(nu))]
        return power_series(x, alternating, -0.5, -1, order) / math.sqrt(2 * math.pi)

    # The product rule's terms cancel to one part in x for each order.
    return piecewise(x, x < _HANKEL_FROM, by_product_rule, by_expansion)


def bessel_j(nu: int, order: int, x: Tensor) -> Tensor:
    size = x.abs()
    # Near zero the quotients of `_by_rank` cancel, and SciPy's J₁ strays around the tie x/2.
    near_zero = functools.partial(_ascending_by_rank, -1, nu + order)
    result = piecewise(size, size < 1, near_zero, lambda x: _by_rank("j", nu + order, x))
    result = -result if nu == 0 and order else result  # J₀' is −J₁
    return _with_sign_of(x, result) if (nu + order) % 2 else result


def bessel_y(nu: int, order: int, x: Tensor) -> Tensor:
    result = _by_rank("y", nu + order, x)
    result = -result if nu == 0 and order else result
    return _with_pole(order, x, result, -math.inf)


def spherical_bessel_j0(order: int, x: Tensor) -> Tensor:
    def large(x: Tensor) -> Tensor:
        value = x.sin() / x
        if order == 0:
            return value
        slope = (x.cos() - value) / x
        return slope if order == 1 else -value - 2 * slope / x

    result = piecewise(x, x.abs() < 1, lambda x: power_series(x, _SINC_COEFFICIENTS, 0, 2, order), large)
    return result.masked_fill(x.isinf(), 0)


def _by_rank(kind: str, rank: int, x: Tensor) -> Tensor:
    """By rank: J₀, J₁, J₁' and J₁''. With the kind "y", the same of Y."""
    if rank < 2:
        return _j_or_y(kind, rank, x)
    zeroth, first = _j_or_y(kind, 0, x), _j_or_y(kind, 1, x)
    return zeroth - first / x if rank == 2 else (2 * first / x - zeroth) / x - first


def _j_or_y(kind: str, nu: int, x: Tensor) -> Tensor:
    def by_expansion(x: Tensor) -> Tensor:
        # SciPy subtracts π/4 from x, which loses the phase of a large x. Sine and cosine reduce it exactly.
        sine, cosine = x.sin(), x.cos()
        along, across = cosine + sine, sine - cosine  # √2 times the cosine and sine of x − π/4
        for _ in range(nu + (kind == "y")):  # each is a quarter turn back
            along, across = across, -along
        even, odd = even_and_odd_sums(_hankel_coefficients(nu), 1 / x)
        result = (even * along - odd * across) / (math.sqrt(math.pi) * x.sqrt())
        return result.masked_fill(x.isinf(), 0)

    return piecewise(x, x >= _HANKEL_FROM, by_expansion, lambda x: from_scipy(f"{kind}{nu}", x))


def bessel_k(nu: int, order: int, x: Tensor) -> Tensor:
    return _with_pole(order, x, _k_derivative(nu, order, x, suffix=""), math.inf)


def scaled_bessel_k(nu: int, order: int, x: Tensor) -> Tensor:
    def by_product_rule(x: Tensor) -> Tensor:
        first, *others = (math.comb(order, k) * _k_derivative(nu, k, x, suffix="e") for k in range(order + 1))
        return sum(others, first)

    def by_expansion(x: Tensor) -> Tensor:
        return power_series(x, _hankel_coefficients(nu), -0.5, -1, order) * math.sqrt(math.pi / 2)

    # The product rule's terms cancel to one part in x for each order.
    return _with_pole(order, x, piecewise(x, x >= _HANKEL_FROM, by_expansion, by_product_rule), math.inf)


def _k_derivative(nu: int, order: int, x: Tensor, suffix: str) -> Tensor:
    """A derivative of K_ν; with the suffix "e", times eˣ."""
    if nu + order == 0:
        return from_scipy("k0" + suffix, x)
    k1 = from_scipy("k1" + suffix, x)
    if nu + order == 1:  # K₀' is −K₁
        size = k1
    else:
        k0 = from_scipy("k0" + suffix, x)
        size = k0 + k1 / x if nu + order == 2 else k1 + (k0 + 2 * k1 / x) / x
    return -size if order % 2 else size


def _with_sign_of(x: Tensor, at_magnitude: Tensor) -> Tensor:
    """An odd function at `x`, from its values at |x|. Zero keeps its sign."""
    return torch.where(x.signbit(), -at_magnitude, at_magnitude)


def _with_pole(order: int, x: Tensor, result: Tensor, limit: float) -> Tensor:
    """Fill in a derivative of a function that is `limit` at zero. Just right of it, terms leave ∞ − ∞."""
    return result.masked_fill((x == 0) | ((x > 0) & (x < 1) & result.isnan()), (-1) ** order * limit)


@functools.cache
def _ascending_coefficients(nu: int) -> tuple[float, ...]:
    return tuple(1 / (math.factorial(k) * math.factorial(k + nu)) for k in range(_ASCENDING_TERMS))


def _ascending(nu: int, q: Tensor) -> Tensor:
    """Σ qᵏ / (k! (k + ν)!). Times (x/2)^ν, it is I_ν(x) at q = x²/4 and J_ν(x) at q = −x²/4."""
    return polynomial(q, _ascending_coefficients(nu))


def _ascending_by_rank(sign: int, rank: int, x: Tensor) -> Tensor:
    """By rank: I₀, I₁, I₁' and I₁''. With a sign of −1, the same of J.

    I₀' is I₁, so a derivative's rank is `nu + order`. I's terms are all positive, which makes this closer
    than PyTorch's Chebyshev series.
    """
    half = x / 2
    q = sign * half * half
    match rank:
        case 0:
            return _ascending(0, q)
        case 1:
            return half * _ascending(1, q)
        case 2:
            return _ascending(0, q) - _ascending(1, q) / 2
        case _:
            return sign * half * (_ascending(1, q) - _ascending(2, q) / 2)


@functools.cache
def _hankel_coefficients(nu: int) -> tuple[float, ...]:
    """The aₖ(ν) that the large-argument expansions of all four kinds of Bessel function share."""
    coefficients = [1.0]
    for k in range(1, _HANKEL_TERMS):
        coefficients.append(coefficients[-1] * (4 * nu**2 - (2 * k - 1) ** 2) / (8 * k))
    return tuple(coefficients)
