"""Which back end computes `matmul` and `linear`."""

import torch

from .._formats import FLOAT32_AND_HALF, HALF_DTYPES
from .cpu.gemm import Form, product, scaled_product
from .operands import check_memory, check_storages
from .reference import products as reference


def _is_dense_cpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not (_is_dense_cpu(a) and _is_dense_cpu(b)):
        check_memory(a, b)
        return reference.matmul(a, b)
    half = a.dtype in HALF_DTYPES
    result = product(Form.MATMUL, as_one_matrix(a) if b.dim() <= 2 else a, b) if half else None
    if result is None:
        check_storages(a, b)
        if half and b.dim() > 2 and max(a.dim(), b.dim()) > 4:
            result = _with_batches_copied(a, b)
    return reference.matmul(a, b) if result is None else result


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if _is_dense_cpu(x) and _is_dense_cpu(weight) and (bias is None or _is_dense_cpu(bias)):
        # Which other shapes of bias PyTorch takes depends on how it happens to compute the product.
        usual = weight.dim() <= 2 if bias is None else weight.dim() == 2 and (bias.dim() <= 1 or x.dim() == 2)
        if usual and x.dtype in HALF_DTYPES:
            form = Form.LINEAR if weight.dim() == 2 else Form.MATMUL
            if (result := product(form, as_one_matrix(x), weight, bias)) is not None:
                return result
        check_storages(x, weight, bias)
    else:
        check_memory(x, weight, bias)
    return reference.linear(x, weight, bias)


def scaled_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    activation: str,
) -> torch.Tensor:
    """A layer with 8-bit weights, whose arguments have been checked."""
    if x.is_cpu and x.dtype in FLOAT32_AND_HALF and (scale is None or scale.dtype in FLOAT32_AND_HALF):
        result = scaled_product(Form.LINEAR, as_one_matrix(x), weight, scale, bias, x.dtype, activation)
        if result is not None:
            return result
    check_memory(x, weight, scale, bias)
    return reference.scaled_linear(x, weight, scale, bias, activation)


def as_one_matrix(stack: torch.Tensor) -> torch.Tensor:
    """A stack made contiguous. The copy costs less than reading the other operand again for each matrix."""
    if stack.dim() <= 2 or stack.is_contiguous():
        return stack
    check_storages(stack)
    return stack.contiguous()


def _with_batches_copied(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor | None:
    """The product of many batch dimensions.

    The kernels step through two, but contiguous ones count as one.
    """
    if a.dim() == 0:
        return None
    try:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except RuntimeError:
        return None
    if a.dim() > 2:
        a = a.expand(*batch, -1, -1).contiguous()
    return product(Form.MATMUL, a, b.expand(*batch, -1, -1).contiguous())
