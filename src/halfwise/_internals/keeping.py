"""What `keep_fp32` needs of the insides of modules, tensors and function modes."""

from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack

# The method through which `.to()`, `.half()` and their kin convert a module's tensors.
CONVERT = "_apply"


def own_tensors(module: torch.nn.Module) -> dict[str, Any]:
    """Parameters and buffers by name, with those that are None, and tied ones under each name."""
    return {**module._parameters, **module._buffers}


def function_modes() -> list[Any]:
    return _get_current_function_mode_stack()


def times_changed(tensor: torch.Tensor) -> int:
    return tensor._version
