"""`halfwise::matmul` and `halfwise::linear`, which share their gradients and their rule for `vmap`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._backends import products
from .._backends.operands import check_memory
from .._backends.reference import products as reference
from .._internals.tensors import is_ordinary
from ..amp import register_autocast
from .define import call, define_operator, total


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply two tensors, as `torch.matmul` does.

    On a CPU, half products use halfwise's kernels: they are summed in float32 and rounded once. Other dtypes
    and devices use PyTorch's products. You do not need `enable()`.

    Args:
        a: The left factor, of any shape that `torch.matmul` takes.
        b: The right factor.

    Returns:
        A contiguous tensor, in the dtype of the factors or of autocast.

    Raises:
        RuntimeError: `torch.matmul` would raise it, a tensor's storage was freed or shrunk, or a meta tensor
            is mixed with a real one.

    **What `matmul`, `linear` and `mlp` share.** For float weights, all three behave in the same way:

    - They take any device and any float dtype, follow autocast, and raise for the invalid tensors above.
    - Each is a `torch.library` operator in `torch.ops.halfwise`.
    - They have derivatives of any order, in reverse mode and in forward mode.
    - They work under `torch.func`, `torch.compile(fullgraph=True)` and `torch.export`. `FlopCounterMode`
      counts their products.
    - Sparse tensors and tensor subclasses go to PyTorch's own functions.

    When no gradient is needed, calling the function is several microseconds quicker than calling its
    operator. The operator must look for forward-mode tangents, in case a graph has opened a dual level. The
    function looks for them only under `__torch_function__`, or once the process has compiled forward mode
    through one of the three.
    """
    if is_ordinary(a) and is_ordinary(b):
        return call(matmul_op, a, b)
    check_memory(a, b)
    return torch.matmul(a, b)


def _product_gradients(
    a: torch.Tensor, b: torch.Tensor, grad: torch.Tensor, needed: Sequence[bool], operands: Sequence[Any]
) -> list[torch.Tensor | None]:
    """The gradients of `a @ b`. `operands` are from `_describe_operands`; an unused factor may be None."""
    (a_shape, a_by_columns), (b_shape, b_by_columns) = operands
    if len(b_shape) == 1:
        grad, b = grad.unsqueeze(-1), b.unsqueeze(-1) if needed[0] else b
    if len(a_shape) == 1:
        grad, a = grad.unsqueeze(-2), a.unsqueeze(-2) if needed[1] else a
    return [
        _gradient(grad, b.mH, a_shape, a_by_columns) if needed[0] else None,
        _gradient(a.mH, grad, b_shape, b_by_columns) if needed[1] else None,
    ]


def _describe_operands(a: torch.Tensor, b: torch.Tensor) -> list[tuple[torch.Size, bool]]:
    """Each operand's shape, and whether it is stored by columns."""
    return [
        (x.shape, x.dim() == 2 and x.layout is torch.strided and not x.is_contiguous() and x.stride(0) == 1)
        for x in (a, b)
    ]


def _gradient(left: torch.Tensor, right: torch.Tensor, shape: torch.Size, by_columns: bool) -> torch.Tensor:
    """`left @ right`, summed to `shape` and laid out as its operand is, which spares autograd a copy."""
    if left.dim() > 2 or right.dim() > 2:
        left, right = _broadcasts_joined_to_depth(left, right, shape[:-2])
    result = matmul_op(right.mT, left.mT).mT if by_columns else matmul_op(left, right)
    return result if result.dim() == len(shape) == 2 else result.reshape(shape)


