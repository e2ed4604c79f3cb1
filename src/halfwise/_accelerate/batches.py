"""Tests of whether a call treats the items along its tensors' first dimension separately."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from . import pieces

# A complex result is not rounded, so joining its pieces is an extra pass. Fewer would save no memory either.
_FEW_PIECES = 4


def of_ranks(*ranks: int) -> Callable[..., bool]:
    """For an operator whose first arguments are batches of matrices (2) or of vectors (1)."""

    def test(*arguments: Any, **keywords: Any) -> bool:
        batches = {x.shape[: max(x.dim() - rank, 0)] for x, rank in zip(arguments, ranks, strict=False)}
        others = (*arguments[len(ranks) :], *keywords.values())
        return len(batches) == 1 and batches != {()} and not any(isinstance(x, Tensor) for x in others)

    return test


def of_solutions(a: Tensor, b: Tensor, *others: Any, **keywords: Any) -> bool:
    """For A X = B, where B holds vectors if its shape says so."""
    return a.dim() > 2 and (b.shape == a.shape[:-1] or (b.dim() == a.dim() and b.shape[:-2] == a.shape[:-2]))


def transformed(count: int | None) -> Callable[..., bool]:
    """For an FFT, which by default takes the last `count` dimensions, or one for each of its sizes."""

    def test(x: Tensor, sizes: Any = None, dims: int | Sequence[int] | None = None, norm: Any = None) -> bool:
        if x.numel() < _FEW_PIECES * pieces.ELEMENTS:
            return False
        if dims is None:
            return x.dim() > (count or len(sizes or x.shape))
        return {0, -x.dim()}.isdisjoint([dims] if isinstance(dims, int) else dims) and x.dim() > 1

    return test


def of_signals(x: Tensor, *others: Any, **keywords: Any) -> bool:
    return x.dim() == 2


def of_quantiles(x: Tensor, q: Any, dim: int | None = None, *others: Any, **keywords: Any) -> bool:
    return dim not in (None, 0, -x.dim()) and x.dim() > 1 and not (isinstance(q, Tensor) and q.dim())
