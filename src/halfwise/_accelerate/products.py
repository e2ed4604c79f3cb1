"""The matrix products that `enable()` serves, each with its `out` and in-place forms."""

import functools
from typing import Any

import torch

from .._backends.cpu.gemm import Form, product
from .overrides import take_over

_FLOAT32 = torch.finfo(torch.float32)
_FLOAT16_MAX = torch.finfo(torch.float16).max


def _into(form: Form, a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor | None:
    return _added_into(form, None, a, b, out=out)


def _added_into(
    form: Form, addend: Any, a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor, **scales: Any
) -> torch.Tensor | None:
    if out.numel():
        return _added(form, addend, a, b, out=out, **scales)
    # PyTorch resizes an empty `out` without a warning. Only a valid call may change it.
    if out.dtype is not a.dtype or (result := _added(form, addend, a, b, **scales)) is None:
        return None
    return out.resize_(result.shape).copy_(result)


def _added(
    form: Form,
    addend: torch.Tensor | None,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: torch.Tensor | None = None,
) -> torch.Tensor | None:
    # PyTorch has its own rules for a scale that is complex or out of range, and for alpha 0.
    largest = _FLOAT16_MAX if form is Form.MV else _FLOAT32.max  # addmv converts them to the tensors' dtype
    if not (_is_plain(alpha, largest) and _is_plain(beta, largest)) or alpha == 0:
        return None
    return product(form, a, b, addend, out, alpha, beta)


def _is_plain(scale: Any, largest: float) -> bool:
    return type(scale) in (int, float) and (scale == 0 or _FLOAT32.tiny <= abs(scale) <= largest)


def _in_place(
    form: Form, addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any
) -> torch.Tensor | None:
    return _added(form, addend, a, b, out=addend, **scales)


for _form, _plain, _adding in (
    (Form.MM, "mm", "addmm"),
    (Form.BMM, "bmm", "baddbmm"),
    (Form.MV, "mv", "addmv"),
):
    take_over(getattr(torch.ops.aten, _plain).default, functools.partial(product, _form))
    take_over(getattr(torch.ops.aten, _plain).out, functools.partial(_into, _form))
    take_over(getattr(torch.ops.aten, _adding).default, functools.partial(_added, _form))
    take_over(getattr(torch.ops.aten, _adding).out, functools.partial(_added_into, _form))
    take_over(getattr(torch.ops.aten, f"{_adding}_").default, functools.partial(_in_place, _form))