def _broadcasts_joined_to_depth(
    left: torch.Tensor, right: torch.Tensor, kept_shape: torch.Size
) -> tuple[torch.Tensor, torch.Tensor]:
    """Make the sum over broadcast dimensions a part of the product, so that it too is rounded once."""
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    rank, added = len(batch), len(batch) - len(kept_shape)
    summed = [dim for dim in range(rank) if dim < added or kept_shape[dim - added] != batch[dim]]
    if not summed:
        return left, right
    kept = [dim for dim in range(rank) if dim not in summed]
    sizes = [batch[dim] for dim in kept]
    depth = math.prod(batch[dim] for dim in summed) * left.shape[-1]

    def stacked(matrices: torch.Tensor) -> torch.Tensor:
        moved = matrices.expand(*batch, -1, -1).permute(*kept, *summed, rank, rank + 1)
        return moved.reshape(*sizes, depth, matrices.shape[-1])

    return stacked(left.mT).mT, stacked(right)


def _unused_factors(a: torch.Tensor, b: torch.Tensor, *others: Any) -> list[int]:
    """The places of the factors that backward does not need, so that a frozen layer frees its input."""
    return [0] * (not b.requires_grad) + [1] * (not a.requires_grad)


class _Derivatives:
    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[torch.Tensor | None]:
        a, b = arguments
        ctx.operands = _describe_operands(a, b)
        return a, b

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        a, b = ctx.saved_tensors
        return _product_gradients(a, b, grad, needed, ctx.operands)

    def jvp(self, ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (a, b), (da, db) = saved, tangents
        return total([None if da is None else matmul_op(da, b), None if db is None else matmul_op(a, db)])


def _mapped_product(a: torch.Tensor, a_dim: int | None, b: torch.Tensor, b_dim: int | None) -> torch.Tensor:
    """`a @ b` under `vmap`, with the mapped dimension first."""
    a_rank, b_rank = a.dim() - (a_dim is not None), b.dim() - (b_dim is not None)
    if a_rank == 0 or b_rank == 0:
        raise RuntimeError(
            f"both arguments to matmul need to be at least 1D, but they are {a_rank}D and {b_rank}D"
        )

    def aligned(x: torch.Tensor, dim: int | None, is_vector: bool, unit: int) -> torch.Tensor:
        x = x if dim is None else x.movedim(dim, 0)
        x = x.unsqueeze(unit) if is_vector else x
        while dim is not None and x.dim() <= max(a_rank, b_rank):
            x = x.unsqueeze(1)
        return x

    result = matmul_op(aligned(a, a_dim, a_rank == 1, -2), aligned(b, b_dim, b_rank == 1, -1))
    result = result.squeeze(-2) if a_rank == 1 else result
    return result.squeeze(-1) if b_rank == 1 else result


def _product_flops(first: Sequence[int], *others: Any, out_shape: Sequence[int]) -> int:
    return 2 * math.prod(out_shape) * first[-1]


matmul_op = define_operator(
    "matmul(Tensor a, Tensor b) -> Tensor",
    kernel=products.matmul,
    fake=reference.matmul,
    derivatives=_Derivatives(),
    vmap=lambda info, dims, a, b: (_mapped_product(a, dims[0], b, dims[1]), 0),
    unused_by_backward=_unused_factors,
    flops=_product_flops,
)
register_autocast(matmul_op)


class _LinearDerivatives:
    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[torch.Tensor | None]:
        x, weight, bias = arguments
        ctx.operands = (x.shape, False), (weight.shape[::-1], weight.dim() == 2)
        ctx.bias_shape = None if bias is None else bias.shape
        ctx.output_shape = output.shape
        return x, weight

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        x, weight = ctx.saved_tensors
        grad_x, grad_transposed = _product_gradients(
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
        result = _mapped_product(x, x_dim, transposed, weight_dim)
    if bias is not None and bias_dim is not None:
        bias = bias.movedim(bias_dim, 0)
        while bias.dim() < result.dim():
            bias = bias.unsqueeze(1)
    return result if bias is None else result + bias


linear_op = define_operator(
    "linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor",
    kernel=products.linear,
    fake=reference.linear,
    derivatives=_LinearDerivatives(),
    vmap=lambda info, dims, *arguments: (mapped_linear(dims, *arguments), 0),
    unused_by_backward=_unused_factors,
    flops=_product_flops,
)
register_autocast(linear_op)
