"""Log-softmax and cross entropy, whose backward passes start from the logits.

PyTorch's start from the rounded log-probabilities, which in bfloat16 makes each probability up to 3% off.
It does not save the logits, so the caller may change them, and these layers keep a copy.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._backends.cpu.lines import cross_entropy as kernels
from .._backends.cpu.lines import softmax, walk
from .._backends.cpu.lines.cross_entropy import Losses, Targets
from .._internals.aten import LOG_SOFTMAX
from .._internals.dispatch import hide_from_dynamo
from .._internals.interception import hidden_from_modes
from . import fused, whole
from .sums import MEAN, NONE, SUM

_CROSS_ENTROPY = torch.ops.aten.cross_entropy_loss.default


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Any:
        fused.save_for_backward(ctx, x)
        ctx.dim = dim
        return softmax.log_softmax(x, dim, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        saved = ctx.saved_tensors
        if fused.can_fuse_backward(ctx, saved, [grad]):
            with hidden_from_modes():
                return softmax.log_softmax_backward(grad, saved[0], ctx.dim), None
        return fused.gradients_of(ctx, lambda x: [x.float().log_softmax(ctx.dim)], saved, [True], [grad])[
            0
        ], None


def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if half_to_float or not whole.is_differentiated(x):
        return None
    if not (fused.can_fuse(x) and walk.shape_along(x, dim)):
        return whole.call(LOG_SOFTMAX, x, dim, False)
    with hidden_from_modes():
        return _LogSoftmax.apply(fused.copy_of(x), dim)


class _CrossEntropy(torch.autograd.Function):
    """It records losses that are already computed, since only the kernel finds a class out of range."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, targets: Targets, reduction: int, losses: Losses) -> Tensor:
        fused.save_for_backward(ctx, x, targets.target, targets.weight, losses.statistics)
        ctx.settings = reduction, targets.ignore_index, targets.smoothing
        ctx.share = 1.0 if reduction != MEAN else 1 / losses.divisor if losses.divisor else math.inf
        dtype, dim = torch.promote_types(x.dtype, targets.target.dtype), kernels.class_dim(x)
        if reduction == NONE:
            return losses.each().view((*x.shape[:dim], *x.shape[dim + 1 :])).to(dtype, copy=True)
        return torch.scalar_tensor(losses.total * ctx.share, dtype=torch.float64, device="cpu").to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        x, target, weight, statistics = saved = ctx.saved_tensors
        reduction, *settings = ctx.settings
        if fused.can_fuse_backward(ctx, saved, [grad]):
            with hidden_from_modes():
                upstream = grad.float().contiguous() if reduction == NONE else grad.item() * ctx.share
                return (
                    kernels.backward(upstream, x, Targets(target, weight, *settings), statistics),
                    None,
                    None,
                    None,
                )

        def formula(x: Tensor) -> list[Tensor]:
            return [_CROSS_ENTROPY(*whole.widened([x, target, weight]), *ctx.settings)]

        return fused.gradients_of(ctx, formula, [x], [True], [grad])[0], None, None, None


hide_from_dynamo(_LogSoftmax.backward)
hide_from_dynamo(_CrossEntropy.backward)


def _fits(x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> bool:
    """Whether the call is valid, but for the values of class indices, and the kernels take it."""
    dim = kernels.class_dim(x)
    if not walk.shape_along(x, dim) or fused.needs_backward(target, weight):
        return False
    if weight is not None and (weight.dtype, weight.shape) != (x.dtype, (x.shape[dim],)):
        return False
    if target.shape == x.shape:
        return target.dtype in (x.dtype, torch.float32) and ignore_index < 0
    return target.dtype is torch.int64 and target.shape == (*x.shape[:dim], *x.shape[dim + 1 :])


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Any:
    if reduction not in (NONE, MEAN, SUM) or not 0 <= smoothing <= 1:
        return None
    if not (fused.can_fuse(x, target, weight) and _fits(x, target, weight, ignore_index)):
        call = x, target, weight, reduction, ignore_index, smoothing
        return whole.call(_CROSS_ENTROPY, *call)
    with hidden_from_modes():
        if fused.needs_backward(x):
            x, weight = fused.copy_of(x), None if weight is None else fused.copy_of(weight)
            # With smoothing or gaps, PyTorch saves a tensor of its own, and not the caller's.
            target = fused.copy_of(target) if smoothing or not target.is_contiguous() else target
        targets = Targets(target, weight, ignore_index, smoothing)
        losses = kernels.forward(x, targets)
        return losses and _CrossEntropy.apply(x, targets, reduction, losses)


def traced_backward(grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor | None:
    """Softmax's backward as the kernel computes it, for a compiler to fuse."""
    if not (whole.is_traced(grad) and grad.dtype is y.dtype is input_dtype and whole.are_dense(grad, y)):
        return None
    upstream, shares = grad.float(), y.float()
    weighted, total = (upstream * shares).sum(dim, keepdim=True), shares.sum(dim, keepdim=True)
    mean = weighted / total.where((total - 1).abs() <= torch.finfo(y.dtype).eps, 1)
    return (shares * (upstream - mean)).to(y.dtype).contiguous()
