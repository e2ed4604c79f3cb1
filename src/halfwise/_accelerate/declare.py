"""The kinds of `Override` that the table has several of, and tests of which calls need one."""

from collections.abc import Callable, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._backends import tabulated
from .._formats import FLOAT8_DTYPES
from .._internals.operators import aten_operator
from . import (
    elementwise,
    norms,
    sums,
    traced_sums,
    whole,
    widened,
)
from .override import Function, Out, Override
from .whole import Widening

HALF = frozenset((torch.bfloat16, torch.float16))
FLOAT8 = frozenset(FLOAT8_DTYPES)
# Under autocast, a layer that is served above autograd gets float32, and does the casting.
HALF_OR_AUTOCAST = HALF | {torch.float32}


def special(name: str) -> Override:
    """One of `hw.special`'s functions, whose derivative is ours too."""
    ours = name.removeprefix("special_")
    return Override(
        name, HALF, partial(tabulated.values, name=ours), partial(elementwise.recorded, ours), Out.CAST
    )


def in_float64(name: str, above_autograd: Function | None = None) -> Override:
    return Override(name, HALF, partial(widened.in_float64, name), above_autograd, Out.CAST, promotes=True)


def in_float32(name: str, only: Callable[..., bool] | None = None, batched: bool = True) -> Override:
    return Override(name, HALF, partial(widened.in_float32, name, only, batched))


def first_of(first: Function, second: Override) -> Override:
    """`second`, for the calls that `first` leaves."""
    other: Any = second.function
    return second._replace(
        function=lambda *arguments: other(*arguments) if (result := first(*arguments)) is None else result
    )


def on_both_levels(name: str, function: Function, dtypes: frozenset[torch.dtype] = HALF) -> Override:
    """Inference mode passes autograd by."""
    return Override(name, dtypes, function, function)


def whole_call(name: str, only: Callable[..., bool] | None) -> Function:
    return partial(_call_by_name, Widening(only), name)


def _call_by_name(widening: Widening, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Not looked up when it is declared, since versions of PyTorch add and remove operators."""
    return widening.call(aten_operator(name), *arguments, **keywords)


def in_place(name: str, functional: str, only: Callable[..., bool], is_served: bool = False) -> Override:
    return Override(name, HALF, above_autograd=partial(traced_sums.in_place, functional, only, is_served))


def each_whole(names: str, widening: Widening, dtypes: Set[torch.dtype] = HALF) -> list[Override]:
    functions = {name: partial(_call_by_name, widening, name) for name in names.split()}
    out = Out.WHOLE if widening.is_refused else Out.COPIED
    return [Override(name, dtypes, each, each, out) for name, each in functions.items()]


def as_a_whole(
    names: str, only: Callable[..., bool] | None = None, wide: torch.dtype = torch.float32
) -> list[Override]:
    return each_whole(names, Widening(only, wide))


def above_autograd(names: str, only: Callable[..., bool] = whole.is_differentiated) -> list[Override]:
    """By default, operators whose results are right, but whose derivatives overflow or cancel in half."""
    return [Override(name, HALF, above_autograd=whole_call(name, only)) for name in names.split()]


def traced_pooling(name: str) -> Override:
    widening = Widening(traced_sums.pools_past_the_edge, around=traced_sums.scaled_sum_pool)
    return Override(name, HALF, above_autograd=partial(_call_by_name, widening, name))


def sparse_product(name: str) -> Function:
    """PyTorch adds a COO tensor's entries in half, and refuses a compressed one."""
    return partial(Widening(is_refused=True).call, aten_operator(name))


def product(name: str, function: Function) -> Override:
    return Override(name, HALF | FLOAT8, function, out=Out.PASSED, sparse=sparse_product(name))


def table(name: str, function: Function) -> Override:
    return Override(name, HALF, function, large_only=True)


def saturating(name: str, definition: tabulated.Definition) -> Override:
    recorded = partial(elementwise.saturating, aten_operator(name), definition)
    return Override(name, HALF, partial(elementwise.values, definition), recorded, large_only=True)


def factories(names: str) -> list[Override]:
    made = {name: partial(widened.made_in_float64, aten_operator(name)) for name in names.split()}
    return [Override(name, HALF, function, backend="CPU") for name, function in made.items()]


def norm(name: str, function: Function | None = None) -> Override:
    op = aten_operator(name)
    return Override(name, HALF, function or partial(norms.batch_norm, op), partial(norms.recorded, op))


def nll_loss(name: str) -> Override:
    return on_both_levels(name, partial(sums.nll_loss, aten_operator(name)))


def is_other_norm(x: Tensor, order: Any = 2, *others: Any, **keywords: Any) -> bool:
    """Whether a norm's derivative may be taken, and has powers, or ties that rounding could make."""
    return order not in (2, "fro") and whole.is_differentiated(x)


def is_long_reduction(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **keywords: Any
) -> bool:
    return reduce in ("sum", "prod", "mean")


def needs_wide_reduction(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **keywords: Any
) -> bool:
    """`index_reduce` is served below autograd, but its derivative and a compiler would work in half."""
    return reduce in ("prod", "mean") and (whole.is_traced(x) or whole.is_differentiated(x, source))


def keeps_its_dtype(x: Tensor, *others: Any, **keywords: Any) -> bool:
    """Whether autocast leaves the dtype of a product inside the operator as it is."""
    return not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") is x.dtype
