"""PyTorch's flash attention and its backward pass, as steps of the attention kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..._backends.cpu import chain
from ..._backends.cpu.attention import few_queries, gradients, launch
from ..._backends.cpu.attention.arguments import Geometry, Variant
from ..._backends.cpu.isa import Isa
from ..._backends.cpu.native import Work, is_tuned
from ..._internals.aten import ATTENTION, ATTENTION_BACKWARD
from ..formulas import Buffer, Formula, Unsupported, load
from ..lowering import Lowering, Rule
from ..sizes import layout_of, symbols_in, typical
from ..steps import ABSENT, Step, recipe
from ..usage import tensors_of, traced
from .operands import broadcast
from .products import require_half

_OPERANDS = [chain.Operand(number) for number in range(10)]


def _rows(low: Lowering, node: fx.Node) -> Formula:
    """Stored, and contiguous in its last dimension."""
    x = low.stored(node)
    return x if x.access.strides[3] == 1 or x.shape[3] == 1 else low.temporary(x)


def _row_strides(*tensors: Formula) -> list[Any]:
    return [stride for x in tensors for stride in x.access.strides[:3]]


def _results(low: Lowering, node: fx.Node, rows: int) -> list[Formula]:
    results = [load(Buffer(layout_of(x))) for x in tensors_of(node)]
    if any(x.access.strides[3] != 1 and x.shape[3] != 1 for x in results[:rows]):
        raise Unsupported("its result's rows are not contiguous")
    return results


def _describe(
    low: Lowering, inputs: Sequence[fx.Node], mask: fx.Node | None, out: Formula, causal: bool, scale: Any
) -> tuple[Variant, float, Geometry, list[Any]]:
    """The variant, the scale, the geometry, and the operands that `Inputs` starts with."""
    dtype = require_half(*inputs)
    query, key, value = (_rows(low, each) for each in inputs)
    (batch, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    if symbols_in((heads, key_heads, width)) or isinstance(scale, fx.Node) or heads % key_heads:
        raise Unsupported("its heads or its scale vary")
    low.assume_equal((*key.shape, *value.shape), (batch, key_heads, keys, width) * 2)
    added = mask and broadcast(low, low.stored(mask), (batch, heads, queries, keys))
    if added and (causal or added.dtype not in (dtype, torch.float32)):
        raise Unsupported("its mask is not valid")
    mask_strides = added.access.strides if added else (0, 0, 0, 0)
    variant = Variant(dtype, added and added.dtype, bool(added) and mask_strides[3] != 1 and keys != 1, False)
    strides = (*_row_strides(query, key, value, out), *mask_strides)
    g = Geometry(heads, heads // key_heads, queries, keys, width, int(causal), *strides)
    operands = [query.access, key.access, value.access, added.access if added else ABSENT, out.access]
    return variant, width**-0.5 if scale is None else float(scale), g, operands


def _attention(
    low: Lowering,
    node: fx.Node,
    query: fx.Node,
    key: fx.Node,
    value: fx.Node,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: fx.Node | None = None,
    scale: Any = None,
) -> list[Any]:
    batch, _, queries, _ = low.layout(query).shape
    dtype = require_half(query)
    if dropout_p or (is_tuned(Work.ATTENTION, dtype) and (typical(queries) > 4 or is_causal)):
        raise Unsupported("it has dropout" if dropout_p else "PyTorch is faster with this CPU's matrix unit")
    out, logsumexp = _results(low, node, rows=1)
    variant, scale, g, operands = _describe(low, (query, key, value), attn_mask, out, is_causal, scale)
    bind = recipe(_bind, variant, scale, few_queries.suits(g._replace(queries=typical(queries))))
    low.driver.add(Step(bind, (batch, tuple(g), logsumexp.access.strides), (*operands, logsumexp.access)))
    return [out.access.buffer, logsumexp.access.buffer]


def _bind(
    variant: Variant, scale: float, few: bool, batch: int, g: Any, strides: Any, isa: Isa, threads: int
) -> chain.Step:
    bound = launch.bind_forward(batch, Geometry(*g), strides, variant, few, isa, threads)
    return chain.Step((bound, (*_OPERANDS[:4], 0, _OPERANDS[4], scale, 1.0, _OPERANDS[5])))


def _attention_backward(
    low: Lowering,
    node: fx.Node,
    grad: fx.Node,
    query: fx.Node,
    key: fx.Node,
    value: fx.Node,
    out: fx.Node,
    logsumexp: fx.Node,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: fx.Node | None = None,
    scale: Any = None,
) -> list[Any]:
    if dropout_p or is_tuned(Work.ATTENTION, require_half(grad, query, out)):
        raise Unsupported("it has dropout" if dropout_p else "PyTorch is faster with this CPU's matrix unit")
    if traced(logsumexp).dtype is not torch.float32:
        raise Unsupported("its statistics are not float32")
    shape, results = low.layout(query).shape, _results(low, node, rows=3)
    tensors = (_rows(low, grad), low.stored(logsumexp), *results)
    low.assume_equal(
        (*tensors[0].shape, *tensors[1].shape, *low.layout(out).shape), (*shape, *shape[:3], *shape)
    )
    variant, scale, g, operands = _describe(
        low, (query, key, value), attn_mask, _rows(low, out), is_causal, scale
    )
    sizes = (shape[0], tuple(g), tuple(_row_strides(*tensors)))
    low.driver.add(
        Step(recipe(_bind_backward, variant, scale), sizes, (*operands, *(x.access for x in tensors)))
    )
    return [x.access.buffer for x in results]


def _bind_backward(
    variant: Variant, scale: float, batch: int, g: Any, strides: Any, isa: Isa, threads: int
) -> chain.Step:
    partition, schedule = gradients.cut(batch, Geometry(*g), threads, isa, whole_groups=True)
    bound = gradients.differentiate.bind(schedule, (0, 0, *strides, *g, *partition), isa, variant)
    return chain.Step((bound, (*_OPERANDS[:4], 0, _OPERANDS[4], scale, 1.0, *_OPERANDS[5:])))


RULES = {
    ATTENTION.__name__.removesuffix(".default"): Rule(_attention, fuses=False),
    ATTENTION_BACKWARD.__name__.removesuffix(".default"): Rule(_attention_backward, fuses=False),
}
