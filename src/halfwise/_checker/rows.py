"""Damage to one row, which a norm over the whole tensor would hide.

A row runs along the last dimension; those of a vector are its elements. Its error is relative to its own
size or the average row's, whichever is greater, so a row that is small by chance does not seem damaged.
"""

import math
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.linalg import vector_norm

from .measures import PIECE, Distance, distance, trimmed_difference

# A row stands out if its error is this many times the whole tensor's.
_STANDS_OUT = 4
# The reciprocal of a smaller average would not fit in float32.
_SMALLEST = 1e-30


class Row(NamedTuple):
    position: tuple[int, ...]
    size: float  # that its differences are relative to
    error: float

    def error_of(self, values: Tensor, true: Tensor) -> float:
        gap = distance(values[self.position], true[self.position])
        return math.inf if gap.broken else gap.difference / self.size

    def change_of(self, changed: Tensor, true: Tensor) -> float:
        return trimmed_difference(changed[self.position], true[self.position]) / self.size

    def __str__(self) -> str:
        return f"at index {list(self.position)}"


def damaged_row(actual: Tensor, true: Tensor, gap: Distance, least: float) -> Row | None:
    """The worst row, if it stands out and its error is at least `least`."""
    shape = actual.shape[:-1] if actual.dim() > 1 else actual.shape
    count, least = shape.numel(), max(least, _STANDS_OUT * gap.error)
    if gap.size < _SMALLEST or gap.broken or gap.error * math.sqrt(count) < least:
        return None
    average = gap.size / math.sqrt(count)
    given, wanted = actual.reshape(count, -1), true.reshape(count, -1)
    length = max(1, PIECE // wanted.shape[1])
    errors = []
    for ours, theirs in zip(given.split(length), wanted.split(length), strict=True):
        theirs = theirs / average  # so that the squares stay in range
        differences = vector_norm(theirs.sub(ours, alpha=1 / average), dim=1)
        errors.append(differences / vector_norm(theirs, dim=1).clamp_min_(1))
    error, at = torch.cat(errors).nan_to_num_(0, 0).max(0)
    if error.item() < least:
        return None
    position = tuple(int(each) for each in numpy.unravel_index(int(at), shape))
    return Row(position, max(average, distance(true[position], true[position]).size), error.item())
