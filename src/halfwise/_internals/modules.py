"""The insides of `nn.Module`."""

import torch


def has_hooks(module: torch.nn.Module) -> bool:
    return any(
        (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    )
