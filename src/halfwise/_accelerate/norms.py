"""The norms above autograd, where their statistics are kept from being rounded.

With half parameters, PyTorch's norms round their mean and deviation. With float32 ones they do not.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.cpu.lines import walk
from .._backends.cpu.norms import channels, layer
from .._backends.operands import check_storages
from .._backends.strides import contiguous_strides
from .._internals import autograd
from .._internals.dispatch import hide_from_dynamo, without_autocast
from .._internals.interception import hidden_from_modes
from .._internals.operators import OpOverload, argument_names
from . import fused, whole

_RUNNING = ("running_mean", "running_var")
_PARAMETERS = ("weight", "bias", *_RUNNING)
_DEFAULT_EPS = torch.finfo(torch.float32).eps


def recorded(op: OpOverload, /, *arguments: Any) -> Any:
    """One of ATen's norms, which give the output and then statistics."""
    # A compiler rounds the statistics whatever the parameters are, and a tangent would get their dtype.
    if whole.is_traced(arguments[0]) or autograd.is_transformed():
        return _in_float32(op, arguments, widens_input=True)
    return _in_float32(op, arguments) if whole.is_differentiated(*arguments) else None


def batch_norm(op: OpOverload, /, *arguments: Any) -> Any:
    """Below autograd. Unlike the other norms, PyTorch's rounds the statistics before it uses them."""
    given = dict(zip(argument_names(op), arguments, strict=True))
    if len(given) == 8 and (results := channels.batch_norm(*arguments)):
        return results
    return _in_float32(op, arguments) if given.get("training", True) else None


def _in_float32(op: OpOverload, arguments: Sequence[Any], widens_input: bool = False) -> Any:
    given = dict(zip(argument_names(op), arguments, strict=True))
    x, parameters = arguments[0], {name: given[name] for name in _PARAMETERS if given.get(name) is not None}
    kept_as = next(iter(parameters.values()), x).dtype
    if kept_as not in (x.dtype, torch.float32) or any(
        each.dtype is not kept_as for each in parameters.values()
    ):
        return None
    if (kept_as is torch.float32 and not widens_input) or not whole.are_dense(x, *parameters.values()):
        return None
    if not (whole.is_traced(x) or x.numel()):  # a traced size may depend on the data
        return None
    if any(0 in parameters[name].stride() for name in parameters.keys() & _RUNNING):
        return None
    wide = given | {name: each.float() for name, each in parameters.items()}
    if widens_input:
        wide["input"] = x.float()
    elif "weight" not in parameters:  # PyTorch's backward tells by the weight
        wide["weight"] = x.new_ones(given.get("normalized_shape", x.shape[1:2]), dtype=torch.float32)
    is_updated = kept_as is not torch.float32 and given.get("training", True)
    try:
        with without_autocast():
            out, *statistics = op(*wide.values())
    finally:  # a checkpoint ends its recomputation by raising, after the kernel has run
        for name in parameters.keys() & _RUNNING if is_updated else ():
            # PyTorch's kernel does not count this write, so a graph that has saved the tensor stays valid.
            (given[name] if widens_input else given[name].data).copy_(wide[name])
    return out.to(x.dtype), *whole.rounded(statistics, kept_as)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: Sequence[int], eps: float, x: Tensor, weight: Tensor | None) -> Tensor:
        out, *statistics = layer.forward(x, shape, weight, None, eps)
        fused.save_for_backward(ctx, x, weight, *statistics)
        ctx.settings = shape, eps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        x, weight, mean, rstd = saved = ctx.saved_tensors
        (shape, eps), needed = ctx.settings, ctx.needs_input_grad[2:]
        # PyTorch lays its gradient out as the upstream one is.
        if fused.can_fuse_backward(ctx, saved, [grad]) and grad.stride() == x.stride():
            with hidden_from_modes():
                results: Any = layer.backward(
                    grad, x, shape, mean, rstd, weight, None, (*needed, False), centres=False
                )
            return None, None, *results[:2]

        def formula(x: Tensor, weight: Tensor | None = None) -> list[Tensor]:
            return [torch.rms_norm(x.float(), shape, whole.widened(weight), eps)]

        count = 1 if weight is None else 2
        return (
            None,
            None,
            *fused.gradients_of(ctx, formula, saved[:count], needed[:count], [grad]),
            *[None] * (2 - count),
        )


hide_from_dynamo(_RmsNorm.backward)


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    """PyTorch's is right, but makes several float32 copies of `x`. Its backward reads those, and not `x`."""
    if not fused.can_fuse(x, weight):
        return None
    with hidden_from_modes():
        if x.numel() < walk.MIN_ELEMENTS or layer.fits(x, shape, weight) is not x.dtype:
            return None
        if x.stride() != contiguous_strides(x.shape) or not (weight is None or weight.is_contiguous()):
            return None
        eps = _DEFAULT_EPS if eps is None else eps
        if not fused.needs_backward(x, weight):
            return layer.forward(x, shape, weight, None, eps)[0]
        check_storages(x, weight)
        return _RmsNorm.apply(shape, eps, x.clone(), None if weight is None else weight.clone())
