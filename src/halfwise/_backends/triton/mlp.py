"""What lies between an MLP's products: an activation, and its backward with the bias gradient.

Activations and their slopes are computed in float32, each with its relative accuracy kept in the tails.
Clamps are written with `where`: `maximum` and `minimum` keep a NaN in the interpreter, but not on a GPU.
"""

import math

import torch
import triton
import triton.language as tl

from ..._sizes import ceil_div
from .. import activation_facts as facts
from .convert import narrow, widen
from .launch import VECTOR_BYTES, for_each_block, kernel, launch, launch_over, program_number

_NORMAL_LIMIT = tl.constexpr(facts.NORMAL_LIMIT)
_FLAT_FROM = tl.constexpr(facts.FLAT_FROM)
_NORMAL_TAIL = tl.constexpr(facts.normal_tail_coefficients())
_NORMAL_TAIL_TERMS = tl.constexpr(len(_NORMAL_TAIL.value))
_DENSITY_AT_ZERO = tl.constexpr(facts.DENSITY_AT_ZERO)

# Below this, 1 − e^(−2x) would cancel, and the series of tanh(x) / x in x² is within 2⁻²⁶.
_TANH_SERIES_LIMIT = tl.constexpr(0.35)
_TANH_SERIES = tl.constexpr((1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925))
_TANH_SERIES_TERMS = tl.constexpr(len(_TANH_SERIES.value))


# Several for each multiprocessor of a large GPU. It is no fact of the device, so no sum depends on that.
_WANTED_PROGRAMS = 1024
# A row of the widest tile is two 128-byte lines. Narrow layers trade columns for rows.
_TILE_COLUMNS = (8, 32, 128)


@triton.jit
def _polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    result = x * COEFFICIENTS[TERMS - 1] + COEFFICIENTS[TERMS - 2]
    for power in tl.static_range(TERMS - 3, -1, -1):
        result = result * x + COEFFICIENTS[power]
    return result


@triton.jit
def _clamped(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))


@triton.jit
def _finite_below(x: tl.tensor) -> tl.tensor:
    """Clamp from below. A sum may have overflowed to −∞ in half, though its activation is zero."""
    return tl.where(x < -_FLAT_FROM, -_FLAT_FROM, x)


@triton.jit
def _sigmoids(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """σ(x) and σ(−x), neither by a subtraction that would cancel."""
    small = tl.exp(-tl.abs(x))
    above_half = 1.0 / (small + 1.0)
    below_half = small * above_half
    return tl.where(x < 0.0, below_half, above_half), tl.where(x < 0.0, above_half, below_half)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    small = tl.exp(tl.abs(x) * -2.0)
    size = (1.0 - small) / (1.0 + small)
    near_zero = x * _polynomial(x * x, _TANH_SERIES, _TANH_SERIES_TERMS)
    return tl.where(tl.abs(x) < _TANH_SERIES_LIMIT, near_zero, tl.where(x < 0.0, -size, size))


@triton.jit
def _normal(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The normal distribution function Φ(x), and its density."""
    size = tl.abs(_clamped(x, _NORMAL_LIMIT))
    gaussian = tl.exp(size * size * -0.5)
    t = 1.0 / (size * 0.25 + 1.0)
    tail = gaussian * (t * _polynomial(t, _NORMAL_TAIL, _NORMAL_TAIL_TERMS))
    return tl.where(x < 0.0, tail, 1.0 - tail), gaussian * _DENSITY_AT_ZERO


@triton.jit
def activated(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        result = tl.where(x < 0.0, 0.0, x)
    elif NAME == "sigmoid":
        result = _sigmoids(x)[0]
    elif NAME == "tanh":
        result = _tanh(x)
    elif NAME == "silu":
        result = _finite_below(x) * _sigmoids(x)[0]
    else:
        tl.static_assert(NAME == "gelu")
        result = _finite_below(x) * _normal(x)[0]
    return result


@triton.jit
def times_slope(grad: tl.tensor, kept: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """grad × the slope. `kept` is the activation's input for gelu and silu, and its output otherwise."""
    if NAME == "relu":
        result = tl.where(kept <= 0.0, 0.0, grad)
    elif NAME == "sigmoid":
        result = grad * (kept * (1.0 - kept))
    elif NAME == "tanh":
        result = grad * ((1.0 - kept) * (1.0 + kept))
    elif NAME == "silu":
        rising, falling = _sigmoids(kept)
        result = grad * (rising * (_clamped(kept, _FLAT_FROM) * falling + 1.0))
    elif NAME == "gelu":
        distribution, density = _normal(kept)
        result = grad * (_clamped(kept, _FLAT_FROM) * density + distribution)
    else:
        tl.static_assert(NAME == "none")
        result = grad
    return result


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
    """out = grad × slope(kept), and sums[band] = Σ out over a band's rows, in one strip of columns."""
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
    """Apply an activation to a contiguous half tensor."""
    return launch_over(apply_activation, torch.empty_like(x), x, NAME=activation)


def activation_backward(grad: torch.Tensor, kept: torch.Tensor, activation: str) -> list[torch.Tensor]:
    """grad × slope, and its sum over rows, for like half tensors that are not empty."""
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
    """The tensor, contiguous and aligned. At another alignment Triton would sum in another order."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor
