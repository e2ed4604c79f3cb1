"""Derivatives of float16 arithmetic that overflow on the way to a result that fits, as a / b² does.

Such a node runs in float32, and autograd rounds its results. A hook on `div` itself would slow every model.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .._internals import autograd, checkpoint, interception, operators
from .._internals.dispatch import hide_from_dynamo
from .._internals.tensors import is_ordinary

_PRODUCTS = ("mm", "bmm", "mv")
_PRODUCT_NODES = ("AddmmBackward0", "BaddbmmBackward0", "AddbmmBackward0", "AddmvBackward0")
# What the derivatives below are made of.
_STEPS = frozenset(("div", "mul", "neg", "pow", *_PRODUCTS))
# The node of any operator that works in place on a view. It does not say which.
_ON_A_VIEW = "CopySlices"


def _by_operand(place: int) -> Callable[[Any], bool]:
    return lambda node: node.next_functions[place][0] is not None


def _is_scaled(node: Any) -> bool:
    return autograd.saved_number(node, "alpha") != 1


# By a node's name, whether it needs float32.
_NEEDS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("DivBackward0", "DivBackward2", "RemainderBackward1", "FmodBackward1"), _by_operand(1)),
    **dict.fromkeys(("AddcdivBackward0", "LdexpBackward0", "RsqrtBackward0", _ON_A_VIEW), bool),
    **dict.fromkeys(_PRODUCT_NODES, _is_scaled),
    "PowBackward0": lambda node: autograd.saved_number(node, "exponent").real < 1,
}


def among(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        needs = _NEEDS.get(type(node).__name__)
        if needs and needs(node):
            yield node


class _Widening(interception.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_arithmetic = torch.Tag.pointwise in op.tags or operators.name_of(op) in _PRODUCTS
        # Reading a saved tensor may recompute a checkpointed region.
        if is_arithmetic and not (operators.written_arguments(op) or any(checkpoint.places())):
            args = [x.float() if getattr(x, "dtype", None) is torch.float16 else x for x in args]
        return op(*args, **kwargs or {})


class _Carrying(interception.DispatchMode):
    """For a node whose results must stay float16. Each step starts from the unrounded result of the last."""

    def __init__(self) -> None:
        super().__init__()
        self._unrounded: dict[torch.Tensor, torch.Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        is_step = operators.name_of(op) in _STEPS and not operators.written_arguments(op)
        if not is_step or result.dtype is not torch.float16 or any(checkpoint.places()):
            return result
        if not all(is_ordinary(x) for x in args if isinstance(x, torch.Tensor)):
            return result
        wide = op(*map(self._widened, args), **kwargs or {})
        result = wide.half()
        self._unrounded[result] = wide
        return result

    def _widened(self, x: Any) -> Any:
        if getattr(x, "dtype", None) is not torch.float16:
            return x
        wide = self._unrounded.get(x)
        # It may have been written to since.
        return x.float() if wide is None or wide.shape != x.shape else wide.where(wide.half() == x, x)


hide_from_dynamo(_Widening.__torch_dispatch__)
hide_from_dynamo(_Carrying.__torch_dispatch__)


def enter(name: str, upstream: Sequence[torch.Tensor | None]) -> None:
    """Before a node. If it raises, autograd puts the thread's modes back."""
    grad: Any = upstream[0]
    if not (is_ordinary(grad) and grad.dtype is torch.float16 and grad.is_cpu):
        return
    # A product with a float32 result could not be differentiated again, and a view's node may run any code.
    is_recorded_product = torch.is_grad_enabled() and name in _PRODUCT_NODES
    interception.push_mode(_Carrying() if is_recorded_product or name == _ON_A_VIEW else _Widening())


def leave(*gradients: object) -> None:
    mode = interception.innermost_mode()  # PyTorch 2.10 frees one that only its stack holds while it pops it
    if isinstance(mode, _Widening | _Carrying):
        interception.pop_mode()
