"""The dense gradients of `embedding` and `embedding_bag`."""

import torch

from ...._internals.aten import BAG_BACKWARD
from ...._internals.dispatch import cpu_kernel
from ...operands import check_storages
from ..pages import ALWAYS_FRESH_BYTES, prefer_huge_pages
from .indexing import INDEX_DTYPES
from .rows import Combine, add_rows, all_below, are_rows, can_sort

_SUM, _MEAN, _MAX = range(3)


def _zeros(grad: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    table = grad.new_empty(rows, columns)
    if table.nbytes >= ALWAYS_FRESH_BYTES:
        prefer_huge_pages(table.data_ptr(), table.nbytes)
    return table.zero_()


def embedding_backward(
    grad: torch.Tensor, indices: torch.Tensor, rows: int, padding_idx: int, scale_grad_by_freq: bool
) -> torch.Tensor | None:
    if indices.dtype not in INDEX_DTYPES or not (grad.dim() and grad.numel()):
        return None
    columns = grad.shape[-1]
    if grad.numel() != indices.numel() * columns:
        return None
    check_storages(grad, indices)
    if not are_rows(indices, rows):
        return None
    table = _zeros(grad, rows, columns)
    combine = Combine.MEAN if scale_grad_by_freq else Combine.ADD
    add_rows(table[None], grad.reshape(1, -1, columns), indices, combine=combine, skipped_row=padding_idx)
    return table


def bag_backward(
    grad: torch.Tensor,
    indices: torch.Tensor,
    bags: torch.Tensor,
    bag_sizes: torch.Tensor,
    winners: torch.Tensor,
    rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    weights: torch.Tensor | None,
    padding_idx: int = -1,
) -> torch.Tensor | None:
    """The table's gradient. `bags` has the bag of each index, and `winners` the row of each maximum."""
    if grad.dim() != 2 or not grad.numel() or mode not in (_SUM, _MEAN, _MAX):
        return None
    if mode != _SUM and (weights is not None or not _is_index_vector(bag_sizes, len(grad))):
        return None
    check_storages(grad, indices, bags, bag_sizes, winners, weights)
    if mode == _MAX:
        return _max_backward(grad, bag_sizes, winners, rows)
    count = indices.numel()
    if not (count and _is_index_vector(indices, count) and _is_index_vector(bags, count)):
        return None
    if weights is not None and (weights.dtype, weights.shape) != (grad.dtype, indices.shape):
        return None
    bags = bags[:count]
    if not all_below(indices, rows):  # PyTorch's kernel does not look, and would write there
        raise IndexError(f"halfwise: embedding_bag's backward got an index outside the table's {rows} rows")
    if not (all_below(bags, len(grad)) and can_sort(count, rows)):
        return None
    scale: torch.Tensor | float = 1.0 if weights is None else weights
    if mode == _MEAN:
        scale = bag_sizes.clamp(min=1).float().reciprocal_().index_select(0, bags)
    if scale_grad_by_freq:
        scale = _shares(indices, rows) * scale
    table = _zeros(grad, rows, grad.shape[1])
    combine = Combine.MEAN if scale_grad_by_freq else Combine.ADD
    add_rows(
        table[None], grad[None], indices, combine=combine, scale=scale, picks=bags, skipped_row=padding_idx
    )
    return table


def _is_index_vector(tensor: torch.Tensor, least: int) -> bool:
    return tensor.dtype in INDEX_DTYPES and tensor.dim() == 1 and len(tensor) >= least


def _shares(indices: torch.Tensor, rows: int) -> torch.Tensor:
    """For each index, its frequency over what PyTorch divides by, which should make 1.

    PyTorch's CPU kernel can take another row's frequency. A model must train alike in every dtype, so that
    kernel is asked, with a gradient of one element.
    """
    one, first_bag = indices.new_ones(1, 1, dtype=torch.float64), torch.zeros_like(indices)
    shares = cpu_kernel(BAG_BACKWARD)(one, indices, first_bag, first_bag, first_bag, rows, True, _SUM, None)
    return shares.view(-1).index_select(0, indices)


def _max_backward(
    grad: torch.Tensor, bag_sizes: torch.Tensor, winners: torch.Tensor, rows: int
) -> torch.Tensor | None:
    """The gradient in max mode. Each element has a row of its own, so the table is taken as one column."""
    if winners.dtype not in INDEX_DTYPES or winners.shape != grad.shape:
        return None
    filled = bag_sizes[: len(grad)] != 0
    if not filled.all():
        grad, winners = grad[filled], winners[filled]
    columns = grad.shape[1]
    if not (grad.numel() and can_sort(grad.numel(), rows * columns) and all_below(winners, rows)):
        return None
    elements = torch.arange(columns, device="cpu").add(winners, alpha=columns)
    table = _zeros(grad, rows, columns)
    add_rows(table.view(1, -1, 1), grad.reshape(1, -1, 1), elements)
    return table
