"""Long sums that are written with other operators, where PyTorch or Inductor would add in half and stall."""

from collections.abc import Sequence
from typing import Any

import torch

from .._backends.cpu.sums import indexing
from .._backends.operands import check_storages
from .._internals.dispatch import cpu_kernel
from .._internals.operators import aten_operator
from .._internals.tensors import TRACING_TENSOR_TYPES

_NONE, _MEAN, _SUM = range(3)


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
    name: str,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The loss and the total weight, as the named operator returns them.

    PyTorch sums the rows in half, in levels of 16. That loses a few ulps, and in float16 a mean overflows as
    soon as the sum does: at 8,192 rows, with a loss of 8.
    """
    if reduction not in (_MEAN, _SUM) or x.dim() < 2 or target.numel() < 2:
        return None
    if weight is not None and (weight.dtype, weight.shape) != (x.dtype, x.shape[1:2]):
        return None
    check_storages(x, target, weight)
    try:
        # Unweighted, each row's loss is an element of `x`, negated, so nothing is rounded yet.
        losses = cpu_kernel(aten_operator(name))(x, target, None, _NONE, ignore_index)[0].float()
    except (RuntimeError, IndexError):
        return None  # for PyTorch to raise, about the call as it was made
    target = target.long()
    counted = target != ignore_index
    if weight is None:
        total, total_weight = losses.sum(), counted.sum()
    else:
        weights = weight[target * counted].float().where(counted, 0)
        total, total_weight = (losses * weights).sum(), weights.sum()
    return (total / total_weight if reduction == _MEAN else total).to(x.dtype), total_weight.to(x.dtype)


# While `torch.compile` traces an indexed sum, it is rewritten in float32, as Inductor does an embedding's
# gradient. In-place `index_put_` and `index_add_` are not: a few additions would cost a pass over a table.
def _are_traced(x: torch.Tensor, source: torch.Tensor) -> bool:
    return type(x) in TRACING_TENSOR_TYPES and source.dtype is x.dtype


def traced_index_put(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None], values: torch.Tensor, accumulate: bool = False
) -> torch.Tensor | None:
    if not (accumulate and _are_traced(x, values)):
        return None
    return torch.ops.aten.index_put.default(x.float(), indices, values.float(), True).to(x.dtype)


def traced_index_add(
    x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, **alpha: Any
) -> torch.Tensor | None:
    # For bfloat16, Inductor calls the operator, which is served.
    if not _are_traced(x, source) or x.dtype is torch.bfloat16:
        return None
    return x.float().index_add(dim, index, source.float(), **alpha).to(x.dtype)


def traced_scatter_add(
    x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor
) -> torch.Tensor | None:
    if not _are_traced(x, source):
        return None
    return x.float().scatter_add(dim, index, source.float()).to(x.dtype)


def traced_scatter_add_(x: torch.Tensor, *arguments: Any) -> torch.Tensor | None:
    """Trace it in float32, though in place. PyTorch's own kernel widens the whole of `x` too."""
    return None if (result := traced_scatter_add(x, *arguments)) is None else x.copy_(result)
