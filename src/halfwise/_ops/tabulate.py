"""`halfwise::tabulate`, and `halfwise::tabulate_backward`, which gives its derivatives of every order."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from .._backends import tabulated
from .._backends.operands import check_memory
from .._backends.strides import elementwise_strides
from .._formats import HALF_DTYPES
from .._internals.tensors import is_plain
from .define import call, define_operator, mapped_first, total


class Tabulated:
    """The function that `tabulate` returns. Call it as `f(input, *, out=None)`.

    Its tables are freed when it is, unless an autograd graph still uses them. The last 32 functions that were
    traced are also kept alive.
    """

    def __init__(self, *formulas: tabulated.Formula) -> None:
        functools.update_wrapper(self, formulas[0], updated=())
        del vars(self)["__wrapped__"]  # our signature is not the formula's
        self._definition = tabulated.UserDefinition(*formulas)
        self._name, self._label = self._definition.name, self._definition.label

    def __call__(self, input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
        """Apply the function to each element.

        The arguments and errors are those of the functions in `halfwise.special`. See `tabulate` for the
        errors that a wrong `fn` causes.
        """
        return apply(self._name, input, out, self._label)

    def __repr__(self) -> str:
        return f"tabulate({self._definition.formulas[0]!r})"

    def __deepcopy__(self, memo: object) -> "Tabulated":
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator it has taken the formula's name, under which pickle would look for the formula.
        name = vars(self).get("__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return tabulate, self._definition.formulas


def tabulate(fn: Callable[..., Any], derivative: Callable[..., Any] | None = None) -> Tabulated:
    """Turn an elementwise float64 function into a fast, correctly rounded half-precision one.

    A half dtype has only 65,536 values, so every result of `fn` can be rounded once and stored in a table. A
    call is then one pass over memory. float32 and float64 inputs have no table: they call `fn` each time, on
    the CPU.

    Call `tabulate` once, outside compiled code, and keep the result. It also works as a decorator. A table is
    built on first use, for each dtype and each order of derivative. It takes 128 KiB for the values, and 512
    KiB for a derivative.

    Args:
        fn: Takes a 1-D float64 CPU tensor, and returns a float64 tensor or NumPy array of the same shape. It
            must be elementwise, and its results must never change. It is given every value, including NaN and
            the infinities.
        derivative: The derivative of `fn`, in the same form. By default, autograd supplies the derivatives of
            every order. Pass this if autograd cannot, or if its formula loses digits by cancellation. Higher
            orders then come from autograd on `derivative`.

    Returns:
        A function that is called like those of `halfwise.special`.

    Raises:
        TypeError: `fn` or `derivative` is not callable.

    **Gradients.** The gradient is the upstream gradient times the derivative, rounded once. The derivative is
    held in float64, or in float32 on MPS.

    **Errors on first use.** A function that does not return float64 raises `TypeError`. One that is found not
    to be elementwise, or that depends on a tensor that requires grad, raises `ValueError`. If autograd cannot
    differentiate it, backward raises `RuntimeError`.

    **Limits.** `fn` runs in a thread of its own, so the caller's autocast, grad mode and default device do
    not affect it. Keep imports outside `fn`: importing a module that the caller is still importing would wait
    forever. An exported program can find your function only in the process that made it.
    """
    formulas = (fn,) if derivative is None else (fn, derivative)
    for argument, formula in zip(("fn", "derivative"), formulas, strict=False):
        if not callable(formula):
            raise TypeError(f"tabulate: {argument} must be callable, but it is {type(formula).__name__}")
    return Tabulated(*formulas)


def apply(name: str, x: torch.Tensor, out: torch.Tensor | None = None, label: str = "") -> torch.Tensor:
    """Call a definition, with the conventions of PyTorch's unary functions. Errors name its `label`."""
    label = label or name
    if isinstance(x, torch.fx.Proxy):
        tabulated.keep_for_traced_code(tabulated.find(name))
        return cast(torch.Tensor, x.tracer.create_proxy("call_function", apply, (name, x, out, label), {}))
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{label}: the input must be a tensor, but it is {type(x).__name__}")
    if not (x.is_floating_point() or x.is_complex()):
        check_memory(x)
        x = x.to(torch.get_default_dtype())
    tabulated.check_input(x, label)  # for a sparse tensor, the dispatcher's error would not say why
    if out is None:
        return call(tabulate_op, x, name)
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{label}: out must be a tensor, but it is {type(out).__name__}")
    if torch.is_grad_enabled() and (x.requires_grad or out.requires_grad):
        raise RuntimeError(
            f"{label}: out= does not support automatic differentiation, but an argument requires grad"
        )
    return write_out(call(tabulate_op, x, name), out)


