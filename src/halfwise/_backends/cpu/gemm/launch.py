"""Running a product. Everything that follows from shapes and strides is worked out once, as a plan."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from ...._formats import FLOAT8_DTYPES, HALF_DTYPES
from ...._internals.onednn import is_enabled as is_onednn_enabled
from ...._internals.tensors import empty_on_cpu
from ...operands import address, address_to_write
from ...strides import contiguous_strides, extent
from .. import isa
from ..jit import Launch
from ..pages import ALWAYS_FRESH_BYTES, prefer_huge_pages
from . import route
from .arguments import Geometry, Order, Variant
from .blocked import blocked
from .partition import cut
from .route import Route
from .shapes import Form, Layout, describe
from .skinny import dot_tile, dots, scaled_rows
from .slabs import slabs
from .streamed import streamed


@dataclass(frozen=True, slots=True)
class Plan:
    launch: Launch  # takes the fields of a `Call`
    transposed: bool  # whether it computes outᵀ = Bᵀ Aᵀ, and so takes B first
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # of a new output
    extents: tuple[int, ...]  # in bytes, of A, B, the addend and the output
    is_huge: bool  # the output

    def run(self, a: int, b: int, out: int, addend: int) -> None:
        """A B + addend, on checked addresses."""
        if self.transposed:
            a, b = b, a
        self.launch.run(a, b, out, addend, 0, 0, 1.0, 1.0)


def product(
    form: Form,
    a: torch.Tensor,
    b: torch.Tensor,
    addend: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: str = "none",
    unactivated: torch.Tensor | None = None,
) -> torch.Tensor | None:
    """activation(alpha · a b + beta · addend), of dense CPU tensors. With beta 0 the addend is not read.

    `unactivated`, a new tensor like the output, gets the activation's input.

    None means that nothing was touched and the call is PyTorch's: it is not of one half or float8 dtype, is
    invalid or empty, has an output that overlaps an input, or is faster there.
    """
    dtype = a.dtype
    plan = plan_product(
        form,
        (dtype, a.shape, a.stride()),
        (b.dtype, b.shape, b.stride()),
        None if addend is None else (addend.dtype, addend.shape, addend.stride()),
        None if out is None else (out.dtype, out.shape, out.stride()),
        activation,
        isa.current(),
        torch.get_num_threads(),
        is_onednn_enabled(),
    )
    if plan is None:
        return None
    a_bytes, b_bytes, addend_bytes, out_bytes = plan.extents
    out_at = 0 if out is None else address_to_write(out, out_bytes)
    a_at, b_at = address(a, a_bytes), address(b, b_bytes)
    addend_at = 0 if addend is None or beta == 0 else address(addend, addend_bytes)
    if out is None:
        out = empty_on_cpu(plan.shape, plan.strides, dtype)
        out_at = out.data_ptr()
        if plan.is_huge:
            prefer_huge_pages(out_at, out.nbytes)
    else:
        read = [(a_at, a_bytes), (b_at, b_bytes)]
        # In place is safe: each element of the addend is read just before that element is written.
        if addend_at and not (addend_at == out_at and _same_layout(addend, out)):
            read.append((addend_at, addend_bytes))
        if any(start < out_at + out_bytes and out_at < start + size for start, size in read):
            return None
    if plan.transposed:
        a_at, b_at = b_at, a_at
    unactivated_at = 0 if unactivated is None else unactivated.data_ptr()
    plan.launch.run(a_at, b_at, out_at, addend_at, 0, unactivated_at, alpha, beta)
    return out


def route_of(a: torch.Tensor, b: torch.Tensor) -> Route:
    """Who would compute `a @ b`. The tensors may be on the meta device."""
    first, second = (Layout(x.dtype, tuple(x.shape), x.stride()) for x in (a, b))
    described = describe(Form.MATMUL, first, second, None, None)
    if described is None or a.dtype is not b.dtype:
        return Route.PYTORCH
    return route.choose(described[1], a.dtype, is_onednn_enabled())[0]


def _same_layout(first: Any, second: torch.Tensor) -> bool:
    return first.shape == second.shape and first.stride() == second.stride()


@functools.lru_cache(maxsize=2048)
def plan_product(
    form: Form,
    a: Any,
    b: Any,
    addend: Any,
    out: Any,
    activation: str,
    target: isa.Isa,
    threads: int,
    onednn: bool,
) -> Plan | None:
    """Check, route and schedule a product. Each tensor is given as (dtype, shape, strides), or None."""
    layouts: Any = [given and Layout(given[0], tuple(given[1]), given[2]) for given in (a, b, addend, out)]
    described, dtype = describe(form, *layouts), a[0]
    is_served = dtype in (*HALF_DTYPES, *FLOAT8_DTYPES) and all(x.dtype is dtype for x in layouts if x)
    if described is None or not is_served:
        return None
    shape, geometry = described
    chosen, transposed = route.choose(geometry, dtype, onednn, activated=activation not in ("none", "relu"))
    if chosen is Route.PYTORCH:
        return None
    geometry = geometry.as_computed(transposed)
    variant = Variant(dtype, dtype, dtype, route.a_order(geometry), route.b_order(geometry), activation)
    extents = tuple(0 if x is None else x.dtype.itemsize * extent(x.shape, x.strides) for x in layouts)
    launch = bind(chosen, geometry, variant, target, threads)
    is_huge = math.prod(shape) * dtype.itemsize >= ALWAYS_FRESH_BYTES
    return Plan(launch, transposed, shape, contiguous_strides(shape), extents, is_huge)


def bind(
    chosen: Route,
    g: Geometry,
    variant: Variant,
    target: isa.Isa,
    threads: int,
    built_for: Geometry | None = None,
) -> Launch:
    """A route's kernel, scheduled for `g`. It may be built for more rows, and other columns."""
    rows, columns = (built_for or g).rows, (built_for or g).columns
    partition, schedule = cut(g._replace(rows=rows), chosen, threads, target)
    arguments = (*g, *partition)
    if chosen is Route.BLOCKED:
        return blocked.bind(schedule, arguments, target, variant)
    if chosen is Route.STREAMED:
        return streamed.bind(schedule, arguments, target, variant, partition.task_rows)
    if variant.a_order is Order.ACROSS_DEPTH:  # the skinny kernels treat the two alike
        variant = variant._replace(a_order=Order.STRIDED)
    if chosen is Route.DOTS:
        height, width = dot_tile(rows, columns, target)
        if variant.b in FLOAT8_DTYPES and min(height, width) > 1:
            width -= 1  # widening takes registers too
        return dots.bind(schedule, arguments, target, variant, rows, (height, width))
    return (slabs if chosen is Route.SLABS else scaled_rows).bind(schedule, arguments, target, variant, rows)
