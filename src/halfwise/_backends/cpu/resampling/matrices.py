"""What each operator does along one axis, as a matrix from `size` elements to `resized`."""

from array import array
from typing import Any, NamedTuple

import numpy as np


class Matrix(NamedTuple):
    """A matrix by its entries, which may repeat, and are then added."""

    shape: tuple[int, int]
    rows: Any
    columns: Any
    weights: Any

    def transposed(self) -> "Matrix":
        return Matrix(self.shape[::-1], self.columns, self.rows, self.weights)

    def widest_row(self) -> int:
        """The most columns from a row's first entry to its last."""
        first, last = np.full(self.shape[0], self.shape[1]), np.zeros(self.shape[0], np.int64)
        np.minimum.at(first, self.rows, self.columns)
        np.maximum.at(last, self.rows, self.columns)
        return max(1, int((last - first).max()) + 1)

    def compressed(self) -> "list[array[Any]]":
        """Where each row's entries start, their columns, and their weights."""
        order = np.argsort(self.rows, kind="stable")
        starts = np.searchsorted(self.rows[order], np.arange(self.shape[0] + 1))
        parts = ("q", starts), ("q", self.columns[order]), ("f", self.weights[order])
        return [array(code, part.astype(code).tobytes()) for code, part in parts]


def linear(size: int, resized: int, align_corners: bool, scale: float | None) -> Matrix:
    rows = np.arange(resized)
    if size == resized:
        return Matrix((size, size), rows, rows, np.ones(size))
    if align_corners:
        places = rows * ((size - 1) / max(resized - 1, 1))
    else:
        places = ((rows + 0.5) * (1 / scale if scale and scale > 0 else size / resized) - 0.5).clip(min=0)
    before = places.astype(np.int64).clip(max=size - 1)
    share = (places - before).clip(max=1)
    columns = np.concatenate([before, (before + 1).clip(max=size - 1)])
    return Matrix((resized, size), np.tile(rows, 2), columns, np.concatenate([1 - share, share]))


def _windows(size: int, starts: Any, stops: Any, divisors: Any) -> Matrix:
    lengths = stops - starts
    rows = np.arange(len(starts)).repeat(lengths)
    columns = np.arange(len(rows)) + (stops - lengths.cumsum())[rows]
    return Matrix((len(starts), size), rows, columns, 1 / divisors[rows])


def pooling(
    size: int, resized: int, window: int, stride: int, padding: int, counts_padding: bool, divisor: int | None
) -> Matrix:
    starts = np.arange(resized) * stride - padding
    stops = (starts + window).clip(max=size + padding)
    inside = starts.clip(0, size), stops.clip(0, size)
    lengths = stops - starts if counts_padding else inside[1] - inside[0]
    return _windows(size, *inside, lengths if divisor is None else np.full(resized, divisor))


def adaptive(size: int, resized: int) -> Matrix:
    starts, stops = np.arange(resized) * size // resized, -(np.arange(1, resized + 1) * -size // resized)
    return _windows(size, starts, stops, stops - starts)
