"""Calls that are widened as a whole, in view of autograd, so that backward starts from unrounded values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.operands import check_memory
from .._backends.strides import extent, is_dense
from .._containers import tensors_in
from .._formats import HALF_DTYPES
from .._internals import autograd
from .._internals.dispatch import hide_from_dynamo, without_autocast
from .._internals.interception import is_watched
from .._internals.tensors import TRACING_TENSOR_TYPES, is_plain_cpu

# Gaps are closed where they would make a copy this many times as large, unless it is still small.
_MOST_SPREAD, _SMALL_EXTENT = 4, 1 << 16


class _WithSameStrides(torch.autograd.Function):
    """A copy with the same gaps and repeats, since those decide how the results are laid out."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, wide: torch.dtype) -> Tensor:
        ctx.dtype, stretch = x.dtype, x.as_strided((extent(x.shape, x.stride()),), (1,))
        ctx.set_materialize_grads(False)
        return stretch.to(wide).as_strided_(x.shape, x.stride())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad.to(ctx.dtype), None


hide_from_dynamo(_WithSameStrides.backward)


def _widened(x: Tensor, wide: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling() or is_watched() or not is_plain_cpu(x) or is_dense(x.shape, x.stride()):
        return x.to(wide)
    is_near = extent(x.shape, x.stride()) <= max(_MOST_SPREAD * x.numel(), _SMALL_EXTENT)
    return _WithSameStrides.apply(x, wide) if is_near and not autograd.is_transformed() else x.to(wide)


def widened(argument: Any, wide: torch.dtype = torch.float32) -> Any:
    """An argument with `wide` in place of half, whether it is a tensor, a list of them or a dtype."""
    if isinstance(argument, list):
        return [widened(item, wide) for item in argument]
    if isinstance(argument, Tensor):
        return _widened(argument, wide) if argument.dtype in HALF_DTYPES else argument
    return wide if isinstance(argument, torch.dtype) and argument in HALF_DTYPES else argument


def rounded(results: Any, dtype: torch.dtype) -> Any:
    if isinstance(results, tuple | list):
        return (list if isinstance(results, list) else tuple)(rounded(result, dtype) for result in results)
    return results.to(dtype) if results.is_floating_point() else results


def are_dense(*tensors: Tensor) -> bool:
    """Whether they can be widened. Not for an exported program, which keeps the operators as written."""
    if torch.compiler.is_exporting() or any(x.layout is not torch.strided or x.is_nested for x in tensors):
        return False
    check_memory(*tensors)
    return True


def call(
    op: Callable[..., Any],
    wide: torch.dtype,
    only: Callable[..., bool] | None,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """`op` of wider copies, with its results rounded once.

    None if `only` says that half is enough, or the call has a dtype besides its half one.
    """
    if only and not only(*arguments, **keywords):
        return None
    given = (*arguments, *keywords.values())
    tensors = tensors_in(given)
    dtypes = {x.dtype for x in tensors if x.is_floating_point() or x.is_complex()}
    dtypes |= {each for each in given if isinstance(each, torch.dtype)}
    if len(dtypes) != 1 or complex in map(type, given) or not are_dense(*tensors):
        return None
    positional, named = (
        widened(list(arguments), wide),
        {name: widened(x, wide) for name, x in keywords.items()},
    )
    try:
        with without_autocast():
            results = op(*positional, **named)
    except RuntimeError as error:
        if "dtype" not in str(error):
            raise
        return None  # for PyTorch to name the dtype that it was given
    return rounded(results, dtypes.pop())


def is_differentiated(*arguments: Any, **keywords: Any) -> bool:
    """Whether a derivative of the call may be taken."""
    return autograd.is_transformed() or (torch.is_grad_enabled() and autograd.any_requires_grad(*arguments))


def is_traced(x: Tensor, *others: Any, **keywords: Any) -> bool:
    """Whether a compiler will write its own code for the call."""
    return type(x) in TRACING_TENSOR_TYPES


def is_other_norm(x: Tensor, order: Any = 2, *others: Any, **keywords: Any) -> bool:
    """Whether a norm's derivative may be taken, and has powers, or ties that rounding could make."""
    return order != 2 and is_differentiated(x)


def is_long_reduction(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **keywords: Any
) -> bool:
    return reduce in ("sum", "prod", "mean")


def needs_wide_reduction(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **keywords: Any
) -> bool:
    """`index_reduce` is served below autograd, but its derivative and a compiler would work in half."""
    return reduce in ("prod", "mean") and (is_traced(x) or is_differentiated(x, source))


def keeps_its_dtype(x: Tensor, *others: Any, **keywords: Any) -> bool:
    """Whether autocast leaves the dtype of a product inside the operator as it is."""
    return not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") is x.dtype
