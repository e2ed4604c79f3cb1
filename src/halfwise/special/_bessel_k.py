"""K₀ and K₁ and their scaled forms, with two derivatives each. `nu` is 0 or 1."""

import math

from torch import Tensor

from ._series import HANKEL_FROM, from_scipy, hankel_coefficients, piecewise, power_series, with_pole


def bessel_k(nu: int, order: int, x: Tensor) -> Tensor:
    return _with_pole(order, x, _derivative(nu, order, x, suffix=""))


def scaled_bessel_k(nu: int, order: int, x: Tensor) -> Tensor:
    def by_product_rule(x: Tensor) -> Tensor:
        first, *others = (math.comb(order, k) * _derivative(nu, k, x, suffix="e") for k in range(order + 1))
        return sum(others, first)

    def by_expansion(x: Tensor) -> Tensor:
        return power_series(x, hankel_coefficients(nu), -0.5, -1, order) * math.sqrt(math.pi / 2)

    # The product rule's terms cancel to one part in x for each order.
    return _with_pole(order, x, piecewise(x, x >= HANKEL_FROM, by_expansion, by_product_rule))


def _derivative(nu: int, order: int, x: Tensor, suffix: str) -> Tensor:
    """Of K_ν; with the suffix "e", times eˣ."""
    if nu + order == 0:
        return from_scipy("k0" + suffix, x)
    k1 = from_scipy("k1" + suffix, x)
    if nu + order == 1:  # K₀' is −K₁
        size = k1
    else:
        k0 = from_scipy("k0" + suffix, x)
        size = k0 + k1 / x if nu + order == 2 else k1 + (k0 + 2 * k1 / x) / x
    return -size if order % 2 else size


def _with_pole(order: int, x: Tensor, result: Tensor) -> Tensor:
    return with_pole(x, result, -math.inf if order % 2 else math.inf)
