"""Rarer operators, computed by PyTorch's kernels for a wider dtype, and rounded once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._backends.operands import check_storages
from .._formats import round_once
from .._internals import autograd, onednn
from .._internals.dispatch import cpu_kernel, without_autocast
from .._internals.operators import OpOverload, aten_operator
from .._sizes import ceil_div
from . import pieces, whole

# Pooling windows that overlap no more than this, as in ResNet's 3 × 3 by 2, stay in PyTorch's half kernel.
_FEW_TERMS = 4
# Their median is among the points, whatever outliers there are.
_FEW_POINTS = 9


def in_float32(
    name: str, only: Callable[..., bool] | None, batched: bool, /, *arguments: Any, **keywords: Any
) -> Any:
    """Compute the named operator in float32, unless `only` says that this call has no long sum.

    If `batched`, items along every tensor's first dimension are separate, and a few are widened at a time.
    """
    if only and not only(*arguments, **keywords):
        return None
    return _by_pieces(cpu_kernel(aten_operator(name)), batched, *arguments, **keywords)


def resized_backward(name: str, grad: torch.Tensor, sizes: Any, shape: Sequence[int], *others: Any) -> Any:
    """As `in_float32`, for a backward pass that is told the input's shape, with its batch."""

    def kernel(part: torch.Tensor) -> torch.Tensor:
        return cpu_kernel(aten_operator(name))(part, sizes, [len(part), *shape[1:]], *others)

    return _by_pieces(kernel, True, grad) if grad.shape[:1] == tuple(shape[:1]) else None


def _by_pieces(kernel: Callable[..., Any], batched: bool, /, *arguments: Any, **keywords: Any) -> Any:
    dtype = arguments[0].dtype
    tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.Tensor)]
    if any(x.is_floating_point() and x.dtype is not dtype for x in tensors):
        return None
    check_storages(*tensors)
    # Without a batch, the first dimension can be one that is summed over, as in `fold`.
    batched = batched and tensors[0].dim() > 2 and all(x.dim() and len(x) == len(tensors[0]) for x in tensors)

    def compute(piece: Any) -> Any:
        return kernel(*(pieces.part_of(x, piece) for x in arguments), **keywords)

    try:
        with without_autocast():
            results = pieces.joined(compute, tensors, dtype) if batched else None
            return whole.rounded(compute(...), dtype) if results is None else results
    except (RuntimeError, IndexError, ValueError):
        return None  # for PyTorch to raise, about the call as it was made


def windows_overlap(
    dims: int, grad: torch.Tensor, x: torch.Tensor, size: Sequence[int], stride: Sequence[int], *rest: Any
) -> bool:
    """Whether many windows hold one element. A list of one number stands for every dimension."""
    if not stride or min(stride) < 1:
        return False
    sizes, strides = ((list(numbers) * dims)[:dims] for numbers in (size, stride))
    return math.prod(map(ceil_div, sizes, strides)) > _FEW_TERMS


def dilated_windows_overlap(
    dims: int,
    grad: torch.Tensor,
    x: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    *rest: Any,
) -> bool:
    """As `windows_overlap`. Dilated windows can interleave, whatever their stride."""
    return windows_overlap(dims, grad, x, size, stride if set(dilation) == {1} else [1])


def pooled_upward(dims: int, grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> bool:
    """Whether adaptive pooling enlarges. Otherwise an element is in at most two windows a dimension."""
    return any(after > before for after, before in zip(grad.shape[-dims:], x.shape[-dims:], strict=False))


def adds_segments(data: torch.Tensor, reduce: str, **others: Any) -> bool:
    return reduce in ("sum", "mean")


def has_exact_products(*arguments: Any) -> bool:
    """Whether float32 products keep all their bits. The precision flags must not cost float16 any."""
    return not onednn.reduces_float32_products()


def in_float64(name: str, first: Any, second: Any, **keywords: Any) -> torch.Tensor:
    """Compute the named elementwise operator in float64. One operand may be a number."""
    check_storages(*(x for x in (first, second) if isinstance(x, torch.Tensor)))
    return round_once(
        aten_operator(name)(_doubled(first), _doubled(second), **keywords), torch.result_type(first, second)
    )


def _doubled(operand: Any) -> torch.Tensor:
    """The operand as float64.

    A number is not rounded to half on the way: a degree of 257 would become 256.
    """
    if isinstance(operand, torch.Tensor):
        return operand.double()
    return torch.scalar_tensor(operand, dtype=torch.float64, device="cpu")


def recorded_zeta(x: Any, q: Any) -> torch.Tensor | None:
    """ζ(x, q) with its derivative by q in float64. In −x ζ(x + 1, q), a half x + 1 would lose digits."""
    if not (autograd.is_transformed() or (isinstance(q, torch.Tensor) and q.requires_grad)):
        return None
    exact, dtype = torch.special.zeta(_doubled(x), _doubled(q)), torch.result_type(x, q)
    # Moved onto the rounded value by a constant, so that the cast is exact and autograd passes through.
    correction = round_once(exact.detach(), dtype).double() - exact.detach()
    return (exact + correction.nan_to_num(0, 0, 0)).to(dtype)


def truncated_quotient(first: Any, second: Any, *, rounding_mode: str | None) -> torch.Tensor | None:
    """PyTorch rounds the quotient before it truncates it, so that 299 / 300 gives 1."""
    return (
        in_float64("div.Tensor_mode", first, second, rounding_mode="trunc")
        if rounding_mode == "trunc"
        else None
    )


def distances(
    op: OpOverload, dtype: torch.dtype, x: torch.Tensor, y: torch.Tensor, p: float = 2, *mode: Any
) -> Any:
    """Euclidean ones come from |x|² − 2xy + |y|², which cancels less about an origin among the points."""
    if (
        p == 2
        and x.dim() == y.dim() > 1
        and x.numel()
        and x.shape[:-2] == y.shape[:-2]
        and x.shape[-1] == y.shape[-1]
    ):
        origin = x.detach()[..., :_FEW_POINTS, :].median(-2, keepdim=True).values.nan_to_num(0, 0, 0)
        x, y = x - origin, y - origin
    return op(x, y, p, *mode) if has_exact_products() else op(x.double(), y.double(), p, *mode)


def made_in_float64(op: OpOverload, /, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """A factory's result, rounded once. PyTorch counts the positions in half."""
    dtype = keywords.pop("dtype", None) or torch.get_default_dtype()
    return round_once(op(*arguments, **keywords, dtype=torch.float64), dtype)


def spaced(
    function: Callable[..., torch.Tensor], /, *arguments: Any, out: torch.Tensor
) -> torch.Tensor | None:
    """The `out=` form of `linspace` or `logspace`, which their other forms call."""
    steps = arguments[2]
    if steps < 1 or out.numel() not in (0, steps) or any(isinstance(each, complex) for each in arguments):
        return None
    check_storages(out)
    result = round_once(function(*arguments, dtype=torch.float64, device="cpu"), out.dtype)
    return out.copy_(result.view(out.shape)) if out.numel() else out.resize_(steps).copy_(result)
