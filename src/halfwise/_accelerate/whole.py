"""Calls that are widened as a whole, in view of autograd, so that backward starts from unrounded values."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.operands import check_memory
from .._backends.strides import extent, is_dense
from .._containers import tensors_in
from .._formats import HALF_DTYPES
from .._internals import autograd
from .._internals.aten import stored_entries
from .._internals.dispatch import hide_from_dynamo, without_autocast
from .._internals.interception import is_watched
from .._internals.tensors import TRACING_TENSOR_TYPES, is_plain_cpu
from . import pieces

_LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr)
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
        if argument.dtype is torch.complex32:
            return argument.to(torch.complex64)
        return _widened(argument, wide) if argument.dtype in HALF_DTYPES else argument
    return wide if isinstance(argument, torch.dtype) and argument in HALF_DTYPES else argument


def rounded(results: Any, dtype: torch.dtype) -> Any:
    if isinstance(results, tuple | list):
        return (list if isinstance(results, list) else tuple)(rounded(result, dtype) for result in results)
    return results.to(dtype) if results is not None and results.is_floating_point() else results


def are_dense(*tensors: Tensor) -> bool:
    """Whether they can be widened. Not for an exported program, which keeps the operators as written."""
    return not torch.compiler.is_exporting() and _can_be_widened(tensors, (torch.strided,))


def _can_be_widened(tensors: Sequence[Tensor], layouts: Container[torch.layout]) -> bool:
    if any(x.layout not in layouts or x.is_nested or not x.is_cpu for x in tensors):
        return False
    check_memory(*(part for x in tensors for part in (stored_entries(x) if x.is_sparse else [x])))
    return True


class Widening(NamedTuple):
    """How to compute an operator on wider copies, and round its results once.

    Each test takes the operator's arguments.
    """

    only: Callable[..., bool] | None = None  # whether half is not enough
    wide: torch.dtype = torch.float32
    # Whether items along the first dimension are separate. See `batches`.
    batched: Callable[..., bool] | None = None
    # It makes the wide call: `around(op, half_dtype, *arguments)`.
    around: Callable[..., Any] | None = None
    # Whether PyTorch would raise. Then sparse, exported and invalid calls are widened too.
    is_refused: bool = False
    # Whether the later tensors are settings, such as a tolerance or a window, and may have any dtype.
    follows_first: bool = False

    def call(self, op: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """The results, or None to leave the call to PyTorch."""
        if self.only and not self.only(*arguments, **keywords):
            return None
        given = (*arguments, *keywords.values())
        tensors = tensors_in(given)
        dtype = self._result_dtype(tensors, given)
        if not (dtype and (_can_be_widened(tensors, _LAYOUTS) if self.is_refused else are_dense(*tensors))):
            return None
        run = partial(self.around, op, tensors[0].dtype) if self.around else op
        with without_autocast():
            if (
                self.batched
                and (results := self._in_pieces(run, dtype, tensors, arguments, keywords)) is not None
            ):
                return results
            named = {name: widened(x, self.wide) for name, x in keywords.items()}
            try:
                results = run(*widened(list(arguments), self.wide), **named)
            except RuntimeError as error:
                if self.is_refused or "dtype" not in str(error):
                    raise
                return None  # for PyTorch to name the dtype that it was given
        return rounded(results, dtype)

    def _result_dtype(self, tensors: Sequence[Tensor], given: Sequence[Any]) -> torch.dtype | None:
        """None for a mix of dtypes, which is PyTorch's to promote or refuse, unless autocast has made it."""
        operands = tensors[:1] if self.follows_first else tensors
        dtypes = {x.dtype for x in operands if x.is_floating_point() or x.is_complex()}
        if self.is_refused and torch.complex32 in dtypes:
            dtypes = dtypes - {torch.complex32} | {torch.float16}
        asked = {each for each in given if isinstance(each, torch.dtype)}
        if len(dtypes | asked) == 1 and dtypes.issubset(HALF_DTYPES):
            return None if complex in map(type, given) else (dtypes | asked).pop()
        if not self.is_refused or dtypes.isdisjoint(HALF_DTYPES):
            return None
        if asked:
            return asked.pop() if asked.isdisjoint(HALF_DTYPES) else None
        return torch.float32 if torch.is_autocast_enabled("cpu") else None

    def _in_pieces(
        self, run: Any, dtype: torch.dtype, tensors: Sequence[Tensor], arguments: Any, keywords: Any
    ) -> Any:
        if not all(map(is_plain_cpu, tensors)) or tensors[0].numel() <= pieces.ELEMENTS // len(tensors):
            return None
        if is_watched() or is_differentiated(*tensors) or not self.batched(*arguments, **keywords):  # type: ignore[misc]
            return None
        cut = tensors[:1] if self.follows_first else tensors

        def compute(piece: slice) -> Any:
            parts = (pieces.part_of(x, piece if any(x is each for each in cut) else ...) for x in arguments)
            return run(*parts, **{name: widened(x) for name, x in keywords.items()})

        try:
            return pieces.joined(compute, cut, dtype)
        except (RuntimeError, IndexError):
            return None  # for the whole call to raise, with the item's place in the whole batch


call = Widening().call


def is_differentiated(*arguments: Any, **keywords: Any) -> bool:
    """Whether a derivative of the call may be taken."""
    return autograd.is_transformed() or (torch.is_grad_enabled() and autograd.any_requires_grad(*arguments))


def is_traced(x: Tensor, *others: Any, **keywords: Any) -> bool:
    """Whether a compiler will write its own code for the call."""
    return type(x) in TRACING_TENSOR_TYPES
