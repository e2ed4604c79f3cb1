"""Handing a call back to PyTorch from a kernel that has replaced its own."""

from typing import Any

import torch

from .dispatch import AFTER_AUTOGRAD

_Key = torch._C.DispatchKey


def to_stock_autograd(keys: Any) -> Any:
    """From an AutogradCPU kernel, the keys that reach the kernel which it replaced.

    PyTorch registers one autograd kernel for every back end, so it is still there under AutogradOther.
    """
    # While tracing, `keys` also holds keys above autograd, which would lead back to the caller.
    return (keys & AFTER_AUTOGRAD).add(_Key.AutogradOther)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class defines `__torch_dispatch__`."""
    return torch._C._dispatch_keys(tensor).has(_Key.Python)
