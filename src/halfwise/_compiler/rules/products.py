"""Matrix products, which wait for their one reader in case it can be their epilogue."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..._formats import BYTE_DTYPES, FLOAT32_AND_HALF, HALF_DTYPES
from ..._internals.compiler import name_of
from .. import products
from ..dequantizing import dequantized, without_repeats
from ..formulas import Formula, Product, Unsupported, number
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


def _stored_once(low: Lowering, scale: Formula) -> Formula:
    """In memory, without what broadcasting repeats."""
    is_readable = scale.is_stored and scale.dtype.is_floating_point
    return (
        scale
        if is_readable
        else low.temporary(without_repeats(scale).cast(torch.float32)).expanded(scale.shape)
    )


def _factors(low: Lowering, *nodes: fx.Node) -> tuple[Formula, Formula, Formula | None]:
    """A and B in memory, and any scale for their product. One that is made from 8-bit values stays those."""
    for side, depth in ((1, 1), (0, 2)):
        value = low.value(nodes[side])
        if not (isinstance(value, Formula) and (found := dequantized(_batched(value)))):
            continue
        weights, scale = found
        other = _batched(low.stored(nodes[1 - side]))
        if scale and depth in scale.dims_of_terms()[-1]:
            # It changes along the sum, as in a backward pass, so it goes to the other factor.
            line = scale.picked(other.shape, (0, None, 1) if side else (0, 2, None))
            other, scale = low.temporary(other.cast(torch.float32) * line), None
        a, b = (other, weights) if side else (weights, other)
        if scale:
            matrices = (*a.shape[:2], b.shape[2])
            scale = _stored_once(low, scale.picked(matrices, (0, None, 2) if side else (0, 1, None)))
        return a, b, scale
    return _batched(low.stored(nodes[0])), _batched(low.stored(nodes[1])), None


def _has_bytes(product: Product) -> bool:
    return product.a.dtype in BYTE_DTYPES or product.b.dtype in BYTE_DTYPES


def _product(low: Lowering, node: fx.Node, *tensors: fx.Node, alpha: Any = 1, beta: Any = 1) -> Product:
    dtype = require_half(*tensors)
    largest = torch.finfo(torch.float32).max
    if not all(type(scale) in (int, float) and 1 / largest < abs(scale) < largest for scale in (alpha, beta)):
        raise Unsupported("one of its scales is 0, out of range or known only at the call")
    addends, (a, b, scale) = [low.stored(each) for each in tensors[:-2]], _factors(low, *tensors[-2:])
    product = Product(low.layout(node).shape, dtype, a, b, None, float(alpha), float(beta), scale=scale)
    low.assume_equal(product.a.shape[::2], product.b.shape[:2])
    if not _has_bytes(product) and products.is_faster_in_pytorch(product):
        raise Unsupported("oneDNN is faster with this CPU's half instructions")
    return replace(product, addend=broadcast(low, addends[0], product.matrices)) if addends else product


def _scaled_linear(
    low: Lowering,
    node: fx.Node,
    x: fx.Node,
    weights: fx.Node,
    scale: Any,
    bias: Any = None,
    activation: str = "none",
) -> Product:
    (dtype, shape, _), rows, b = low.layout(node), low.stored(x), low.stored(weights)
    matrix = (1, math.prod(rows.shape[:-1]), rows.shape[-1])
    if not (a := rows.reshaped(matrix) or low.temporary(rows).reshaped(matrix)):
        raise Unsupported("its rows do not form a matrix")
    product = Product(shape, dtype, a, b.picked((1, *b.shape[::-1]), (None, 1, 0)), activation=activation)
    low.assume_equal(a.shape[::2], product.b.shape[:2])
    scale, bias = (each and broadcast(low, low.stored(each), product.matrices) for each in (scale, bias))
    return replace(product, scale=scale, addend=bias)


def _scaled(low: Lowering, node: fx.Node) -> Product | None:
    """The product of 8-bit weights that `node` scales. Before that, its sums may well overflow float16."""
    dtype, shape, _ = low.layout(node)
    arguments: list[Any] = list(node.args)
    for source, other in (arguments, arguments[::-1]):
        product = low.value(source) if is_tensor(source) else None
        if not (isinstance(product, Product) and _has_bytes(product) and product.shape == shape):
            continue
        if product.addend or product.scale or product.activation != "none":
            continue
        factor = low.formula(other) if is_tensor(other) else number(low.number(other))
        if scale := broadcast(low, factor, shape).reshaped(product.matrices):
            # A scale that is only a cast is read where it lies, unrounded.
            found = dequantized(scale, FLOAT32_AND_HALF)
            scale = found[0] if found and not found[1] else scale
            return replace(product, dtype=dtype, scale=_stored_once(low, scale))
    return None


def epilogue(low: Lowering, node: fx.Node) -> Product | None:
    """The product that `node` reads, with `node` as a part of it, if it can be one."""
    name, (dtype, shape, _) = name_of(node), low.layout(node)
    if name in ("mul.Tensor", "mul.Scalar"):
        return _scaled(low, node)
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
RULES |= dict.fromkeys(("_weight_int8pack_mm", "halfwise.scaled_linear"), Rule(_scaled_linear, fuses=False))
