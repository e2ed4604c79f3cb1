"""The regroup kernel. A program writes one tile of `[ROWS, PIECES, WIDTH]` elements.

`ALONG` names the axis on which tensors' elements are neighbours, "rows" or "columns", or is None. On it,
every address, stride and bound is a multiple of `VECTOR` elements. The compiler cannot know that of numbers
that it loads, so `_multiple` tells it, and only then are accesses wide.
"""

import triton
import triton.language as tl

from ..convert import narrow, widen
from ..launch import kernel, program_number
from . import pieces
from .operands import ADDRESS, COLUMN_STRIDE, KIND, ROW_STRIDE, field_of

_LENGTH = tl.constexpr(pieces.LENGTH)
_OUTPUT = tl.constexpr(pieces.OUTPUT)
_COLUMN = tl.constexpr(pieces.COLUMN)
_SHIFT = tl.constexpr(pieces.SHIFT)
_TERM_COUNT = tl.constexpr(pieces.TERM_COUNT)
_MORE_TERMS = tl.constexpr(pieces.MORE_TERMS)
_FIRST_TERM = tl.constexpr(pieces.FIRST_TERM)
_FIELDS = tl.constexpr(pieces.FIELDS)
_TERM_FIELDS = tl.constexpr(pieces.TERM_FIELDS)


@triton.jit
def _multiple(x: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """Unlike a hint, this arithmetic is also done by the interpreter, where a false claim fails a test."""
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
    """To the tile in each piece's `operand`, from its column `start`. An element is `PARTS` of `TYPE`."""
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
    piece = table + ((program - band * strips) * PIECES + tl.arange(0, PIECES))[None, :, None] * _FIELDS
    row = (band * ROWS + tl.arange(0, ROWS))[:, None, None]
    lane = tl.arange(0, WIDTH * PARTS)[None, None, :]
    length = tl.load(piece + _LENGTH).to(tl.int32) * PARTS
    if READ_ALONG == "rows" or WRITE_ALONG == "rows":
        rows = _multiple(rows, VECTOR)
    if READ_ALONG == "columns" or WRITE_ALONG == "columns":
        length = _multiple(length, VECTOR)
    mask = (row < rows) & (lane < length)

    count, shift = tl.load(piece + _TERM_COUNT), tl.load(piece + _SHIFT)
    term = piece + _FIRST_TERM
    total = _term(operands, term, count > 0, shift, row, lane, mask, SOURCES, READ_ALONG, VECTOR, PARTS)
    if SUMS:
        term = table + tl.load(piece + _MORE_TERMS)
        for number in range(1, tl.max(count)):
            present = count > number
            addend = _term(
                operands, term, present, shift, row, lane, mask, SOURCES, READ_ALONG, VECTOR, PARTS
            )
            total = tl.where(present, total + addend, total)  # adding 0 would lose the sign of −0
            term += _TERM_FIELDS

    output, column = tl.load(piece + _OUTPUT), tl.load(piece + _COLUMN)
    pointers = _pointers(operands, output, column, row, lane, TARGET, WRITE_ALONG, VECTOR, PARTS)
    tl.store(pointers, narrow(total, TARGET), mask)
