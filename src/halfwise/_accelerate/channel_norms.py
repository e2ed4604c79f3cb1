"""Batch and group norm in training, as one node of autograd's graph, which saves float32 statistics.

The way through `norms.recorded` casts every parameter, and in a ResNet that takes longer than the kernel.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.cpu.lines import walk
from .._backends.cpu.norms import channels
from .._internals.dispatch import hide_from_dynamo
from .._internals.interception import hidden_from_modes
from .._internals.tensors import suggested_format
from . import fused

_FLOAT32: dict[str, Any] = {"statistics_as": torch.float32}


def _sizes(x: Tensor) -> tuple[int, int, int]:
    return x.shape[0], x.shape[1], math.prod(x.shape[2:])


class _ChannelNorm(torch.autograd.Function):
    """It records results that are already computed. Without `groups`, they are a training batch norm's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Any, results: Any
    ) -> Any:
        fused.save_for_backward(ctx, x, weight, *results[1:])
        ctx.settings = settings
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        x, weight, mean, rstd = saved = ctx.saved_tensors
        (groups, eps), needed = ctx.settings, ctx.needs_input_grad[:3]
        if fused.can_fuse_backward(ctx, saved, [grad]):
            with hidden_from_modes():
                if groups:
                    call: Any = mean, rstd, weight, *_sizes(x), groups, needed
                    found = channels.group_norm_backward(grad, x, *call, **_FLOAT32)
                else:
                    call = weight, None, None, mean, rstd, True, eps, needed
                    found = channels.batch_norm_backward(grad, x, *call, **_FLOAT32)
            if found:
                return *found, None, None

        def formula(*given: Tensor) -> list[Tensor]:
            x, weight, bias = (each.float() for each in given)
            if groups:
                return [F.group_norm(x, groups, weight, bias, eps).to(grad.dtype)]
            return [torch.batch_norm(x, weight, bias, None, None, True, 0.0, eps, False).to(grad.dtype)]

        # No gradient depends on the bias's value, and PyTorch does not save it.
        with hidden_from_modes(), torch.inference_mode(False):
            ones = torch.ones(x.shape[1], device="cpu", dtype=torch.float32)
        inputs = x, ones if weight is None else weight, ones
        return *fused.gradients_of(ctx, formula, inputs, needed, [grad]), None, None


hide_from_dynamo(_ChannelNorm.backward)


def _fits(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    if x.dim() < 2 or x.numel() < walk.MIN_ELEMENTS:
        return False
    return bias is None if weight is None else weight.is_contiguous()


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    running = running_mean, running_var
    if not (training and fused.needs_backward(x, weight, bias) and fused.can_fuse(x, weight, bias, *running)):
        return None
    with hidden_from_modes():
        if not _fits(x, weight, bias) or fused.needs_backward(*running):
            return None
        results = channels.batch_norm(x, weight, bias, *running, training, momentum, eps, **_FLOAT32)
        return results and _ChannelNorm.apply(x, weight, bias, (None, eps), results)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    if not (fused.needs_backward(x, weight, bias) and fused.can_fuse(x, weight, bias)):
        return None
    with hidden_from_modes():
        # Of an input with gaps, PyTorch may save a copy.
        if not (_fits(x, weight, bias) and x.is_contiguous(memory_format=suggested_format(x))):
            return None
        results = channels.group_norm(x, weight, bias, *_sizes(x), groups, eps, **_FLOAT32)
        return results and _ChannelNorm.apply(x, weight, bias, (groups, eps), results)
