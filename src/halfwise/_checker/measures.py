"""Sizes of tensors and distances between them. Large ones go in pieces, which keeps temporaries in cache."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._formats import FORMATS

PIECE = 1 << 17
# Between these, float32 squares neither overflow nor vanish.
_SAFE_NORMS = (1e-15, 1e18)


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


def all_finite(values: Tensor) -> bool:
    return not values.numel() or all(math.isfinite(end.item()) for end in values.aminmax())


def largest(values: Tensor) -> float:
    """The greatest finite magnitude."""
    return values.abs().nan_to_num_(0, 0).max().item() if values.numel() else 0.0


def is_sentinel(magnitudes: Tensor) -> Tensor:
    """`finfo.min` in a mask stands for minus infinity, in whichever format the code asked about."""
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


def trimmed_change(changed: Tensor, true: Tensor) -> float:
    size = distance(true, true).size
    return trimmed_difference(changed, true) / size if size else math.inf
