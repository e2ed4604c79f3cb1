"""Derivatives of float16 arithmetic that overflow on the way to a result that fits, as a / b² does.

Such a node runs in float32, and autograd rounds its results. A hook on `div` itself would slow every model.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .._internals import autograd, checkpoint, interception, operators
from .._internals.tensors import is_ordinary

_PRODUCTS = ("mm", "bmm", "mv")
_PRODUCT_NODES = ("AddmmBackward0", "BaddbmmBackward0", "AddbmmBackward0", "AddmvBackward0")


def _by_operand(place: int) -> Callable[[Any], bool]:
    return lambda node: node.next_functions[place][0] is not None


def _is_scaled(node: Any) -> bool:
    return autograd.saved_number(node, "alpha") != 1


# By a node's name, whether it needs float32.
_NEEDS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("DivBackward0", "DivBackward2", "RemainderBackward1", "FmodBackward1"), _by_operand(1)),
    **dict.fromkeys(("AddcdivBackward0", "LdexpBackward0", "RsqrtBackward0"), bool),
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


# One that lasts: PyTorch 2.10 frees a mode that only its stack holds while it pops it.
_MODE = _Widening()


def enter(name: str, upstream: Sequence[torch.Tensor | None]) -> None:
    """Before a node. If it raises, autograd puts the thread's modes back."""
    grad: Any = upstream[0]
    if not (is_ordinary(grad) and grad.dtype is torch.float16 and grad.is_cpu):
        return
    # A product that was recorded with a float32 result could not be differentiated again.
    if not (torch.is_grad_enabled() and name in _PRODUCT_NODES):
        interception.push_mode(_MODE)


def leave(*gradients: object) -> None:
    if interception.innermost_mode() is _MODE:
        interception.pop_mode()
