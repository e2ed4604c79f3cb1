"""Rarer operators, computed by PyTorch's kernels for a wider dtype, and rounded once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._backends.operands import check_storages
from .._backends.strides import is_dense
from .._formats import HALF_DTYPES, round_once
from .._internals import autograd, onednn
from .._internals.dispatch import cpu_kernel, without_autocast
from .._internals.operators import OpOverload, aten_operator
from .._internals.tensors import suggested_format
from .._sizes import ceil_div

# Of the inputs in a piece, unless that would leave a thread without an item.
_PIECE_ELEMENTS = 1 << 20
# Pooling windows that overlap no more than this, as in ResNet's 3 × 3 by 2, stay in PyTorch's half kernel.
_FEW_TERMS = 4


def in_float32(
    name: str, only: Callable[..., bool] | None, batched: bool, /, *arguments: Any, **keywords: Any
) -> Any:
    """Compute the named operator in float32, unless `only` says that this call has no long sum.

    If `batched`, items along every tensor's first dimension are separate, and a few are widened at a time.
    """
    if only and not only(*arguments, **keywords):
        return None
    kernel, dtype = cpu_kernel(aten_operator(name)), arguments[0].dtype
    tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.Tensor)]
    if any(not x.numel() or (x.is_floating_point() and x.dtype is not dtype) for x in tensors):
        return None
    check_storages(*tensors)
    # Without a batch, the first dimension can be one that is summed over, as in `fold`.
    batched = batched and tensors[0].dim() > 2 and all(x.dim() and len(x) == len(tensors[0]) for x in tensors)
    items = len(tensors[0]) if batched else 1
    at_once = max(torch.get_num_threads(), _PIECE_ELEMENTS * items // sum(x.numel() for x in tensors))
    results: list[torch.Tensor | None] = []
    for first in range(0, items, at_once):
        piece = slice(first, first + at_once) if items > at_once else ...
        try:
            with without_autocast():
                parts = kernel(*(_widened(x, piece) for x in arguments), **keywords)
        except (RuntimeError, IndexError, ValueError):
            return None  # for PyTorch to raise, about the call as it was made
        parts = parts if isinstance(parts, tuple) else (parts,)
        if piece is ...:
            results = [None if part is None else part.to(dtype) for part in parts]
            break
        results = results or [None if part is None else _for_all(part, items, dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            if result is not None:
                result[piece] = part
    return results[0] if len(results) == 1 else tuple(results)


def _widened(argument: Any, piece: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    part = argument[piece]
    if part.dtype not in HALF_DTYPES:
        return part
    # Results follow the memory format that an input suggests, which closing its gaps could change.
    has_gaps = not is_dense(part.shape, part.stride())
    return part.to(torch.float32, memory_format=suggested_format(part) if has_gaps else torch.preserve_format)


def _for_all(part: torch.Tensor, items: int, dtype: torch.dtype) -> torch.Tensor:
    """Room for every item, each laid out as those of `part` are."""
    item = torch.empty_like(part[0], device="meta")
    return part.new_empty_strided((items, *item.shape), (item.numel(), *item.stride()), dtype=dtype)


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


def in_float64(name: str, first: Any, second: Any) -> torch.Tensor:
    """Compute the named elementwise operator in float64. One operand may be a number."""
    check_storages(*(x for x in (first, second) if isinstance(x, torch.Tensor)))
    return round_once(
        aten_operator(name)(_doubled(first), _doubled(second)), torch.result_type(first, second)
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
