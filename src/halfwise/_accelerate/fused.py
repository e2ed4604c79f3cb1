"""What the fused layers share. Each stands for many of PyTorch's operators, and only in plain eager code.

A layer saves no tensor of the caller's that those operators would not have saved. The caller may write to
such a tensor before backward, or have made it under `inference_mode`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from .._backends.operands import check_storages
from .._internals import autograd, checkpoint, interception
from .._internals.tensors import is_plain_cpu
from .recomputation import as_in_forward


def can_fuse(*tensors: torch.Tensor | None) -> bool:
    """Whether a fused kernel may run: the tensors are plain, and nothing traces or watches the call.

    A recomputation may get True under a dispatch mode, so the kernel runs `hidden_from_modes`.
    """
    if autograd.is_transformed():
        return False
    with interception.hidden_from_modes():
        are_plain = all(x is None or (is_plain_cpu(x) and not autograd.has_tangent(x)) for x in tensors)
    return are_plain and as_in_forward(can_fuse, not interception.is_watched())


def needs_backward(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and autograd.any_requires_grad(*tensors)


def copy_of(x: torch.Tensor) -> torch.Tensor:
    """A contiguous copy to save."""
    check_storages(x)
    return x.clone(memory_format=torch.contiguous_format)


def save_for_backward(ctx: Any, *tensors: torch.Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)  # where no gradient arrives, PyTorch passes none on
    ctx.saved_as, ctx.is_checkpointed = _kinds(tensors), any(checkpoint.places())


def _kinds(tensors: Sequence[torch.Tensor | None]) -> list[object]:
    return [None if x is None else (x.dtype, x.shape) for x in tensors]


def can_fuse_backward(ctx: Any, saved: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> bool:
    """Whether the backward kernel may run.

    It may not if the pass is recorded, batched or watched, or if a hook gave back other kinds of tensor.
    """
    if torch.is_grad_enabled() or not can_fuse(*saved, *grads) or _kinds(saved) != ctx.saved_as:
        return False
    check_storages(*saved, *grads)
    return True


def gradients_of(
    ctx: Any,
    formula: Callable[..., Sequence[torch.Tensor]],
    inputs: Sequence[torch.Tensor],
    needed: Sequence[bool],
    grads: Sequence[torch.Tensor],
) -> list[torch.Tensor | None]:
    """The `needed` gradients, by running `formula`, the layer in PyTorch's operators, under autograd."""
    recorded = torch.is_grad_enabled()
    # A mode that counts work sees this run only in place of a recomputation, which was hidden from it.
    hiding = nullcontext if ctx.is_checkpointed else interception.hidden_from_modes
    with torch.inference_mode(False), torch.enable_grad(), hiding():
        # Views, so that a tensor which is given twice gets a gradient for each use.
        views = [
            x.view_as(x) if x.requires_grad else x.detach().requires_grad_(is_needed)
            for x, is_needed in zip(inputs, needed, strict=True)
        ]
        outputs = formula(*views)
    wanted = [view for view, is_needed in zip(views, needed, strict=True) if is_needed]
    outputs, grads = zip(
        *((y, grad) for y, grad in zip(outputs, grads, strict=True) if y.numel()), strict=True
    )
    results = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=recorded, allow_unused=True))
    return [next(results) if is_needed else None for is_needed in needed]
