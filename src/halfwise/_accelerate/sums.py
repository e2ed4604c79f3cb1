"""Long sums that are written with other operators, where PyTorch or Inductor would add in half and stall."""

from collections.abc import Sequence
from typing import Any

import torch

from .._backends.cpu.sums import indexing
from .._backends.operands import check_storages
from .._internals.operators import OpOverload
from . import fused, whole

# A loss's reductions, as ATen numbers them.
NONE, MEAN, SUM = range(3)


def unfold_backward(grad: torch.Tensor, sizes: Sequence[int], dim: int, size: int, step: int) -> Any:
    """Sum overlapping windows as an `index_add`, which needs no float32 copy of them."""
    if not (0 < 2 * step < size and -len(sizes) <= dim < len(sizes)):
        return None  # with two terms at most, PyTorch rounds once too
    dim %= len(sizes)
    windows = (sizes[dim] - size) // step + 1
    if not grad.numel() or grad.shape != (*sizes[:dim], windows, *sizes[dim + 1 :], size):
        return None
    check_storages(grad)
    index = torch.arange(sizes[dim], device="cpu").unfold(0, size, step).flatten()
    result = grad.new_zeros(sizes)
    return indexing.index_add(result, dim, index, grad.movedim(-1, dim + 1).flatten(dim, dim + 1), out=result)


def nll_loss(
    op: OpOverload,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The loss and the total weight, as the operator returns them.

    PyTorch sums the rows in half, in levels of 16. That loses a few ulps, and in float16 a mean overflows as
    soon as the sum does: at 8,192 rows, with a loss of 8. Its backward divides by the rounded total weight,
    which overflows too, and then every gradient is zero.
    """
    if reduction not in (MEAN, SUM) or x.dim() < 2 or not (whole.is_traced(x) or target.numel() > 1):
        return None
    if weight is not None and (weight.dtype, weight.shape) != (x.dtype, x.shape[1:2]):
        return None
    if fused.needs_backward(weight) or not whole.are_dense(x, target, *[] if weight is None else [weight]):
        return None
    # Unweighted, each row's loss is an element of `x`, negated, so nothing is rounded yet.
    losses = op(x, target, None, NONE, ignore_index)[0].float()
    target = target.long()
    counted = target != ignore_index
    if weight is None:
        total, total_weight = losses.sum(), counted.sum()
    else:
        weights = weight[target * counted].float().where(counted, 0)
        total, total_weight = (losses * weights).sum(), weights.sum()
    return (total / total_weight if reduction == MEAN else total).to(x.dtype), total_weight.to(x.dtype)
