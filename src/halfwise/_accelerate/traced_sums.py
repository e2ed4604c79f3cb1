"""Indexed sums while `torch.compile` traces them. Inductor would write loops of its own, which add in half.

One that makes a new tensor is rewritten in float32, as Inductor does an embedding's gradient. In place, that
would cost a pass over a whole table for a few additions. There the operator is hidden from Inductor, so
that it is called, and served.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._internals import dispatch, operators
from .._internals.operators import OpOverload, aten_operator
from . import hooks, whole


def accumulates(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> bool:
    return accumulate and whole.is_traced(x)


def adds_float16(x: Tensor, *others: Any, **alpha: Any) -> bool:
    """For bfloat16, Inductor calls `index_add`."""
    return x.dtype is torch.float16 and whole.is_traced(x)


def pools_past_the_edge(
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> bool:
    """Inductor's backward divides such a window by its full size."""
    return ceil_mode and divisor is None and whole.is_traced(x) and whole.is_differentiated(x)


def scaled_sum_pool(op: OpOverload, dtype: torch.dtype, x: Tensor, *settings: Any) -> Tensor:
    """Average pooling in which only forward divides. Of `settings`, `ceil_mode` is the fourth."""
    ones, as_sum = torch.ones_like(x[..., :1, :, :, :] if "3d" in op.name() else x[..., :1, :, :]), (True, 1)
    return op(x, *settings[:4], *as_sum) * (op(ones, *settings) / op(ones, *settings[:4], *as_sum))


def in_place(
    name: str, only: Callable[..., bool], is_served: bool, /, x: Tensor, *others: Any, **keywords: Any
) -> Any:
    """The in-place form of the named operator. `is_served` says that a kernel of halfwise's computes it."""
    if not only(x, *others, **keywords):
        return None
    op = aten_operator(name)
    if not is_served or whole.is_differentiated(x, *others):
        result = whole.call(op, x, *others, **keywords)
        return None if result is None else x.copy_(result)
    if hooks.is_serving() or not whole.are_dense(x):  # halfwise's own back end calls it as it is
        return None
    _hidden(aten_operator(f"{name}_"))(x, *others, **keywords)
    return x


@functools.cache
def _hidden(op: OpOverload) -> OpOverload:
    def run(*arguments: Any, **keywords: Any) -> None:
        with hooks.serving():
            op(*arguments, **keywords)

    library = dispatch.lasting_library("halfwise_graph", "FRAGMENT")
    name = library.define(f"{operators.signature(op)} -> ()")
    dispatch.register_kernel(library, name, run, "CPU")
    torch.library.register_fake(f"halfwise_graph::{name}", lambda *arguments, **keywords: None, lib=library)
    return operators.operator("halfwise_graph", name)
