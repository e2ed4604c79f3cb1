"""J₀, J₁, Y₀, Y₁ and the spherical j₀, with two derivatives each. `nu` is 0 or 1."""

import math

from torch import Tensor

from ._series import (
    HANKEL_FROM,
    ascending_by_rank,
    even_and_odd_sums,
    from_scipy,
    hankel_coefficients,
    piecewise,
    power_series,
    with_pole,
    with_sign_of,
)

_SINC_COEFFICIENTS = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(12))


def bessel_j(nu: int, order: int, x: Tensor) -> Tensor:
    size = x.abs()
    result = piecewise(
        size, size < 1, lambda x: _small_j(nu + order, x), lambda x: _by_rank("j", nu + order, x)
    )
    result = -result if nu == 0 and order else result  # J₀' is −J₁
    return with_sign_of(x, result) if (nu + order) % 2 else result


def bessel_y(nu: int, order: int, x: Tensor) -> Tensor:
    result = _by_rank("y", nu + order, x)
    result = -result if nu == 0 and order else result
    return with_pole(x, result, math.inf if order % 2 else -math.inf)


def spherical_bessel_j0(order: int, x: Tensor) -> Tensor:
    def large(x: Tensor) -> Tensor:
        value = x.sin() / x
        if order == 0:
            return value
        slope = (x.cos() - value) / x
        return slope if order == 1 else -value - 2 * slope / x

    result = piecewise(x, x.abs() < 1, lambda x: power_series(x, _SINC_COEFFICIENTS, 0, 2, order), large)
    return result.masked_fill(x.isinf(), 0)


def _small_j(rank: int, x: Tensor) -> Tensor:
    """`_by_rank` near zero, where its quotients cancel and SciPy's J₁ strays around the tie x/2."""
    return ascending_by_rank(-1, rank, x)


def _by_rank(kind: str, rank: int, x: Tensor) -> Tensor:
    """By rank: J₀, J₁, J₁' and J₁''. With the kind "y", the same of Y."""
    if rank < 2:
        return _value(kind, rank, x)
    zeroth, first = _value(kind, 0, x), _value(kind, 1, x)
    return zeroth - first / x if rank == 2 else (2 * first / x - zeroth) / x - first


def _value(kind: str, nu: int, x: Tensor) -> Tensor:
    def by_expansion(x: Tensor) -> Tensor:
        # SciPy subtracts π/4 from x, which loses the phase of a large x. Sine and cosine reduce it exactly.
        sine, cosine = x.sin(), x.cos()
        along, across = cosine + sine, sine - cosine  # √2 times the cosine and sine of x − π/4
        for _ in range(nu + (kind == "y")):  # each is a quarter turn back
            along, across = across, -along
        even, odd = even_and_odd_sums(hankel_coefficients(nu), 1 / x)
        result = (even * along - odd * across) / (math.sqrt(math.pi) * x.sqrt())
        return result.masked_fill(x.isinf(), 0)

    return piecewise(x, x >= HANKEL_FROM, by_expansion, lambda x: from_scipy(f"{kind}{nu}", x))
