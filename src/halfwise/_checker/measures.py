"""Sizes of tensors and distances between them, as a whole and row by row.

Large tensors are measured in pieces, which keeps temporaries in cache.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._formats import FORMATS

PIECE = 1 << 17
# Between these, float32 squares neither overflow nor vanish.
_SAFE_NORMS = (1e-15, 1e18)
# A row stands out if its error is this many times the whole tensor's.
_STANDS_OUT = 4
# The reciprocal of a smaller average would not fit in float32.
_SMALLEST = 1e-30


class Distance(NamedTuple):
    difference: float  # the norm, where both are finite
    size: float  # the norm of the true values there
    finite: bool = True  # whether all the actual values are
    broken: bool = False  # whether one is not, though its true value is

    @property
    def error(self) -> float:
        if self.broken:
            return math.inf
        return self.difference / self.size if self.size else float(self.difference > 0)


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    first = tensors[0]
    if first.numel() <= PIECE:
        yield tensors
        return
    dim = max(range(first.dim()), key=lambda each: (first.shape[each] > 1, first.stride(each)))
    length = max(1, PIECE * first.shape[dim] // first.numel())
    for parts in zip(*(tensor.split(length, dim) for tensor in tensors), strict=True):
        yield from _pieces(*parts)


def distance(actual: Tensor, true: Tensor) -> Distance:
    return combined([_distance(*parts) for parts in _pieces(actual, true)])


def combined(parts: list[Distance]) -> Distance:
    if len(parts) == 1:
        return parts[0]
    differences, sizes, finite, broken = zip(Distance(0, 0), *parts, strict=True)
    return Distance(math.hypot(*differences), math.hypot(*sizes), all(finite), any(broken))


def _distance(actual: Tensor, true: Tensor) -> Distance:
    wide = true if true.itemsize >= 4 else true.float()
    difference, size = vector_norm(actual - wide).item(), vector_norm(wide).item()
    if _SAFE_NORMS[0] < size < _SAFE_NORMS[1] and difference < _SAFE_NORMS[1]:
        return Distance(difference, size)
    if size == difference == 0 and not true.count_nonzero():
        return Distance(0, 0)
    finite, wanted = actual.isfinite(), true.isfinite()
    both = finite & wanted
    actual, true = actual.double().where(both, 0), true.double().where(both, 0)
    return Distance(_norm(actual - true), _norm(true), bool(finite.all()), bool((wanted & ~finite).any()))


def _norm(values: Tensor) -> float:
    scale = largest(values)
    return scale and scale * vector_norm(values / scale).item()


def share_beyond(actual: Tensor, true: Tensor, difference: float) -> float:
    counts = (int(((ours - theirs).abs() > difference).sum()) for ours, theirs in _pieces(actual, true))
    return sum(counts) / actual.numel()


def share_unlike(actual: Tensor, true: Tensor) -> float:
    if actual.shape != true.shape:
        return 1.0
    return int(torch.count_nonzero(actual != true)) / max(1, actual.numel())


def all_finite(values: Tensor) -> bool:
    return not values.numel() or all(math.isfinite(end.item()) for end in values.aminmax())


def largest(values: Tensor) -> float:
    """The greatest finite magnitude."""
    return values.abs().nan_to_num_(0, 0).max().item() if values.numel() else 0.0


def is_sentinel(magnitudes: Tensor) -> Tensor:
    """Which magnitudes are some format's largest. In a mask, `finfo.min` stands for minus infinity."""
    found = torch.zeros_like(magnitudes, dtype=torch.bool)
    for dtype in FORMATS:
        limit = torch.finfo(dtype).max
        found |= magnitudes == limit
    return found


def holds_sentinel(values: Tensor) -> bool:
    return bool(is_sentinel(values.double().abs()).any())


def extent(values: Tensor) -> tuple[float, float]:
    """The least and the greatest magnitude, without zeros, infinities and sentinels."""
    least, greatest = math.inf, 0.0
    for (piece,) in _pieces(values):
        magnitudes = piece.abs()
        low, high = (end.item() for end in magnitudes.aminmax())
        if not high < torch.finfo(torch.float16).max:
            magnitudes = magnitudes.double().nan_to_num_(0, 0)
            magnitudes.masked_fill_(is_sentinel(magnitudes), 0)
            low, high = 0, magnitudes.max().item()
        if high and not low:
            low = magnitudes.masked_fill_(magnitudes == 0, math.inf).min().item()
        if high:
            least, greatest = min(least, low), max(greatest, high)
    return least, greatest


def trimmed_difference(changed: Tensor, true: Tensor) -> float:
    """The distance without its largest 0.5% of elements, which a step function may have flipped."""
    change = (changed - true).abs().nan_to_num_(0, 0).flatten()
    if flipped := len(change) // 200:
        change[change.topk(flipped, sorted=False).indices] = 0
    return _norm(change)


class Row(NamedTuple):
    """One row's error, which a norm over the whole tensor would hide.

    A row runs along the last dimension; those of a vector are its elements. Its error is relative to its own
    size or the average row's, whichever is greater, so a row that is small by chance does not seem damaged.
    """

    position: tuple[int, ...]
    size: float  # that its differences are relative to
    error: float

    def error_of(self, values: Tensor, true: Tensor) -> float:
        gap = distance(values[self.position], true[self.position])
        return math.inf if gap.broken else gap.difference / self.size

    def __str__(self) -> str:
        return f"at index {list(self.position)}"


def damaged_row(actual: Tensor, true: Tensor, gap: Distance, least: float, floor: float = 1) -> Row | None:
    """The worst row, if it stands out and its error is at least `least`.

    A row is measured against its own size if that is over `floor` times the average one's.
    """
    shape = actual.shape[:-1] if actual.dim() > 1 else actual.shape
    count, least = shape.numel(), max(least, _STANDS_OUT * gap.error)
    if gap.size < _SMALLEST or gap.broken or gap.error * math.sqrt(count) < least * floor:
        return None
    average = gap.size / math.sqrt(count)
    given, wanted = actual.reshape(count, -1), true.reshape(count, -1)
    length = max(1, PIECE // wanted.shape[1])
    errors = []
    for ours, theirs in zip(given.split(length), wanted.split(length), strict=True):
        theirs = theirs / average  # so that the squares stay in range
        differences = vector_norm(theirs.sub(ours, alpha=1 / average), dim=1)
        sizes = vector_norm(theirs, dim=1)
        errors.append(differences / sizes.where(sizes > floor, 1))
    error, at = torch.cat(errors).nan_to_num_(0, 0).max(0)
    if error.item() < least:
        return None
    position = tuple(int(each) for each in numpy.unravel_index(int(at), shape))
    size = distance(true[position], true[position]).size
    return Row(position, size if size > floor * average else average, error.item())
