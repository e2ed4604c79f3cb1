"""Which singular values of a half matrix count as zero, when the caller gives no tolerance.

Rounding the matrix has moved each by up to about `eps` times the largest, so smaller ones are dropped.
But rounding is relative, and leaves a small row or column as accurate as a large one. So the rank is that of
the matrix with those scaled alike, if that is higher.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._internals.interception import is_watched
from .._internals.tensors import is_plain_cpu

_FINEST = torch.finfo(torch.float32).eps


def _scaled_rank(a: Tensor, eps: float) -> Tensor:
    a = (a if a.shape[-2] >= a.shape[-1] else a.mT).double()
    for dim in (-2, -1):
        a = a / a.abs().amax(dim, keepdim=True).clamp(min=torch.finfo(a.dtype).tiny)
    squares = torch.linalg.eigvalsh(a.mT @ a)  # of the singular values, which take longer to find
    return (squares > eps**2 * squares[..., -1:]).sum(-1)


def _tolerances(a: Tensor, eps: float, rank: Tensor) -> Tensor:
    """For each matrix, a power of two up to `eps` that lies between the singular values at its rank."""
    values = torch.linalg.svdvals(a)
    relative = (
        F.pad(F.pad(values / values[..., :1], (0, 1)), (1, 0), value=1).nan_to_num(1).clamp(min=_FINEST)
    )
    kept, dropped = (relative.gather(-1, rank[..., None] + step)[..., 0] for step in (0, 1))
    return ((kept * dropped).log2() / 2).round().exp2().clamp(max=eps)


def _finer_tolerances(a: Tensor, eps: float, coarse_rank: Tensor) -> Tensor | None:
    """None if `eps`, which has given `coarse_rank`, is right for every matrix."""
    if (coarse_rank == min(a.shape[-2:])).all():
        return None
    rank = _scaled_rank(a, eps)
    return _tolerances(a, eps, rank) if (rank > coarse_rank).any() else None


def pinv_or_rank(op: Any, dtype: torch.dtype, a: Tensor, **keywords: Any) -> Any:
    if keywords.get("atol") is not None or keywords.get("rtol") is not None or a.dim() < 2 or not a.numel():
        return op(a, **keywords)
    is_pinv, hermitian, eps = "pinv" in op.name(), keywords.get("hermitian", False), torch.finfo(dtype).eps
    solve = torch.linalg.pinv if is_pinv else torch.linalg.matrix_rank
    matrix = a.detach().tril() + a.detach().tril(-1).mT if hermitian else a.detach()
    if is_watched() or not is_plain_cpu(a):  # a tracer or `vmap` cannot follow a choice by values
        return solve(a, rtol=_tolerances(matrix, eps, _scaled_rank(matrix, eps)), hermitian=hermitian)
    coarse = solve(a, rtol=eps, hermitian=hermitian)
    rank = (coarse.detach().mT * matrix).sum((-2, -1)).round() if is_pinv else coarse  # the trace of A⁺A
    finer = _finer_tolerances(matrix, eps, rank)
    return coarse if finer is None else solve(a, rtol=finer, hermitian=hermitian)


def _least_squares(op: Any, a: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> Any:
    """PyTorch gives `gelsy`, its default driver, uninitialised pivots, or those of the batch's last matrix.

    Columns are then lost unless the matrix has full rank, so the others are solved by `gelsd`.
    """
    if (driver or "gelsy").lower() != "gelsy" or not a.numel():
        return op(a, b, rcond, driver=driver)
    if is_plain_cpu(a) and not is_watched():
        found = op(a, b, rcond, driver=driver)
        if (found[2] == min(a.shape[-2:])).all():
            return found
    solution, _, rank, _ = op(a, b, rcond, driver="gelsd")
    return solution, a.new_empty(0), rank, a.new_empty(0)  # `gelsy` has no residuals or singular values


def lstsq(op: Any, dtype: torch.dtype, a: Tensor, b: Tensor, rcond: Any = None, *, driver: Any = None) -> Any:
    solve = partial(_least_squares, op, a, b, driver=driver)
    if rcond is not None or str(driver).lower() == "gels" or not a.numel():  # that driver assumes full rank
        return solve(rcond)
    eps = torch.finfo(dtype).eps
    solution, _, rank, values = coarse = solve(eps)
    if not is_plain_cpu(a) or (finer := _finer_tolerances(a.detach(), eps, rank)) is None:
        return coarse
    for tolerance in finer.unique().tolist():  # LAPACK takes one for the whole batch
        found, chosen = solve(tolerance), finer == tolerance
        solution = found[0].where(chosen[(..., *[None] * (solution.dim() - chosen.dim()))], solution)
        rank = found[2].where(chosen, rank)
    # There are residuals only if every matrix has full rank, as it then has at the least tolerance.
    is_full = (rank == a.shape[-1]).all()
    return solution, solve(finer.min().item())[1] if is_full else coarse[1], rank, values
