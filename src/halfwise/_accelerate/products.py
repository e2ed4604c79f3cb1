"""The matrix products under `enable()`."""

from typing import Any

import torch

from .._backends.cpu.gemm import Form, product
from .._backends.operands import check_storages
from .._internals import dispatch

_FLOAT32 = torch.finfo(torch.float32)
_FLOAT16_MAX = torch.finfo(torch.float16).max


def added(
    form: Form, addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, out: Any = None, **scales: Any
) -> torch.Tensor | None:
    """beta · addend + alpha · a b. PyTorch has its own rules for a scale that is complex or out of range."""
    if scales:
        largest = _FLOAT16_MAX if form is Form.MV else _FLOAT32.max  # addmv converts them to half
        if scales.get("alpha") == 0 or not all(_is_plain(scale, largest) for scale in scales.values()):
            return None
    return product(form, a, b, addend, out, **scales)


def _is_plain(scale: Any, largest: float) -> bool:
    return type(scale) in (int, float) and (scale == 0 or _FLOAT32.tiny <= abs(scale) <= largest)


def addbmm(addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any) -> torch.Tensor | None:
    """One product, with the batch as part of K. PyTorch rounds after each matrix."""
    if not (addend.dtype is a.dtype is b.dtype and a.dim() == b.dim() == 3):
        return None
    if (len(a), a.shape[2]) != b.shape[:2] or not (a.numel() and b.numel()):
        return None
    check_storages(addend, a, b)
    try:
        with dispatch.without_autocast():
            return torch.addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)
    except RuntimeError:
        return None  # for PyTorch to raise, in addbmm's words
