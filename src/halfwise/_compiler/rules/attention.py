"""PyTorch's flash attention and its backward pass, as steps of the attention kernels."""

from typing import Any, NamedTuple

import torch
from torch import fx

from ..._backends.cpu import chain
from ..._backends.cpu.attention import few_queries, gradients, launch, route
from ..._backends.cpu.attention.arguments import Geometry, Variant
from ..._backends.cpu.isa import Isa
from ..._backends.cpu.native import Work, is_tuned
from ..._internals.aten import ATTENTION, ATTENTION_BACKWARD
from ..formulas import Access, Buffer, Formula, Unsupported, load
from ..lowering import Lowering, Rule
from ..sizes import contiguous, layout_of, lie_alike, symbols_in, typical
from ..steps import ABSENT, Step, recipe
from ..usage import tensors_of
from .operands import broadcast
from .products import require_half

_MATRIX_UNIT = "PyTorch is faster with this CPU's matrix unit"
_OPERANDS = [chain.Operand(number) for number in range(11)]


class _Call(NamedTuple):
    query: fx.Node
    key: fx.Node
    value: fx.Node
    mask: fx.Node | None
    kept: fx.Node | None  # dropout's choice
    causal: bool
    scale: Any
    p: float
    is_wide: bool = True


def _rows(low: Lowering, node: fx.Node) -> Formula:
    """Stored, and contiguous in its last dimension."""
    x = low.stored(node)
    return x if x.access.strides[3] == 1 or x.shape[3] == 1 else low.temporary(x)


def _contiguous(low: Lowering, node: fx.Node) -> Formula:
    x = low.stored(node)
    return x if lie_alike(x.shape, x.access.strides, contiguous(x.shape)) else low.temporary(x)


def _row_strides(*tensors: Formula) -> tuple[Any, ...]:
    return tuple(stride for x in tensors for stride in x.access.strides[:3])


def _results(node: fx.Node) -> list[Formula]:
    results = [load(Buffer(layout_of(x))) for x in tensors_of(node)]
    if any(len(x.shape) == 4 and x.access.strides[3] != 1 and x.shape[3] != 1 for x in results):
        raise Unsupported("its result's rows are not contiguous")
    return results


