"""Each function's formula, under the name by which the operators know it."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from .._backends.tabulated import Definition
from ._airy import airy_ai
from ._bessel_i import bessel_i, log_i0, scaled_bessel_i
from ._bessel_jy import bessel_j, bessel_y, spherical_bessel_j0
from ._bessel_k import bessel_k, scaled_bessel_k
from ._normal import erfcx, log_ndtr, ndtri

# Each takes the order of a derivative, from 0 to 2, and a float64 vector.
_FORMULAS: dict[str, Callable[[int, Tensor], Tensor]] = {
    "airy_ai": airy_ai,
    "bessel_j0": partial(bessel_j, 0),
    "bessel_j1": partial(bessel_j, 1),
    "bessel_y0": partial(bessel_y, 0),
    "bessel_y1": partial(bessel_y, 1),
    "erfcx": erfcx,
    "i0": partial(bessel_i, 0),
    "i0e": partial(scaled_bessel_i, 0),
    "i1": partial(bessel_i, 1),
    "i1e": partial(scaled_bessel_i, 1),
    "log_i0": log_i0,
    "log_ndtr": log_ndtr,
    "modified_bessel_i0": partial(bessel_i, 0),
    "modified_bessel_i1": partial(bessel_i, 1),
    "modified_bessel_k0": partial(bessel_k, 0),
    "modified_bessel_k1": partial(bessel_k, 1),
    "ndtri": ndtri,
    "scaled_modified_bessel_k0": partial(scaled_bessel_k, 0),
    "scaled_modified_bessel_k1": partial(scaled_bessel_k, 1),
    "spherical_bessel_j0": spherical_bessel_j0,
}

DEFINITIONS = {
    name: Definition(name, *(partial(formula, order) for order in range(3)))
    for name, formula in _FORMULAS.items()
}
