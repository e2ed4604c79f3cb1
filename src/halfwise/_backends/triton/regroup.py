"""Regroup in one launch: output[row, column] = Σ input[row, column + shift], over a run's terms.

Every output element is written by one thread, which gathers its terms. Runs are cut into pieces of at most
one width, and a program writes one tile of `[ROWS, PIECES, WIDTH]` elements. So its stores are long stretches
of a row even where the keys are narrow. The tensors' addresses and strides travel as the launch's own
arguments, which needs no copy from the host, and which a CUDA graph captures by value.

`ALONG` names the axis on which tensors' elements are neighbours, "rows" or "columns", or is None. On it,
every address, stride and bound is a multiple of `VECTOR` elements. The compiler cannot know that of numbers
that it loads, so `_multiple` tells it, and only then are accesses wide.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ..._formats import FLOAT32_AND_HALF
from ..._regroup_plan import CACHE_SIZE, Plan
from ..._sizes import ceil_div
from ..tables import lend, upload
from .convert import narrow, widen
from .launch import VECTOR_BYTES, kernel, launch, program_number

# A piece. Outputs are numbered after the inputs. A term is an input and the column where its run begins:
# the first is held here, and `MORE_TERMS` is where the others begin in the same table.
LENGTH, OUTPUT, COLUMN, SHIFT, TERM_COUNT, MORE_TERMS, FIRST_TERM = map(tl.constexpr, range(7))
PIECE_FIELDS, TERM_FIELDS = map(tl.constexpr, (8, 2))

# Of one program. The table is filled up to a multiple of this with pieces of no length.
MAX_PIECES = 32
# Threads for each element, counting those that idle in the last piece of a run.
_MAX_WASTE = 1.25


# An operand. Rows are the batch and columns the keys. `KIND` is its dtype's place among the inputs' dtypes.
ADDRESS, ROW_STRIDE, COLUMN_STRIDE, KIND, OPERAND_FIELDS = map(tl.constexpr, range(5))

# A thread finds an operand by comparing with each. Beyond this many, they are looked up in memory.
_MAX_INLINE = 32
_MIN_INLINE = 4
# Triton types and specialises each integer in a tuple by its value. These bits make them all alike.
_MARK = (1 << 62) | 1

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


class Pieces(NamedTuple):
    table: torch.Tensor
    number: int
    width: int  # a power of two
    divisor: int  # of every length and column


@functools.lru_cache(maxsize=CACHE_SIZE)
def pieces_of(plan: Plan, widest: int, device: torch.device) -> Pieces:
    """Cut a plan that is not empty into pieces. They hold no address or stride, so one upload serves."""
    runs: list[tuple[int, ...]] = []
    terms: list[int] = []
    divisor = 0
    for output, output_runs in enumerate(plan.outputs, len(plan.input_widths)):
        column = 0
        for length, sources in output_runs:
            first, *others = sources or [(0, 0)]
            runs.append((length, output, column, 0, len(sources), len(terms), *first))
            terms += (item for term in others for item in term)
            divisor = math.gcd(divisor, length, *(offset for _, offset in sources))
            column += length
    by_run = np.array(runs, dtype=np.int64)
    lengths, width = by_run[:, LENGTH.value], widest
    while (-(-lengths // width)).sum() * width > _MAX_WASTE * lengths.sum():
        width //= 2

    counts = -(-lengths // width)
    pieces = by_run.repeat(counts, axis=0)
    shifts = (np.arange(len(pieces)) - (counts.cumsum() - counts).repeat(counts)) * width
    pieces[:, LENGTH.value] = np.minimum(pieces[:, LENGTH.value] - shifts, width)
    pieces[:, COLUMN.value] += shifts
    pieces[:, SHIFT.value] = shifts
    padded = np.pad(pieces, ((0, -len(pieces) % MAX_PIECES), (0, 0)))
    padded[:, MORE_TERMS.value] += padded.size
    table = torch.from_numpy(np.concatenate([padded.ravel(), np.array(terms, dtype=np.int64)]))
    return Pieces(upload(table, device), len(pieces), width, divisor)


def _operands_argument(fields: Sequence[int], on: torch.Tensor) -> tuple[int, ...] | torch.Tensor:
    """The operands' fields, end to end, as a tuple. If there are too many, they are written to a table."""
    words = [_MARK | field << 1 for field in fields]
    most = _MAX_INLINE * OPERAND_FIELDS.value
    if len(words) <= most:
        return _filled(words, max(_MIN_INLINE * OPERAND_FIELDS.value, 1 << (len(words) - 1).bit_length()))
    table = on.new_empty(len(words) + -len(words) % most, dtype=torch.int64)
    for start in range(0, len(words), most):
        launch(write_words, 1, on, table[start:], _filled(words[start : start + most], most))
    return table


def _filled(words: list[int], length: int) -> tuple[int, ...]:
    return (*words, *[_MARK] * (length - len(words)))


@kernel
def write_words(first: tl.int64, table: tl.tensor, words: tl.tuple) -> None:
    for place in tl.static_range(len(words)):
        tl.store(table + place, words[place])


@triton.jit
def field_of(operands: tl.tuple | tl.tensor, number: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    if isinstance(operands, tl.tensor):
        word = tl.load(operands + number * OPERAND_FIELDS + FIELD)
    else:
        word = tl.full(number.shape, 0, tl.int64)
        for candidate in tl.static_range(len(operands) // OPERAND_FIELDS):
            word = tl.where(number == candidate, operands[candidate * OPERAND_FIELDS + FIELD], word)
    return (word << 2) >> 3


@triton.jit
def _multiple(x: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """Tell the compiler that `x` is a multiple of `OF`. Unlike a false hint, a false claim fails a test."""
    return (x >> (OF.bit_length() - 1)) * OF


@triton.jit
def _pointers(
    operands: tl.tuple,
    operand: tl.tensor,
    start: tl.tensor,
    row: tl.tensor,
    lane: tl.tensor,
    TYPE: tl.constexpr,
    ALONG: tl.constexpr,
    VECTOR: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """The tile's addresses in each piece's `operand`, from column `start`. An element is `PARTS` `TYPE`s."""
    if ALONG == "columns":
        row_stride = _multiple(field_of(operands, operand, ROW_STRIDE) * PARTS, VECTOR)
        offsets = row * row_stride + _multiple(start * PARTS, VECTOR) + lane
    elif ALONG == "rows":
        offsets = (start + lane) * _multiple(field_of(operands, operand, COLUMN_STRIDE), VECTOR) + row
    else:
        across = (start + lane // PARTS) * field_of(operands, operand, COLUMN_STRIDE)
        offsets = (row * field_of(operands, operand, ROW_STRIDE) + across) * PARTS + lane % PARTS
    address = field_of(operands, operand, ADDRESS)
    BYTES: tl.constexpr = (1 if ALONG is None else VECTOR) * TYPE.primitive_bitwidth // 8
    base = _multiple(address, BYTES).to(tl.pointer_type(TYPE))
    # What the compiler knows of an integer is lost when that becomes a pointer.
    return tl.multiple_of(base, (BYTES, BYTES, BYTES)) + offsets


@triton.jit
def _term(
    operands: tl.tuple,
    term: tl.tensor,
    present: tl.tensor,
    shift: tl.tensor,
    row: tl.tensor,
    lane: tl.tensor,
    mask: tl.tensor,
    SOURCES: tl.constexpr,
    ALONG: tl.constexpr,
    VECTOR: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """One term of each piece, widened. It is zero where a piece has no such term."""
    source = tl.load(term, present, other=0)
    start = tl.load(term + 1, present, other=0) + shift
    for kind in tl.static_range(len(SOURCES)):
        wanted = mask & present
        if len(SOURCES) > 1:
            wanted &= field_of(operands, source, KIND) == kind
        pointers = _pointers(
            operands, source, start, row, lane, tl.dtype(SOURCES[kind]), ALONG, VECTOR, PARTS
        )
        loaded = widen(tl.load(pointers, wanted, other=0))
        if kind == 0:  # noqa: SIM108 (`result` does not exist yet)
            result = loaded
        else:
            result = tl.where(wanted, loaded, result)
    return result


@kernel
def regroup_pieces(
    first: tl.int64,
    table: tl.tensor,
    operands: tl.tuple,
    rows: tl.int64,
    strips: tl.int64,  # tiles across all the outputs
    SOURCES: tl.constexpr,  # the names of the inputs' types; an integer type's if bits are only moved
    TARGET: tl.constexpr,
    SUMS: tl.constexpr,
    READ_ALONG: tl.constexpr,
    WRITE_ALONG: tl.constexpr,
    VECTOR: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program = program_number(first)
    band = program // strips
    piece = table + ((program - band * strips) * PIECES + tl.arange(0, PIECES))[None, :, None] * PIECE_FIELDS
    row = (band * ROWS + tl.arange(0, ROWS))[:, None, None]
    lane = tl.arange(0, WIDTH * PARTS)[None, None, :]
    length = tl.load(piece + LENGTH).to(tl.int32) * PARTS
    if READ_ALONG == "rows" or WRITE_ALONG == "rows":
        rows = _multiple(rows, VECTOR)
    if READ_ALONG == "columns" or WRITE_ALONG == "columns":
        length = _multiple(length, VECTOR)
    mask = (row < rows) & (lane < length)

    count, shift = tl.load(piece + TERM_COUNT), tl.load(piece + SHIFT)
    term = piece + FIRST_TERM
    total = _term(operands, term, count > 0, shift, row, lane, mask, SOURCES, READ_ALONG, VECTOR, PARTS)
    if SUMS:
        term = table + tl.load(piece + MORE_TERMS)
        for number in range(1, tl.max(count)):
            present = count > number
            addend = _term(
                operands, term, present, shift, row, lane, mask, SOURCES, READ_ALONG, VECTOR, PARTS
            )
            total = tl.where(present, total + addend, total)  # adding 0 would lose the sign of −0
            term += TERM_FIELDS

    output, column = tl.load(piece + OUTPUT), tl.load(piece + COLUMN)
    pointers = _pointers(operands, output, column, row, lane, TARGET, WRITE_ALONG, VECTOR, PARTS)
    tl.store(pointers, narrow(total, TARGET), mask)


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
        *(lend(geometry.pieces.table), _operands_argument(fields, outputs[0]), geometry.rows, strips),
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
    """Work out, once, what follows from the plan, dtypes, shapes and strides. None declines the call."""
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
