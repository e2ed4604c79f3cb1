"""`clip_grad_norm_` on float16 gradients. PyTorch's norm overflows, and then every gradient becomes zero."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import hooks


def clip_grad_norm(
    original: Any,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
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
    return total.to(functools.reduce(torch.promote_types, dtypes).to_real())
