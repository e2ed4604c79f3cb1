"""The insides of `nn.Module`."""

from collections.abc import Sequence
from typing import Any

import torch


def attributes(module: torch.nn.Module, names: Sequence[str]) -> list[Any]:
    """`getattr` of each name. For a parameter, that fails once before it looks, and takes a microsecond."""
    parameters = module._parameters
    return [parameters[name] if name in parameters else getattr(module, name) for name in names]


def has_hooks(module: torch.nn.Module) -> bool:
    return any(
        (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    )