def _describe(
    low: Lowering, call: _Call, out: Formula
) -> tuple[tuple[Variant, float, float], Geometry, list[Access]]:
    """The variant and the two scales, the geometry, and the addresses of `Inputs`."""
    dtype = require_half(*call[:3])
    query, key, value = (_rows(low, each) for each in call[:3])
    (batch, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    if symbols_in((heads, key_heads, width)) or fx.Node in (type(call.scale), type(call.p)):
        raise Unsupported("its heads or its scale are known only at the call")
    low.assume_equal((*key.shape, *value.shape, heads % key_heads), (*(batch, key_heads, keys, width) * 2, 0))
    low.assume_equal(out.shape, query.shape)
    scores = (batch, heads, queries, keys)
    mask = broadcast(low, low.stored(call.mask), scores) if call.mask else None
    if mask and mask.dtype not in (dtype, torch.float32):
        raise Unsupported("its mask is not valid")
    kept = _contiguous(low, call.kept) if call.kept else None
    low.assume_equal(kept.shape if kept else scores, scores)
    mask_strides = mask.access.strides if mask else (0, 0, 0, 0)
    is_strided = mask is not None and mask_strides[3] != 1 and keys != 1
    variant = Variant(dtype, mask.dtype if mask else None, is_strided, kept is not None, call.is_wide)
    strides = (*_row_strides(query, key, value, out), *mask_strides)
    g = Geometry(heads, heads // key_heads, queries, keys, width, int(call.causal), *strides)
    scale = width**-0.5 if call.scale is None else float(call.scale)
    operands = [x.access if x else ABSENT for x in (query, key, value, mask, kept, out)]
    return (variant, scale, 1 / (1 - call.p)), g, operands


def _forward(low: Lowering, node: fx.Node, call: _Call) -> list[Buffer | None]:
    out, logsumexp = _results(node)
    settings, g, operands = _describe(low, call, out)
    bind = recipe(_bind, *settings, few_queries.suits(g._replace(queries=typical(g.queries))))
    sizes = (out.shape[0], tuple(g), _row_strides(logsumexp))
    low.driver.add(Step(bind, sizes, (*operands, logsumexp.access)))
    return [out.buffer, logsumexp.buffer]


def _bind(
    variant: Variant,
    scale: float,
    kept_scale: float,
    few: bool,
    batch: int,
    g: Any,
    strides: Any,
    *target: Any,
) -> chain.Step:
    bound = launch.bind_forward(batch, Geometry(*g), strides, variant, few, *target)
    return chain.Step((bound, (*_OPERANDS[:6], scale, kept_scale, _OPERANDS[6])))


def _backward(
    low: Lowering, node: fx.Node, grad: fx.Node, out: fx.Node, logsumexp: fx.Node, call: _Call
) -> list[Buffer | None]:
    dtypes = [low.layout(each).dtype for each in (grad, out, logsumexp)]
    if dtypes != [dtype := require_half(call.query), torch.float32 if call.is_wide else dtype, torch.float32]:
        raise Unsupported("its dtypes do not match")
    shape, results = low.layout(call.query).shape, _results(node)
    tensors = (_rows(low, grad), _rows(low, logsumexp) if call.is_wide else low.stored(logsumexp), *results)
    low.assume_equal((*tensors[0].shape, *tensors[1].shape[:3]), (*shape, *shape[:3]))
    settings, g, operands = _describe(low, call, _rows(low, out))
    sizes = (shape[0], tuple(g), _row_strides(*tensors))
    low.driver.add(Step(recipe(_bind_backward, *settings), sizes, (*operands, *(x.access for x in tensors))))
    return [x.buffer for x in results]


def _bind_backward(
    variant: Variant,
    scale: float,
    kept_scale: float,
    batch: int,
    g: Any,
    strides: Any,
    isa: Isa,
    threads: int,
) -> chain.Step:
    partition, schedule = gradients.cut(batch, Geometry(*g), threads, isa, whole_groups=True)
    bound = gradients.differentiate.bind(schedule, (0, 0, *strides, *g, *partition), isa, variant)
    return chain.Step((bound, (*_OPERANDS[:6], scale, kept_scale, *_OPERANDS[6:])))


def _flash_call(
    query: fx.Node,
    key: fx.Node,
    value: fx.Node,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: fx.Node | None = None,
    scale: Any = None,
) -> _Call:
    if dropout_p:
        raise Unsupported("it has dropout")
    return _Call(query, key, value, attn_mask, None, is_causal, scale, 0.0, is_wide=False)


def _flash(low: Lowering, node: fx.Node, *arguments: Any, **options: Any) -> list[Buffer | None]:
    call = _flash_call(*arguments, **options)
    if route.suits_matrix_unit(
        require_half(call.query), typical(low.layout(call.query).shape[2]), call.causal
    ):
        raise Unsupported(_MATRIX_UNIT)
    return _forward(low, node, call)


def _flash_backward(low: Lowering, node: fx.Node, *arguments: Any, **options: Any) -> list[Buffer | None]:
    grad, query, key, value, out, logsumexp, *settings = arguments
    if is_tuned(Work.ATTENTION, require_half(query)):
        raise Unsupported(_MATRIX_UNIT)
    return _backward(low, node, grad, out, logsumexp, _flash_call(query, key, value, *settings, **options))


RULES = {
    ATTENTION.__name__.removesuffix(".default"): Rule(_flash, fuses=False),
    ATTENTION_BACKWARD.__name__.removesuffix(".default"): Rule(_flash_backward, fuses=False),
    "halfwise_graph.attention": Rule(lambda low, node, *call: _forward(low, node, _Call(*call)), False),
    "halfwise_graph.attention_backward": Rule(
        lambda low, node, grad, out, logsumexp, *call: _backward(
            low, node, grad, out, logsumexp, _Call(*call)
        ),
        fuses=False,
    ),
}
