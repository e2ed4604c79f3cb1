"""Who computes a product. It follows from CPU features, shape and layout, and never from a timing."""

import enum

import torch

from ...._formats import HALF_DTYPES
from .. import isa
from ..native import Work, is_tuned
from . import slabs
from .arguments import Geometry, Order
from .skinny import MAX_ROWS

# From here on, reading B is what a product of a few rows spends its time on.
_LARGE_SIDE = 128


class Route(enum.Enum):
    PYTORCH = "PyTorch"
    BLOCKED = "halfwise, blocked"
    DOTS = "halfwise, dots"
    SCALED_ROWS = "halfwise, scaled rows"
    SLABS = "halfwise, slabs"
    STREAMED = "halfwise, streamed"


def a_order(g: Geometry) -> Order:
    return _order(g.depth, g.a_depth, g.rows, g.a_row)


def b_order(g: Geometry) -> Order:
    return _order(g.depth, g.b_depth, g.columns, g.b_column)


def _order(depth: int, depth_stride: int, lines: int, line_stride: int) -> Order:
    if depth_stride == 1 and depth > 1:
        return Order.ALONG_DEPTH
    if line_stride == 1 or lines == 1:
        return Order.ACROSS_DEPTH
    return Order.ALONG_DEPTH if depth == 1 else Order.STRIDED


def should_transpose(g: Geometry) -> bool:
    """Whether to compute outᵀ = Bᵀ Aᵀ: to make the few lines rows, or else to write along memory."""
    if min(g.rows, g.columns) > MAX_ROWS:
        return g.out_row == 1 and g.out_column != 1
    if max(g.rows, g.columns) <= MAX_ROWS and (a_order(g) is Order.ALONG_DEPTH) != (
        b_order(g) is Order.ALONG_DEPTH
    ):
        return a_order(g) is Order.ALONG_DEPTH  # so few columns fill no vector, but K does
    return g.columns < g.rows


def choose(g: Geometry, dtype: torch.dtype, onednn: bool, activated: bool = False) -> tuple[Route, bool]:
    """The route, and whether it computes the transposed product. `onednn` is PyTorch's flag."""
    transposed = should_transpose(g)
    g = g.transposed() if transposed else g
    if dtype not in HALF_DTYPES:  # PyTorch has only scalar loops for float8
        return own_route(g), transposed
    if onednn and suits_onednn(g, dtype, activated):
        return Route.PYTORCH, False
    # PyTorch's plain kernels would round before an activation.
    if not activated and _suits_plain_loops(g):
        return Route.PYTORCH, False
    return own_route(g), transposed


def suits_onednn(g: Geometry, dtype: torch.dtype, activated: bool) -> bool:
    """Whether this CPU's half instructions win. Any few lines are the product's rows."""
    # They do unless the time is that of reading B: a few rows, on a matrix of some size.
    few_rows = 4 if is_tuned(Work.SKINNY_PRODUCT, dtype) else MAX_ROWS
    reading_bound = (
        own_route(g) is not Route.BLOCKED and g.rows <= few_rows and min(g.depth, g.columns) >= _LARGE_SIDE
    )
    # Nor do they repay oneDNN's cost of a call on a small product.
    small = g.batches * g.rows * g.columns * g.depth <= 1 << 16
    return is_tuned(Work.ACTIVATED_PRODUCT if activated else Work.PRODUCT, dtype) and not (
        reading_bound or small
    )


def _suits_plain_loops(g: Geometry) -> bool:
    # Many tiny matrices: PyTorch's scalar loop has finished one before a vector kernel has set up.
    if g.batches >= 256 and g.rows * g.columns * g.depth < 100:
        return True
    # A few long dot products: each value is used too little to repay widening it first.
    along_depth = a_order(g) is b_order(g) is Order.ALONG_DEPTH
    return along_depth and g.batches == 1 and g.rows * g.columns <= 16 and g.depth >= 1 << 14


def own_route(g: Geometry) -> Route:
    if g.rows <= MAX_ROWS:
        order = b_order(g)
        if order is Order.ALONG_DEPTH and g.depth >= 32:
            return Route.DOTS
        if order is Order.ACROSS_DEPTH:
            return Route.SLABS if slabs.suits(g) else Route.SCALED_ROWS
    elif b_order(g) is Order.ALONG_DEPTH and min(g.depth, g.columns) >= _LARGE_SIDE:
        if g.rows <= isa.current().dot_rows:
            return Route.DOTS
        if g.rows in isa.current().streamed_rows:
            return Route.STREAMED
    return Route.BLOCKED
