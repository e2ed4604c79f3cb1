"""Running a regroup. What follows from the plan, dtypes, shapes and strides is worked out once."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ...._formats import FLOAT32_AND_HALF
from ...._regroup_plan.plan import CACHE_SIZE, Plan
from ...._sizes import ceil_div
from ...tables import lend
from ..launch import VECTOR_BYTES, launch
from . import operands
from .kernel import regroup_pieces
from .pieces import MAX_PIECES, Pieces, pieces_of

_FLOATS = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}

# Accesses in a tile: four in flight for each of NVIDIA's 128 threads, and two for each of AMD's 256.
_TILE_ACCESSES = 512
# A thread uses what it has read of a piece for this many rows.
_FEWEST_ROWS = 4
# The widest piece, where a row's elements are neighbours, and the widest tile, where a column's are.
_WIDEST_PIECE = 256
_WIDEST_TALL_TILE = 16

Layout = tuple[torch.dtype, torch.Size, tuple[int, ...]]


class _Geometry(NamedTuple):
    pieces: Pieces
    rows: int
    fields: tuple[tuple[int, int, int], ...]  # of each operand, after its address
    divisor: int  # of whatever must be a multiple of a vector, addresses aside, in parts
    part_bytes: tuple[int, ...]  # of each operand
    constants: dict[str, Any]


def regroup(
    values: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], plan: Plan, key_dim: int
) -> bool:
    """Fill new, contiguous `outputs` of one dtype. The shapes of all these tensors fit the plan.

    False means that nothing was written, because this kernel does not convert or add these dtypes.
    """
    if not any(output.numel() for output in outputs):
        return True
    layouts = tuple([(value.dtype, value.shape, value.stride()) for value in values])
    geometry = _geometry(plan, layouts, outputs[0].dtype, key_dim, outputs[0].device)
    if geometry is None:
        return False
    addresses = [tensor.data_ptr() for tensor in (*values, *outputs)]
    sized = list(zip(addresses, geometry.part_bytes, strict=True))
    if any(address % size for address, size in sized):  # as a foreign buffer may be; a GPU would fault
        return False
    vector = math.gcd(geometry.divisor, *[address // size for address, size in sized])
    rows, pieces = _tile(geometry, vector)
    strips = ceil_div(geometry.pieces.number, pieces)
    fields = [item for at, rest in zip(addresses, geometry.fields, strict=True) for item in (at, *rest)]
    launch(
        regroup_pieces,
        ceil_div(geometry.rows, rows) * strips,
        outputs[0],
        *(lend(geometry.pieces.table), operands.as_argument(fields, outputs[0]), geometry.rows, strips),
        **geometry.constants,
        VECTOR=vector,
        ROWS=rows,
        PIECES=pieces,
    )
    return True


@functools.lru_cache(maxsize=CACHE_SIZE)
def _geometry(
    plan: Plan, layouts: tuple[Layout, ...], dtype: torch.dtype, key_dim: int, device: torch.device
) -> _Geometry | None:
    dtypes = sorted({layout[0] for layout in layouts}, key=str)
    parts = 1
    if dtypes == [dtype] and not plan.has_sums:
        parts = ceil_div(dtype.itemsize, max(_WORDS))
        target = _WORDS[dtype.itemsize // parts]
        sources = [target]
    elif {dtype, *dtypes} == {torch.float64} or FLOAT32_AND_HALF.issuperset([dtype, *dtypes]):
        target, sources = _FLOATS[dtype], [_FLOATS[given] for given in dtypes]
    else:
        return None

    rows = layouts[0][1][1 - key_dim]
    # An input with no columns is never read, so its strides must not count.
    fields = [
        (strides[1 - key_dim], strides[key_dim], dtypes.index(given)) if shape[key_dim] else (0, 0, 0)
        for given, shape, strides in layouts
    ]
    read = [field for field, width in zip(fields, plan.input_widths, strict=True) if width]
    written = [(width, 1, 0) if key_dim else (1, rows, 0) for width in plan.output_widths]
    axes = _neighbouring_axis(read, key_dim, parts), _neighbouring_axis(written, key_dim, parts)
    tall = axes != ("columns", "columns")
    pieces = pieces_of(plan, _WIDEST_TALL_TILE if tall else _WIDEST_PIECE, device)

    operand_dtypes = [layout[0] for layout in layouts] + [dtype] * len(written)
    part_bytes = tuple(given.itemsize // parts for given in operand_dtypes)
    divisor = VECTOR_BYTES // min(part_bytes)
    for axis, group in zip(axes, (read, written), strict=True):
        if axis == "columns":
            elements = math.gcd(pieces.divisor, pieces.width, *[field[0] for field in group])
            divisor = math.gcd(divisor, elements * parts)
        elif axis == "rows":
            divisor = math.gcd(divisor, rows, *[field[1] for field in group])
    constants = {
        # By name: for its compile hooks Triton writes constants as JSON, and fails on a tuple of dtypes.
        "SOURCES": tuple(source.name for source in sources),
        "TARGET": target,
        "SUMS": plan.has_sums,
        "READ_ALONG": axes[0],
        "WRITE_ALONG": axes[1],
        "PARTS": parts,
        "WIDTH": pieces.width,
    }
    return _Geometry(pieces, rows, (*fields, *written), divisor if axes[0] else 1, part_bytes, constants)


def _neighbouring_axis(fields: Sequence[tuple[int, int, int]], key_dim: int, parts: int) -> str | None:
    """The axis on which all these operands have stride 1. If both are such, it is the outputs'."""
    columns = all(field[1] == 1 for field in fields)
    rows = parts == 1 and all(field[0] == 1 for field in fields)
    return "rows" if rows and not (columns and key_dim) else "columns" if columns else None


def _tile(geometry: _Geometry, vector: int) -> tuple[int, int]:
    """A tile's rows and pieces. They do not depend on the batch size, which may then change freely."""
    constants, pieces = geometry.constants, geometry.pieces
    # float32 beside half takes two accesses for a vector.
    per_access = min(vector, VECTOR_BYTES // max(geometry.part_bytes))
    elements = _TILE_ACCESSES * max(per_access, 2) // constants["PARTS"]
    flat = constants["READ_ALONG"] == constants["WRITE_ALONG"] == "columns"
    widest = elements // _FEWEST_ROWS if flat else _WIDEST_TALL_TILE
    count = min(MAX_PIECES, max(1, widest // pieces.width), 1 << (pieces.number - 1).bit_length())
    return elements // (count * pieces.width), count
