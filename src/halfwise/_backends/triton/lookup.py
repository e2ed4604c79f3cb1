"""Lookups in the CPU's own tables: out = table[bits of x], or out = grad × table[bits of x].

Operands are read once, so they are marked to leave the cache before a table's entries do.
"""

import torch
import triton
import triton.language as tl

from ..strides import lie_alike
from .convert import narrow, rounded_to_odd, widen
from .launch import for_each_block, kernel, launch_over


@triton.jit
def _entries(table: tl.tensor, x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    patterns = tl.load(x, mask, eviction_policy="evict_first").to(tl.uint16, bitcast=True)
    return tl.load(table + patterns.to(tl.int32), mask, eviction_policy="evict_last")


@triton.jit
def _look_up(operands: tl.tuple, offsets: tl.tensor, mask: tl.tensor, OPTION: tl.constexpr) -> None:
    out, table, x = operands
    tl.store(out + offsets, _entries(table, x + offsets, mask), mask)


@triton.jit
def _scale(operands: tl.tuple, offsets: tl.tensor, mask: tl.tensor, OPTION: tl.constexpr) -> None:
    out, table, x, grad = operands
    factors = widen(tl.load(grad + offsets, mask, eviction_policy="evict_first"))
    products = factors.to(tl.float64) * _entries(table, x + offsets, mask)
    tl.store(out + offsets, narrow(rounded_to_odd(products), out.dtype.element_ty), mask)


@kernel
def look_up_values(
    first: tl.int64, elements: tl.int64, out: tl.tensor, table: tl.tensor, x: tl.tensor
) -> None:
    for_each_block(first, elements, _look_up, (out, table, x), None)


@kernel
def scale_by_derivatives(
    first: tl.int64, elements: tl.int64, out: tl.tensor, table: tl.tensor, x: tl.tensor, grad: tl.tensor
) -> None:
    for_each_block(first, elements, _scale, (out, table, x, grad), None)


def values(table: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`table[x]`, into a new, dense `out`. The table has an entry of its dtype for each pattern."""
    return launch_over(look_up_values, out, table, _laid_out_like(out, x))


def scaled_derivatives(
    table: torch.Tensor, grad: torch.Tensor, x: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    """`grad * table[x]`, rounded once. The table is float64; `grad` has the dtype and shape of `x`."""
    return launch_over(scale_by_derivatives, out, table, _laid_out_like(out, x), _laid_out_like(out, grad))


def _laid_out_like(out: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with the strides of `out`. A copy in `out` itself would race with its writers."""
    if lie_alike(out.shape, out.stride(), tensor.stride()):
        return tensor
    return torch.empty_like(out).copy_(tensor)
