"""The counter by which autograd notices that a tensor was changed in place."""

import torch


def version_of(tensor: torch.Tensor) -> int | None:
    """None for a tensor made in inference mode, whose changes are not counted."""
    return None if tensor.is_inference() else tensor._version
