"""The matrix products under `enable()`."""

from typing import Any

import torch

from .._backends.cpu.gemm import Form, product, scaled_product
from .._backends.operands import check_storages
from .._formats import FLOAT8_DTYPES, FLOAT32_AND_HALF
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


def int8_product(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor | None:
    """`_weight_int8pack_mm`, for the calls that PyTorch takes."""
    is_valid = x.dim() == 2 and x.stride(1) == 1 and weight.dtype is torch.int8 and weight.is_contiguous()
    if not is_valid or scales.dtype is not x.dtype or scales.shape != weight.shape[:1]:
        return None
    return scaled_product(Form.LINEAR, x, weight, scales, None, x.dtype)


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor | None:
    """`_scaled_mm`, with a scale for each operand, or for each row of A and each column of B."""
    dtype = out_dtype or a.dtype
    if not (
        a.dim() == b.dim() == 2 and b.dtype in FLOAT8_DTYPES and dtype in (*FLOAT32_AND_HALF, *FLOAT8_DTYPES)
    ):
        return None
    by_tensor = scale_a.numel() == scale_b.numel() == 1 and max(scale_a.dim(), scale_b.dim()) <= 2
    by_line = (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
    by_line = by_line and scale_a.is_contiguous() and scale_b.is_contiguous()
    if not (by_tensor or by_line) or not scale_a.dtype is scale_b.dtype is torch.float32:
        return None
    if scale_result is not None or (bias is not None and bias.shape != b.shape[1:]):
        return None  # PyTorch's CPU kernels differ on whether the result is scaled
    check_storages(a, scale_a, scale_b, bias)
    # The kernels add a bias of their output's dtype.
    wide = dtype if bias is None or bias.dtype is dtype else torch.float32
    scaled = a.float().mul_(scale_a.view(-1, 1))
    result = scaled_product(
        Form.MM, scaled, b, scale_b.view(-1), None if bias is None else bias.to(wide), wide
    )
    return None if result is None else result.to(dtype)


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
