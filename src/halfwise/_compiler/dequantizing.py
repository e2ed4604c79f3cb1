"""Recognising a formula that only casts and scales stored 8-bit values, so that a product can read those."""

from collections.abc import Collection

import torch

from .._formats import BYTE_DTYPES, FLOAT32_AND_HALF
from .formulas import Formula, apply


def dequantized(
    x: Formula, dtypes: Collection[torch.dtype] = BYTE_DTYPES
) -> tuple[Formula, Formula | None] | None:
    """The stored values of one of `dtypes`, and any scale, of which `x` is the product but for rounding.

    The scale does not change along both of the last two dimensions.
    """
    if not x.dtype.is_floating_point or not any(
        at.buffer and at.buffer.layout.dtype in dtypes for at in x.accesses
    ):
        return None
    dims, matrix = x.dims_of_terms(), set(range(len(x.shape))[-2:])
    place, scale = len(x.terms) - 1, None
    while (term := x.terms[place]).op != "load":
        if term.op == "cast" and term.detail in FLOAT32_AND_HALF:
            (place,) = term.operands
        elif term.op in ("mul", "div"):
            place, other = term.operands
            if term.op == "mul" and len(dims[other]) > len(dims[place]):
                place, other = other, place
            factor = x.part(other, torch.float32)
            factor = factor if term.op == "mul" else apply("div", 1.0, factor)
            scale = factor if scale is None else scale * factor
        else:
            return None
    dtype = term.detail.buffer.layout.dtype
    if term.operands or dtype not in dtypes:
        return None
    if scale and (scale.reduces or (len(matrix) == 2 and matrix <= scale.dims_of_terms()[-1])):
        return None
    return x.part(place, dtype), scale


def without_repeats(x: Formula) -> Formula:
    """With size 1 in each dimension along which it does not change."""
    dims = x.dims_of_terms()[-1]
    return x.picked(
        tuple(size if dim in dims else 1 for dim, size in enumerate(x.shape)), range(len(x.shape))
    )
