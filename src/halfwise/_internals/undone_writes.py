"""The counter by which autograd notices that a saved tensor was overwritten."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def version_restored(tensor: Tensor) -> AbstractContextManager[None]:
    """Only for a tensor whose values are restored too."""
    if tensor.is_inference():
        return nullcontext()
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)
