"""Matrix products, which wait for their one reader in case it can be their epilogue."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..._formats import HALF_DTYPES
from ..._internals.compiler import name_of
from .. import products
from ..formulas import Formula, Product, Unsupported
from ..lowering import Lowering, Rule
from ..usage import is_tensor, traced
from .operands import broadcast

_ACTIVATIONS = ("relu", "sigmoid", "tanh", "silu", "gelu")


def require_half(*nodes: fx.Node | None) -> torch.dtype:
    dtypes = {traced(node).dtype for node in nodes if node is not None}
    if len(dtypes) > 1 or not dtypes <= set(HALF_DTYPES):
        raise Unsupported("it is not in half precision")
    return dtypes.pop()


def _batched(x: Formula) -> Formula:
    if len(x.shape) == 1:  # a column
        return x.picked((1, *x.shape, 1), (None, 0, None))
    return x.expanded((1, *x.shape)) if len(x.shape) == 2 else x


def _product(low: Lowering, node: fx.Node, *tensors: fx.Node, alpha: Any = 1, beta: Any = 1) -> Product:
    dtype = require_half(*tensors)
    largest = torch.finfo(torch.float32).max
    if not all(type(scale) in (int, float) and 1 / largest < abs(scale) < largest for scale in (alpha, beta)):
        raise Unsupported("one of its scales is 0, out of range or known only at the call")
    *addends, a, b = map(low.stored, tensors)
    product = Product(
        low.layout(node).shape, dtype, _batched(a), _batched(b), None, float(alpha), float(beta)
    )
    low.assume_equal(product.a.shape[::2], product.b.shape[:2])
    if products.is_faster_in_pytorch(product):
        raise Unsupported("oneDNN is faster with this CPU's half instructions")
    return replace(product, addend=broadcast(low, addends[0], product.matrices)) if addends else product


def epilogue(low: Lowering, node: fx.Node) -> Product | None:
    """The product that `node` reads, with `node` as a part of it, if it can be one."""
    name, (dtype, shape, _) = name_of(node), low.layout(node)
    is_sum = name == "add.Tensor" and all(map(is_tensor, node.args))
    if not (is_sum or name in _ACTIVATIONS) or node.kwargs not in ({}, {"approximate": "none"}):
        return None
    arguments: list[Any] = list(node.args)
    for source, *others in (arguments[::-1], arguments):
        product = low.value(source)
        if not isinstance(product, Product) or (product.dtype, product.shape) != (dtype, shape):
            continue
        if product.activation != "none" or (is_sum and product.addend):
            continue
        if not is_sum:
            return replace(product, activation=name)
        other = low.formula(others[0])
        is_readable = other.is_stored and other.dtype is dtype
        if is_readable and (addend := broadcast(low, other, shape).reshaped(product.matrices)):
            return replace(product, addend=addend, beta=1.0)
    return None


RULES = dict.fromkeys(("mv", "mm", "bmm", "addmm", "baddbmm"), Rule(_product, fuses=False))
