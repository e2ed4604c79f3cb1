"""Casts to and from 8-bit types under `enable()`."""

from typing import Any

import torch

from .._backends.cpu.cast import cast
from .._backends.strides import is_dense
from .._formats import FLOAT8_DTYPES, FLOAT32_AND_HALF
from . import quantized

_FLOATS = frozenset((*FLOAT32_AND_HALF, *FLOAT8_DTYPES))
# PyTorch is done with fewer before a kernel has been found.
_LEAST_ELEMENTS = 1 << 12
_CHANGE_NOTHING = {
    "layout": torch.strided,
    "device": torch.device("cpu"),
    "pin_memory": False,
    "memory_format": torch.preserve_format,
}


def to_copy(x: Any, dtype: torch.dtype, non_blocking: bool = False, **options: Any) -> torch.Tensor | None:
    """`_to_copy`, if it changes the dtype alone."""
    quantized.install()
    if not isinstance(x, torch.Tensor) or x.dtype is dtype or x.numel() < _LEAST_ELEMENTS:
        return None
    is_served = dtype in _FLOATS and (x.dtype in _FLOATS or x.dtype is torch.int8)
    if not is_served or any(value not in (None, _CHANGE_NOTHING[name]) for name, value in options.items()):
        return None
    return cast(x, dtype) if is_dense(x.shape, x.stride()) else None
