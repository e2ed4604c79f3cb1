"""`halfwise::linear`."""

from collections.abc import Sequence
from typing import Any

import torch

from .._backends import products
from .._backends.reference import products as reference
from ..amp import register_autocast
from .define import define_operator, total
from .matmul import mapped_product, product_flops, product_gradients, unused_factors


class _Derivatives:
    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[torch.Tensor | None]:
        x, weight, bias = arguments
        ctx.operands = (x.shape, False), (weight.shape[::-1], weight.dim() == 2)
        ctx.bias_shape = None if bias is None else bias.shape
        ctx.output_shape = output.shape
        return x, weight

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        x, weight = ctx.saved_tensors
        grad_x, grad_transposed = product_gradients(
            x, weight.t() if needed[0] else weight, grad, needed, ctx.operands
        )
        return (
            grad_x,
            None if grad_transposed is None else grad_transposed.t(),
            grad.sum_to_size(ctx.bias_shape) if needed[2] else None,
        )

    def jvp(self, ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (x, weight), (dx, dweight, dbias) = saved, tangents
        if dx is None and dweight is None:
            return dbias.expand(ctx.output_shape).clone(memory_format=torch.contiguous_format)
        return total(
            [
                None if dx is None else linear_op(dx, weight, dbias),
                None if dweight is None else linear_op(x, dweight, dbias if dx is None else None),
            ]
        )


def mapped_linear(
    dims: Sequence[int | None], x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`linear` under `vmap`, with the mapped dimension first."""
    x_dim, weight_dim, bias_dim = (*dims, None)[:3]
    if x_dim is not None and weight_dim is None and bias_dim is None and x.dim() > 1:
        return linear_op(x.movedim(x_dim, 0), weight, bias)
    if weight_dim is not None:
        weight, weight_dim = weight.movedim(weight_dim, 0), 0
    transposed = weight.mT if weight.dim() - (weight_dim is not None) == 2 else weight
    if x_dim is None and weight_dim is None:
        result = linear_op(x, weight).unsqueeze(0)
    else:
        result = mapped_product(x, x_dim, transposed, weight_dim)
    if bias is not None and bias_dim is not None:
        bias = bias.movedim(bias_dim, 0)
        while bias.dim() < result.dim():
            bias = bias.unsqueeze(1)
    return result if bias is None else result + bias


linear_op = define_operator(
    "linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor",
    kernel=products.linear,
    fake=reference.linear,
    derivatives=_Derivatives(),
    vmap=lambda info, dims, *arguments: (mapped_linear(dims, *arguments), 0),
    unused_by_backward=unused_factors,
    flops=product_flops,
)
register_autocast(linear_op)
