"""Table lookups in plain PyTorch, for any device."""

import torch

from ..._formats import round_once


def values(table: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return out.copy_(_entries(table, x))


def scaled_derivatives(
    table: torch.Tensor, grad: torch.Tensor, x: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    products = grad.to(table.dtype) * _entries(table, x)
    return out.copy_(round_once(products, x.dtype) if table.dtype is torch.float64 else products)


def _entries(table: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    patterns = x.view(torch.int16).reshape(-1).to(torch.int32) & 0xFFFF
    return table.index_select(0, patterns).view(x.shape)
