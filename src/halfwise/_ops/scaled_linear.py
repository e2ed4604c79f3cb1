"""`halfwise::scaled_linear`: a layer whose weights are 8-bit and frozen."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends import products
from .._backends.operands import check_memory, check_meta
from .._backends.reference.activations import ACTIVATIONS, widened
from .._formats import BYTE_DTYPES, FORMATS, name_of
from ..amp._policy import cast_tensor
from .define import call, define_operator, mapped_first, total
from .mlp import check_activation

_FROZEN = "linear: an 8-bit weight can have no gradient. Freeze it with weight.requires_grad_(False)."


def scaled_linear(x: Tensor, weight: Tensor, scale: Any, bias: Tensor | None, activation: str) -> Tensor:
    """`hw.linear` for an 8-bit weight. Autocast leaves the weight and the scale as they are."""
    check_activation("linear", activation)
    if isinstance(scale, int | float):
        scale = torch.full((), scale, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    elif scale is not None and not isinstance(scale, Tensor):
        raise TypeError(f"linear: scale must be a tensor or a number, but is a {type(scale).__name__}")
    elif scale is not None and scale.dim() == 2 and scale.shape[1] == 1:
        scale = scale.squeeze(1)
    bias = None if bias is None else cast_tensor(bias, None)
    return call(scaled_linear_op, cast_tensor(x, None), weight, scale, bias, activation)


def _check(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, activation: str) -> None:
    check_activation("linear", activation)
    if weight.dtype not in BYTE_DTYPES:
        served = ", ".join(map(name_of, BYTE_DTYPES))
        kind = "an 8-bit weight" if weight.dtype.itemsize == 1 else "a weight with a scale"
        raise TypeError(f"linear: {kind} must be one of {served}, but is {name_of(weight.dtype)}")
    for name, tensor in (("x", x), ("scale", scale)):
        if tensor is not None and tensor.dtype not in FORMATS:
            raise TypeError(
                f"linear: {name} must be half, float32 or float64, but is {name_of(tensor.dtype)}"
            )
    if bias is not None and bias.dtype is not x.dtype:
        raise TypeError(f"linear: bias is {name_of(bias.dtype)}, but x is {name_of(x.dtype)}")
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"linear: x is {list(x.shape)} and weight is {list(weight.shape)}, not [..., in] and [out, in]"
        )
    out = weight.shape[0]
    if bias is not None and bias.shape != (out,):
        raise ValueError(f"linear: bias is {list(bias.shape)}, but weight has {out} rows")
    if scale is not None and scale.shape not in ((), (1,), (out,)):
        raise ValueError(
            f"linear: scale is {list(scale.shape)}, but must be one number, or [{out}] or [{out}, 1] for "
            "weight's rows"
        )
    check_meta("linear", x, weight, scale, bias)
    for name, tensor in (("x", x), ("weight", weight), ("scale", scale), ("bias", bias)):
        if tensor is not None and (tensor.device != x.device or tensor.layout is not torch.strided):
            raise RuntimeError(
                f"linear: {name} must be dense and on {x.device}, but is {tensor.layout} on {tensor.device}"
            )


def _kernel(*arguments: Any) -> Tensor:
    _check(*arguments)
    return products.scaled_linear(*arguments)


def _fake(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    _check(x, weight, *others)
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _sums(x: Tensor, weight: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """The layer before its activation, unrounded."""
    return scaled_linear_op(widened(x), weight, scale, None if bias is None else widened(bias), "none")


class _Derivatives:
    """In float32, with one rounding each. gelu and silu compute the layer again, for their input."""

    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[Tensor | None]:
        x, weight, scale, bias, ctx.activation = arguments
        ctx.dtype, ctx.shape = x.dtype, output.shape
        needs_output = ctx.activation != "none" and not ACTIVATIONS[ctx.activation].keeps_input
        return x, weight, scale, bias, output if needs_output else None

    def _times_slope(self, ctx: Any, saved: Sequence[Any], flowing: Tensor) -> Tensor:
        if ctx.activation == "none":
            return flowing
        return flowing * ACTIVATIONS[ctx.activation].slope(
            _sums(*saved[:4]) if saved[4] is None else widened(saved[4])
        )

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        if needed[1]:
            raise RuntimeError(_FROZEN)
        x, weight, scale, bias, _ = saved = ctx.saved_tensors
        check_memory(grad, *saved)
        grad = self._times_slope(ctx, saved, widened(grad))
        return (
            _sums(grad if scale is None else grad * scale.to(grad.dtype), weight.t()).to(ctx.dtype)
            if needed[0]
            else None,
            None,
            (grad * _sums(x, weight)).sum_to_size(scale.shape).to(scale.dtype) if needed[2] else None,
            grad.sum_to_size(bias.shape).to(ctx.dtype) if needed[3] else None,
            None,
        )

    def jvp(self, ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (x, weight, scale, *_), (dx, dweight, dscale, dbias, _) = saved, tangents
        if dweight is not None:
            raise RuntimeError(_FROZEN)
        terms = [
            None if dx is None else _sums(dx, weight, scale),
            None if dscale is None else _sums(x, weight, dscale),
            None if dbias is None else widened(dbias).expand(ctx.shape).clone(),
        ]
        return self._times_slope(ctx, saved, total(terms)).to(ctx.dtype)


def _unused(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, activation: str
) -> list[int]:
    if ACTIVATIONS[activation].keeps_input or (scale is not None and scale.requires_grad):
        return []
    return [0] if x.requires_grad else [0, 1, 2]


def _vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    *tensors, activation = arguments
    if all(dim is None for dim in dims[1:]) and tensors[0].dim() > 1:
        return scaled_linear_op(tensors[0].movedim(dims[0], 0), *arguments[1:]), 0
    # An ensemble of layers.
    size = info.batch_size
    columns = [
        [None] * size if x is None else mapped_first(x, dim, size)
        for x, dim in zip(tensors, dims, strict=False)
    ]
    return torch.stack([scaled_linear_op(*layer, activation) for layer in zip(*columns, strict=True)]), 0


scaled_linear_op = define_operator(
    "scaled_linear(Tensor x, Tensor weight, Tensor? scale, Tensor? bias, str activation) -> Tensor",
    kernel=_kernel,
    fake=_fake,
    derivatives=_Derivatives(),
    vmap=_vmap,
    unused_by_backward=_unused,
    flops=lambda x, *others, out_shape: 2 * math.prod(out_shape) * x[-1],
)
