"""The named functions. Each is written out, since `torch.compile` limits the compilations of one `def`."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from .._backends.tabulated import Definition
from .._ops.tabulate import apply
from . import _airy, _bessel, _normal

# Each takes the order of a derivative, from 0 to 2, and a float64 vector.
_FORMULAS: dict[str, Callable[[int, Tensor], Tensor]] = {
    "airy_ai": _airy.airy_ai,
    "bessel_j0": partial(_bessel.bessel_j, 0),
    "bessel_j1": partial(_bessel.bessel_j, 1),
    "bessel_y0": partial(_bessel.bessel_y, 0),
    "bessel_y1": partial(_bessel.bessel_y, 1),
    "erfcx": _normal.erfcx,
    "i0": partial(_bessel.bessel_i, 0),
    "i0e": partial(_bessel.scaled_bessel_i, 0),
    "i1": partial(_bessel.bessel_i, 1),
    "i1e": partial(_bessel.scaled_bessel_i, 1),
    "log_i0": _bessel.log_i0,
    "log_ndtr": _normal.log_ndtr,
    "modified_bessel_i0": partial(_bessel.bessel_i, 0),
    "modified_bessel_i1": partial(_bessel.bessel_i, 1),
    "modified_bessel_k0": partial(_bessel.bessel_k, 0),
    "modified_bessel_k1": partial(_bessel.bessel_k, 1),
    "ndtri": _normal.ndtri,
    "scaled_modified_bessel_k0": partial(_bessel.scaled_bessel_k, 0),
    "scaled_modified_bessel_k1": partial(_bessel.scaled_bessel_k, 1),
    "spherical_bessel_j0": _bessel.spherical_bessel_j0,
}

DEFINITIONS = {
    name: Definition(name, *(partial(formula, order) for order in range(3)))
    for name, formula in _FORMULAS.items()
}


def airy_ai(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Ai(x), the Airy function of the first kind."""
    return apply("airy_ai", input, out)


def bessel_j0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """J₀(x), the Bessel function of the first kind, of order 0."""
    return apply("bessel_j0", input, out)


def bessel_j1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """J₁(x), the Bessel function of the first kind, of order 1."""
    return apply("bessel_j1", input, out)


def bessel_y0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Y₀(x), the Bessel function of the second kind, of order 0. It is NaN below zero."""
    return apply("bessel_y0", input, out)


def bessel_y1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Y₁(x), the Bessel function of the second kind, of order 1. It is NaN below zero."""
    return apply("bessel_y1", input, out)


def erfcx(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """exp(x²) erfc(x), the scaled complementary error function."""
    return apply("erfcx", input, out)


def i0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """I₀(x), the modified Bessel function of the first kind, of order 0."""
    return apply("i0", input, out)


def i0e(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """exp(−|x|) I₀(x), the exponentially scaled form of `i0`."""
    return apply("i0e", input, out)


def i1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """I₁(x), the modified Bessel function of the first kind, of order 1."""
    return apply("i1", input, out)


def i1e(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """exp(−|x|) I₁(x), the exponentially scaled form of `i1`."""
    return apply("i1e", input, out)


def log_i0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """log I₀(x), which neither overflows for large x nor loses its digits for small x."""
    return apply("log_i0", input, out)


def log_ndtr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """log Φ(x), the logarithm of the standard normal distribution function."""
    return apply("log_ndtr", input, out)


def modified_bessel_i0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The same as `i0`."""
    return apply("modified_bessel_i0", input, out)


def modified_bessel_i1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The same as `i1`."""
    return apply("modified_bessel_i1", input, out)


def modified_bessel_k0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """K₀(x), the modified Bessel function of the second kind, of order 0. It is NaN below zero."""
    return apply("modified_bessel_k0", input, out)


def modified_bessel_k1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """K₁(x), the modified Bessel function of the second kind, of order 1. It is NaN below zero."""
    return apply("modified_bessel_k1", input, out)


def ndtri(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Φ⁻¹(x), the inverse of the standard normal distribution function. It is NaN outside [0, 1]."""
    return apply("ndtri", input, out)


def scaled_modified_bessel_k0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """exp(x) K₀(x), the exponentially scaled form of `modified_bessel_k0`. It is NaN below zero."""
    return apply("scaled_modified_bessel_k0", input, out)


def scaled_modified_bessel_k1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """exp(x) K₁(x), the exponentially scaled form of `modified_bessel_k1`. It is NaN below zero."""
    return apply("scaled_modified_bessel_k1", input, out)


def spherical_bessel_j0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """sin(x) / x, the spherical Bessel function of the first kind, of order 0."""
    return apply("spherical_bessel_j0", input, out)