def write_out(result: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    check_memory(out)
    if out.shape == result.shape and out.dtype == result.dtype and out.device == result.device:
        return out.copy_(result)
    # Through an operator of PyTorch's, for its own rules on resizing, casting and devices.
    return torch.mul(result, 1, out=out)


def _exact_product(first: torch.Tensor, second: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Two gradients as one factor of a derivative at `x`. In half it would round, and could overflow."""
    check_memory(first, second)
    return first.float() * second.float() if x.dtype in HALF_DTYPES else first * second


class _Derivatives:
    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[torch.Tensor | None]:
        x, name = arguments
        ctx.definition = tabulated.find(name)
        return (x,)

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        """Laid out as PyTorch's `grad * slope(x)` is, which is sparse if `grad` is."""
        (x,), name, strides = ctx.saved_tensors, ctx.definition.name, None
        if grad.is_sparse:
            return grad * tabulate_backward_op(torch.ones_like(x), x, name, 1), None
        if is_plain(grad) and is_plain(x):  # compiled code chooses its own layouts
            strides = elementwise_strides(x.shape, grad.stride(), elementwise_strides(x.shape, x.stride()))
        return tabulate_backward_op(grad, x, name, 1, strides), None

    def jvp(self, ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return tabulate_backward_op(tangents[0], *saved, ctx.definition.name, 1)


class _HigherDerivatives:
    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[torch.Tensor | None]:
        factor, x, name, ctx.order, ctx.strides = arguments
        ctx.definition = tabulated.find(name)
        return factor, x

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        by_factor, by_x = (grad if wanted else None for wanted in needed[:2])
        of_strides = None if ctx.strides is None else [None] * len(ctx.strides)
        return *self._terms(ctx, ctx.saved_tensors, by_factor, by_x), None, None, of_strides

    def jvp(self, ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return total(self._terms(ctx, saved, *tangents[:2]))

    def _terms(self, ctx: Any, saved: Sequence[Any], by_factor: Any, by_x: Any) -> tuple[Any, Any]:
        """The operator is elementwise, so both directions multiply by the same two partial derivatives."""
        (factor, x), name = saved, ctx.definition.name
        if by_factor is not None:
            by_factor = tabulate_backward_op(by_factor, x, name, ctx.order)
        if by_x is not None:
            by_x = tabulate_backward_op(_exact_product(by_x, factor, x), x, name, ctx.order + 1)
        return by_factor, by_x


def _fake(x: torch.Tensor, name: str) -> torch.Tensor:
    tabulated.check_input(x, name)
    tabulated.keep_for_traced_code(tabulated.find(name))
    return torch.empty_like(x)


def _fake_backward(
    grad: torch.Tensor, x: torch.Tensor, name: str, order: int, strides: Sequence[int] | None = None
) -> torch.Tensor:
    tabulated.check_gradient(grad, x, name, order)
    like_x = _fake(x, name)
    return x.new_empty_strided(x.shape, strides) if strides else like_x


def _vmap(info: Any, dims: Sequence[int | None], x: torch.Tensor, name: str) -> tuple[torch.Tensor, Any]:
    return tabulate_op(x, name), dims[0]


def _vmap_backward(
    info: Any, dims: Sequence[int | None], grad: torch.Tensor, x: torch.Tensor, name: str, order: int, *_: Any
) -> tuple[torch.Tensor, int]:
    grad, x = mapped_first(grad, dims[0], info.batch_size), mapped_first(x, dims[1], info.batch_size)
    return tabulate_backward_op(grad, x, name, order), 0


tabulate_op = define_operator(
    "tabulate(Tensor x, str name) -> Tensor",
    kernel=tabulated.values,
    fake=_fake,
    derivatives=_Derivatives(),
    vmap=_vmap,
)
tabulate_backward_op = define_operator(
    "tabulate_backward(Tensor grad, Tensor x, str name, int order, int[]? strides=None) -> Tensor",
    kernel=tabulated.scaled_derivatives,
    fake=_fake_backward,
    derivatives=_HigherDerivatives(),
    vmap=_vmap_backward,
)
