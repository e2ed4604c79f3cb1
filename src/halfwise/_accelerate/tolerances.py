"""Which singular values of a half matrix count as zero, when the caller gives no tolerance.

Rounding the matrix has moved each by up to about `eps` times the largest, so smaller ones are dropped.
But rounding is relative, and leaves a small row or column as accurate as a large one. So a matrix that has
full rank once those are scaled alike gets float32's `eps`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._internals.interception import is_watched
from .._internals.tensors import is_plain_cpu

# PyTorch's own default also grows with the size, and would drop more than half's from 8,192 rows on.
_FINE = torch.finfo(torch.float32).eps


def _has_full_rank(a: Tensor, eps: float, hermitian: bool) -> Tensor:
    a = a.detach()
    if hermitian:  # only the lower triangle counts
        a = a.tril() + a.tril(-1).mT
    a = (a if a.shape[-2] >= a.shape[-1] else a.mT).double()
    for dim in (-2, -1):
        a = a / a.abs().amax(dim, keepdim=True).clamp(min=torch.finfo(a.dtype).tiny)
    # Its eigenvalues are the squares of the singular values. Testing them is quicker than finding them.
    gram = a.mT @ a
    largest = torch.linalg.matrix_norm(gram @ gram, keepdim=True).sqrt()  # or slightly more
    identity = torch.eye(gram.shape[-1], dtype=a.dtype, device=a.device)
    return torch.linalg.cholesky_ex(gram - eps**2 * largest * identity).info == 0


def _by_default(
    solve: Callable[[float | None], Any],
    rank_of: Callable[[Any], Tensor],
    a: Tensor,
    eps: float,
    hermitian: bool,
) -> Any:
    """`solve` takes a relative tolerance, or None for PyTorch's."""
    if a.dim() < 2 or not a.numel():
        return solve(None)
    coarse, may_branch = solve(eps), is_plain_cpu(a) and not is_watched()
    if may_branch and (rank_of(coarse) > min(a.shape[-2:]) - 0.5).all():
        return coarse
    is_full = _has_full_rank(a, eps, hermitian)
    if may_branch and not is_full.any():
        return coarse
    return _chosen(is_full, solve(_FINE), coarse)


def _chosen(is_full: Tensor, fine: Any, coarse: Any) -> Any:
    if isinstance(fine, tuple):
        return tuple(_chosen(is_full, *pair) for pair in zip(fine, coarse, strict=True))
    if coarse.shape == (0,):  # `lstsq` gives residuals only if every matrix has full rank
        return fine if is_full.all() else coarse
    return fine.where(is_full[(..., *[None] * (fine.dim() - is_full.dim()))], coarse)


def pinv_or_rank(op: Any, dtype: torch.dtype, a: Tensor, **keywords: Any) -> Any:
    if keywords.get("atol") is not None or keywords.get("rtol") is not None:
        return op(a, **keywords)
    is_pinv, hermitian = "pinv" in op.name(), keywords.get("hermitian", False)

    def solve(rtol: float | None) -> Tensor:
        return (torch.linalg.pinv if is_pinv else torch.linalg.matrix_rank)(a, rtol=rtol, hermitian=hermitian)

    def rank_of(result: Tensor) -> Tensor:
        """The trace of A⁺A is the rank."""
        if not is_pinv:
            return result
        matrix = a.tril() + a.tril(-1).mT if hermitian else a
        return (result.detach().mT * matrix.detach()).sum((-2, -1))

    return _by_default(solve, rank_of, a, torch.finfo(dtype).eps, hermitian)


def lstsq(op: Any, dtype: torch.dtype, a: Tensor, b: Tensor, rcond: Any = None, *, driver: Any = None) -> Any:
    if rcond is not None or str(driver).lower() == "gels":  # which assumes full rank
        return op(a, b, rcond, driver=driver)
    return _by_default(
        lambda rtol: op(a, b, rtol, driver=driver), lambda found: found[2], a, torch.finfo(dtype).eps, False
    )
