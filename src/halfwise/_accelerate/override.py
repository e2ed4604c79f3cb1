"""How an override is declared, and the `out=` and in-place forms that follow from its declaration."""

import enum
import functools
from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

import torch

from .._backends.operands import check_storages, overlap_in_part
from .._internals import autograd, operators
from .._internals.operators import OpOverload
from .._internals.tensors import is_in_memory, takes_custom_operators
from .._ops.tabulate import write_out
from . import whole

# Takes the operator's arguments. Returns its result, or None to leave the call to PyTorch.
Function = Callable[..., Any]


class Out(enum.Enum):
    """How a result gets into the tensor that the caller gave for it."""

    COPIED = "if it has the result's dtype, and its shape or no elements"
    CAST = "by the rules of PyTorch's elementwise operators, which cast and resize"
    PASSED = "the function takes `out=`, and writes there itself"
    WHOLE = "as `CAST`, for each of several results, on whichever level the `out=` form is broken up"
    LEFT = "the `out=` form is not hooked, since PyTorch's own operators call it too often"


class Override(NamedTuple):
    """One ATen operator that `enable()` serves, with its `out=` and in-place forms."""

    name: str  # with its overload's, unless that is the default one
    dtypes: Set[torch.dtype]  # of the first tensor, or of what a factory makes, for the calls to serve
    # It runs below autograd, on dense CPU tensors of no subclass.
    function: Function | None = None
    # It runs above autograd, which records what it calls and not the operator. It may get traced tensors.
    above_autograd: Function | None = None
    out: Out = Out.COPIED
    sparse: Function | None = None  # as `function`, for calls with a sparse tensor
    # The keys of the back ends whose kernels `function` replaces. It then serves the one overload.
    backend: str | None = None
    # Whether `dtypes` are those of a floating-point result, from two operands of which one may be a number.
    promotes: bool = False
    # Whether it declines a small first tensor unless a derivative is taken. Generation makes many such calls.
    large_only: bool = False
    # It replaces `above_autograd` on dense CPU tensors while nothing records or watches them.
    unrecorded: Function | None = None


class Form(NamedTuple):
    """An overload of an override's operator, with the functions that serve it."""

    op: OpOverload
    function: Function | None
    above_autograd: Function | None
    sparse: Function | None = None


def forms(override: Override) -> Iterator[Form]:
    """The declared overload, and each other form with a kernel of its own. The rest call one of these."""
    op, below, above = operators.aten_operator(override.name), override.function, override.above_autograd
    if override.backend:
        yield Form(op, below, above)
        return
    if operators.takes_numbers(op) and not override.promotes:
        raise ValueError(f"halfwise cannot override {op}: a call such as `x * 2` could not be handed back")
    yield Form(op, below, above, override.sparse)
    # Above autograd, only an elementwise operator can be put in place for the price of a copy.
    if torch.Tag.pointwise not in op.tags and override.out is not Out.WHOLE:
        above = None
    by_layout = override, override._replace(function=override.sparse, out=Out.COPIED)
    if override.out is Out.WHOLE:
        if out_op := operators.out_form(op):
            each = functools.partial(_each_into, override.function, operators.out_names(out_op))
            yield Form(
                out_op, each, each if operators.is_composite(out_op) else functools.partial(_if_traced, each)
            )
    elif override.out is not Out.LEFT and (out_op := operators.out_form(op)):
        names = operators.out_names(out_op)
        into, sparse = (each.function and functools.partial(_into, each, out_op, names) for each in by_layout)
        yield Form(out_op, into, above and functools.partial(_traced_into, above), sparse)
    if in_place_op := operators.in_place_form(op):
        in_place, sparse = (
            each.function and functools.partial(_in_place, each, in_place_op) for each in by_layout
        )
        yield Form(in_place_op, in_place, above and functools.partial(_recorded_in_place, above), sparse)


def _into(override: Override, op: OpOverload, names: list[str], /, *arguments: Any, **keywords: Any) -> Any:
    """Serve an `out=` form. An `out` that PyTorch would refuse or warn of is left to it."""
    function: Any = override.function
    outs = [keywords.pop(name) for name in names]
    if override.out is Out.PASSED:
        if outs[0].numel():
            return function(*arguments, **keywords, out=outs[0])
        if any(
            isinstance(x, torch.Tensor) and x.untyped_storage() is outs[0].untyped_storage()
            for x in arguments
        ):
            return None  # it would grow over an input
    read = arguments if torch.Tag.pointwise in op.tags else arguments[:1]
    if not is_in_memory(outs[0]) or any(is_in_memory(x) and overlap_in_part(outs[0], x) for x in read):
        return None
    if (served := function(*arguments, **keywords)) is None:
        return None
    if override.out is Out.CAST:
        is_input = any(outs[0] is x for x in arguments)  # which must not be resized
        return None if is_input and outs[0].shape != served.shape else write_out(served, *outs)
    pairs = list(zip(outs, served if isinstance(served, tuple) else (served,), strict=True))
    if any(
        out.dtype is not result.dtype or (out.numel() and out.shape != result.shape) for out, result in pairs
    ):
        return None
    check_storages(*outs)
    for out, result in pairs:
        if not out.numel():
            out.resize_(result.shape).as_strided_(result.shape, result.stride())
        out.copy_(result)
    return outs[0] if len(outs) == 1 else tuple(outs)


def _each_into(function: Any, names: list[str], /, *arguments: Any, **keywords: Any) -> Any:
    outs = [keywords.pop(name) for name in names]
    if not all(out.is_cpu for out in outs) or (served := function(*arguments, **keywords)) is None:
        return None
    if not isinstance(served, tuple):
        return write_out(served, *outs)
    return tuple(write_out(result, out) for result, out in zip(served, outs, strict=True))


def _if_traced(function: Function, /, *arguments: Any, **keywords: Any) -> Any:
    """A tracer would work out the results' sizes for half, and raise, before the call got below autograd."""
    is_recorded = torch.is_grad_enabled() and autograd.any_requires_grad(*arguments, **keywords)
    return function(*arguments, **keywords) if whole.is_traced(arguments[0]) and not is_recorded else None


def _in_place(override: Override, op: OpOverload, x: torch.Tensor, /, *others: Any, **keywords: Any) -> Any:
    # Unlike an `out`, an empty `x` must not be resized.
    return _into(override, op, ["out"], x, *others, **keywords, out=x) if x.numel() else None


def _traced_into(function: Function, /, *arguments: Any, out: torch.Tensor, **keywords: Any) -> Any:
    """Serve an `out=` form while it is traced. Inductor would write its own loop for PyTorch's operator."""
    tensors = [x for x in (*arguments, out) if isinstance(x, torch.Tensor)]
    if all(map(is_in_memory, tensors)) or not takes_custom_operators(out):
        return None  # it is served below autograd
    if (torch.is_grad_enabled() and autograd.any_requires_grad(*tensors)) or autograd.inside_forward_ad():
        return None  # for PyTorch to refuse
    result = function(*arguments, **keywords)
    return None if result is None else write_out(result, out)


def _recorded_in_place(function: Function, x: torch.Tensor, /, *others: Any, **keywords: Any) -> Any:
    # The derivative needs the values that are about to be overwritten.
    needs_input = x.requires_grad or autograd.inside_func_transform()
    result = function(x.clone() if needs_input else x, *others, **keywords)
    return None if result is None else x.copy_(result)
