"""The named functions. Each is written out, since `torch.compile` limits the compilations of one `def`."""

from torch import Tensor

from .._ops.tabulate import apply
from . import _definitions  # noqa: F401  (it registers the names)


def airy_ai(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Airy function Ai."""
    return apply("airy_ai", input, out)


def bessel_j0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """J₀, the Bessel function of the first kind."""
    return apply("bessel_j0", input, out)


def bessel_j1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """J₁, the Bessel function of the first kind."""
    return apply("bessel_j1", input, out)


def bessel_y0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Y₀, the Bessel function of the second kind. NaN below zero."""
    return apply("bessel_y0", input, out)


def bessel_y1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Y₁, the Bessel function of the second kind. NaN below zero."""
    return apply("bessel_y1", input, out)


def erfcx(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """exp(x²) erfc(x)."""
    return apply("erfcx", input, out)


def i0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """I₀, the modified Bessel function of the first kind."""
    return apply("i0", input, out)


def i0e(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """exp(−|x|) I₀(x)."""
    return apply("i0e", input, out)


def i1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """I₁, the modified Bessel function of the first kind."""
    return apply("i1", input, out)


def i1e(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """exp(−|x|) I₁(x)."""
    return apply("i1e", input, out)


def log_i0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """log I₀(x), which neither overflows for large x nor loses its digits for small x."""
    return apply("log_i0", input, out)


def log_ndtr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of the standard normal distribution function."""
    return apply("log_ndtr", input, out)


def modified_bessel_i0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The same as `i0`."""
    return apply("modified_bessel_i0", input, out)


def modified_bessel_i1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The same as `i1`."""
    return apply("modified_bessel_i1", input, out)


def modified_bessel_k0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """K₀, the modified Bessel function of the second kind. NaN below zero."""
    return apply("modified_bessel_k0", input, out)


def modified_bessel_k1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """K₁, the modified Bessel function of the second kind. NaN below zero."""
    return apply("modified_bessel_k1", input, out)


def ndtri(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse of the standard normal distribution function. NaN outside [0, 1]."""
    return apply("ndtri", input, out)


def scaled_modified_bessel_k0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """exp(x) K₀(x). NaN below zero."""
    return apply("scaled_modified_bessel_k0", input, out)


def scaled_modified_bessel_k1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """exp(x) K₁(x). NaN below zero."""
    return apply("scaled_modified_bessel_k1", input, out)


def spherical_bessel_j0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """sin(x) / x."""
    return apply("spherical_bessel_j0", input, out)
