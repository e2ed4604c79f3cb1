"""From tensors' shapes and strides to a product's geometry. Whatever is not plainly valid gets None."""

import enum
from typing import NamedTuple

import torch

from ...strides import Sizes, contiguous_strides, may_overlap_itself
from .arguments import Geometry


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: Sizes
    strides: Sizes


class Form(enum.IntEnum):
    """The operator whose rules the shapes follow."""

    MM = enum.auto()
    BMM = enum.auto()
    MV = enum.auto()
    MATMUL = enum.auto()  # at most two batch dimensions, unless they merge into the rows
    LINEAR = enum.auto()  # MATMUL with a transposed matrix as B


_RANKS = {Form.MM: (2, 2), Form.BMM: (3, 3), Form.MV: (2, 1)}

# One dimension of the output: its size, and its strides in A, B, the output, the addend and the scale.
_Axis = tuple[int, int, int, int, int, int]
_UNIT: _Axis = (1, 0, 0, 0, 0, 0)


def describe(
    form: Form, a: Layout, b: Layout, addend: Layout | None, out: Layout | None, scale: Layout | None = None
) -> tuple[Sizes, Geometry] | None:
    """The output's shape and the geometry. Without `out`, the output is contiguous."""
    ranks = len(a.shape), len(b.shape)
    if 0 in ranks or ranks != _RANKS.get(form, ranks) or 0 in a.shape or 0 in b.shape:
        return None
    if form is Form.BMM and a.shape[0] != b.shape[0]:
        return None
    if form is Form.LINEAR:
        if ranks[1] != 2:
            return None
        b = Layout(b.dtype, b.shape[::-1], b.strides[::-1])
    has_rows, has_columns = ranks[0] > 1, ranks[1] > 1
    b_depth = -2 if has_columns else -1
    if a.shape[-1] != b.shape[b_depth]:
        return None

    batch = _broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if has_columns else ()))
    a_batch = _broadcast_strides(a.shape[:-2], a.strides[:-2], batch)
    b_batch = _broadcast_strides(b.shape[:-2], b.strides[:-2], batch)
    added, scaled = (
        (0,) * len(shape) if x is None else _broadcast_strides(x.shape, x.strides, shape)
        for x in (addend, scale)
    )
    if a_batch is None or b_batch is None or added is None or scaled is None:
        return None
    if out is not None and (out.shape != shape or may_overlap_itself(shape, out.strides)):
        return None

    a_strides = (*a_batch, *a.strides[-2:-1], *(0,) * has_columns)
    b_strides = (*b_batch, *(0,) * has_rows, *(b.strides[-1:] if has_columns else ()))
    out_strides = contiguous_strides(shape) if out is None else out.strides
    axes: list[_Axis] = list(zip(shape, a_strides, b_strides, out_strides, added, scaled, strict=True))
    column = axes.pop() if has_columns else _UNIT
    row = axes.pop() if has_rows else _UNIT
    batches = _merged(axes)
    if batches and batches[-1][2] == 0 and len(folded := _merged([batches[-1], row])) == 1:
        # Matrices that share B are one taller matrix, which reads B once.
        batches, row = batches[:-1], folded[0]
    if len(batches) > 2:
        return None
    outer, inner = (_UNIT, _UNIT, *batches)[-2:]
    return shape, Geometry(
        *(outer[0], inner[0], row[0], column[0], a.shape[-1]),
        *(outer[1], inner[1], row[1], a.strides[-1]),
        *(outer[2], inner[2], b.strides[b_depth], column[2]),
        *(outer[3], inner[3], row[3], column[3]),
        *(outer[4], inner[4], row[4], column[4]),
        *(outer[5], inner[5], row[5], column[5]),
    )


def _broadcast_shape(first: Sizes, second: Sizes) -> Sizes:
    rank = max(len(first), len(second))
    return tuple(map(max, (1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second))


def _broadcast_strides(shape: Sizes, strides: Sizes, target: Sizes) -> Sizes | None:
    missing = len(target) - len(shape)
    if missing < 0 or any(
        size not in (1, wanted) for size, wanted in zip(shape, target[missing:], strict=True)
    ):
        return None
    return (0,) * missing + tuple(0 if size == 1 else step for size, step in zip(shape, strides, strict=True))


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Drop axes of size 1, and join neighbours where all the tensors step evenly over both."""
    kept: list[_Axis] = []
    for axis in axes:
        if axis[0] == 1:
            continue
        if kept and all(
            outer == inner * axis[0] for outer, inner in zip(kept[-1][1:], axis[1:], strict=True)
        ):
            kept[-1] = (kept[-1][0] * axis[0], *axis[1:])
        else:
            kept.append(axis)
    return kept
