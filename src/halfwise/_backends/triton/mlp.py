"""What lies between an MLP's products: an activation, and its backward with the bias gradient."""

import math

import torch
import triton
import triton.language as tl

from ..._sizes import ceil_div
from .activations import activated, times_slope
from .convert import narrow, widen
from .elementwise import for_each_block, launch_over
from .launch import VECTOR_BYTES, kernel, launch, program_number

# Several for each multiprocessor of a large GPU. It is no fact of the device, so no sum depends on that.
_WANTED_PROGRAMS = 1024
# A row of the widest tile is two 128-byte lines. Narrow layers trade columns for rows.
_TILE_COLUMNS = (8, 32, 128)


@triton.jit
def _activate(operands: tl.tuple, offsets: tl.tensor, mask: tl.tensor, NAME: tl.constexpr) -> None:
    out, x = operands
    result = activated(widen(tl.load(x + offsets, mask)), NAME)
    tl.store(out + offsets, narrow(result, out.dtype.element_ty), mask)


@kernel
def apply_activation(
    first: tl.int64, elements: tl.int64, out: tl.tensor, x: tl.tensor, NAME: tl.constexpr
) -> None:
    for_each_block(first, elements, _activate, (out, x), NAME)


@kernel
def slope_and_sum(
    first: tl.int64,
    out: tl.tensor,
    sums: tl.tensor,  # a row of float32 for each band
    grad: tl.tensor,
    kept: tl.tensor,
    rows: tl.int64,
    vectors: tl.int64,  # in a row
    band_rows: tl.int64,  # whole tiles
    NAME: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program goes down one band of rows, in one strip of columns."""
    columns = vectors.to(tl.int64) * VECTOR
    strips = (columns + COLUMNS - 1) // COLUMNS
    program = program_number(first)
    band = program // strips
    column = (program - band * strips) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for step in range(0, tl.minimum(band_rows, rows - band * band_rows), ROWS):
        row = band * band_rows + step + tl.arange(0, ROWS)
        offsets = row[:, None] * columns + column[None, :]
        mask = (row < rows)[:, None] & (column < columns)[None, :]
        result = times_slope(widen(tl.load(grad + offsets, mask)), widen(tl.load(kept + offsets, mask)), NAME)
        tl.store(out + offsets, narrow(result, out.dtype.element_ty), mask)
        total += tl.where(mask, result, 0.0)
    tl.store(sums + band * columns + column, tl.sum(total, 0), column < columns)


def activate(x: torch.Tensor, activation: str) -> torch.Tensor:
    """Of a contiguous half tensor."""
    return launch_over(apply_activation, torch.empty_like(x), x, NAME=activation)


def activation_backward(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    """Of checked half tensors of one shape and dtype, not empty. A sum's order follows from the shape."""
    columns = grad.shape[-1]
    rows = grad.numel() // columns
    vector = math.gcd(columns, VECTOR_BYTES // grad.itemsize)
    tile_columns = next((width for width in _TILE_COLUMNS if width >= columns), _TILE_COLUMNS[-1])
    # At least one access for each of AMD's 256 threads.
    tile_rows = 256 * max(vector, 4) // tile_columns
    strips = ceil_div(columns, tile_columns)
    band_rows = ceil_div(rows, tile_rows * ceil_div(_WANTED_PROGRAMS, strips)) * tile_rows
    bands = ceil_div(rows, band_rows)
    out, sums = grad.new_empty(grad.shape), grad.new_empty(bands, columns, dtype=torch.float32)
    launch(
        slope_and_sum,
        bands * strips,
        out,
        *(out, sums, _aligned(grad), _aligned(kept), rows, columns // vector, band_rows),
        NAME=activation,
        VECTOR=vector,
        ROWS=tile_rows,
        COLUMNS=tile_columns,
    )
    return [out, sums.sum(0).to(grad.dtype)]


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """At another alignment, Triton would deal elements to threads differently, and sum in another order."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor
