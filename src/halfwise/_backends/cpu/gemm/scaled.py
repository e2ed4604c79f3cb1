"""A product whose operands have dtypes of their own, such as 8-bit weights, and whose sums are scaled."""

import functools
from typing import Any

import torch

from ...._internals.tensors import empty_on_cpu
from ...operands import address
from ...strides import contiguous_strides, extent
from .. import isa
from ..pages import ALWAYS_FRESH_BYTES, prefer_huge_pages
from . import route
from .arguments import Variant
from .launch import Plan, bind
from .shapes import Form, Layout, describe


def scaled_product(
    form: Form,
    a: torch.Tensor,
    b: torch.Tensor,
    scale: torch.Tensor | None,
    addend: torch.Tensor | None,
    dtype: torch.dtype,
    activation: str = "none",
) -> torch.Tensor | None:
    """activation(scale · a b + addend), in `dtype`, which is the addend's too. None if invalid or empty.

    The tensors are dense, on the CPU, and each of a storage type. The scale broadcasts as the addend does.
    """
    tensors = a, b, addend, scale
    layouts = [None if x is None else (x.dtype, x.shape, x.stride()) for x in tensors]
    plan = _plan(form, dtype, activation, isa.current(), torch.get_num_threads(), *layouts)
    if plan is None:
        return None
    a_at, b_at, *others = [
        0 if x is None else address(x, size) for x, size in zip(tensors, plan.extents, strict=True)
    ]
    out = empty_on_cpu(plan.shape, plan.strides, dtype)
    if plan.is_huge:
        prefer_huge_pages(out.data_ptr(), out.nbytes)
    if plan.transposed:
        a_at, b_at = b_at, a_at
    plan.launch.run(a_at, b_at, out.data_ptr(), *others, 0, 1.0, 1.0)
    return out


@functools.lru_cache(maxsize=2048)
def _plan(
    form: Form, dtype: torch.dtype, activation: str, target: isa.Isa, threads: int, *given: Any
) -> Plan | None:
    """Its extents are those of A, B, the addend and the scale. PyTorch has no kernel to leave it to."""
    layouts: Any = [x and Layout(x[0], tuple(x[1]), x[2]) for x in given]
    a, b, addend, scale = layouts
    if (described := describe(form, a, b, addend, None, scale)) is None:
        return None
    shape, g = described
    transposed = route.should_transpose(g)
    g, (a, b) = g.as_computed(transposed), (b, a) if transposed else (a, b)
    variant = Variant(
        a.dtype, b.dtype, dtype, route.a_order(g), route.b_order(g), activation, scale and scale.dtype
    )
    extents = tuple(0 if x is None else x.dtype.itemsize * extent(x.shape, x.strides) for x in layouts)
    strides = contiguous_strides(shape)
    is_huge = extent(shape, strides) * dtype.itemsize >= ALWAYS_FRESH_BYTES
    return Plan(
        bind(route.own_route(g), g, variant, target, threads), transposed, shape, strides, extents, is_huge
    )
