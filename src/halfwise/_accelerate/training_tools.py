"""PyTorch's helpers for a training loop, which keep a norm or an average in half."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import Parameter

from .._internals import modules
from . import functional, hooks


def clip_grad_norm(
    original: Any,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """A float16 norm overflows, and then every gradient becomes zero."""
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = [x.grad for x in listed if x.grad is not None]
    dtypes, order = {x.dtype for x in gradients}, float(norm_type)
    is_served = torch.float16 in dtypes and all(x.is_cpu for x in gradients) and 0 < order < math.inf
    if not (is_served and hooks.is_on(original)):
        # PyTorch warns of an empty generator.
        return original(listed or parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    norms = [vector_norm(x, order, dtype=torch.promote_types(x.dtype, torch.float32)) for x in gradients]
    total = torch.nn.utils.get_total_norm(torch.stack(norms), order, error_if_nonfinite, foreach)
    torch.nn.utils.clip_grads_with_norm_(listed, max_norm, total, foreach)
    return total.half() if len(dtypes) == 1 else total


def clip_grads_with_norm(
    original: Any, parameters: Any, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """The limit over a float16 norm can underflow."""
    if functional.is_half(total_norm) and hooks.is_on(original):
        total_norm = total_norm.float()
    original(parameters, max_norm, total_norm, foreach)


def update_bn(original: Any, loader: Any, model: torch.nn.Module, device: Any = None) -> None:
    """An average over many batches stalls in half. So the norms are float32 meanwhile."""
    half = [
        (module, name, x)
        for module in model.modules()
        if isinstance(module, modules.BatchNorm) and functional.is_half(module.running_mean) and hooks.active
        for name, x in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if x.is_floating_point()
    ]
    try:
        for module, name, x in half:
            setattr(module, name, Parameter(x.float()) if isinstance(x, Parameter) else x.float())
        original(loader, model, device)
        for module, name, x in half:
            if not isinstance(x, Parameter):
                x.copy_(getattr(module, name))
    finally:
        for module, name, x in half:
            setattr(module, name, x)
