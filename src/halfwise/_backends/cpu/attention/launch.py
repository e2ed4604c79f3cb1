"""Running the attention kernels on checked tensors, into results that are laid out as PyTorch's are."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...._internals.aten import ATTENTION_BACKWARD
from ...._internals.tensors import empty_on_cpu
from ...operands import address
from ...strides import Sizes, contiguous_strides, extent
from .. import isa as isas
from ..jit import Launch
from . import few_queries, gradients, many_queries
from .arguments import Attention, Geometry, Variant, row_strides


class Plan(NamedTuple):
    """A forward pass, for tensors of certain layouts."""

    launch: Launch  # takes the `Inputs`, and the address of the log-sum-exp
    extents: tuple[int, ...]  # in bytes, of the query, key, value and mask
    out: tuple[Sizes, Sizes, torch.dtype]  # each result's shape, strides and dtype
    logsumexp: tuple[Sizes, Sizes, torch.dtype]


def plan_forward(call: Attention, out_strides: Sizes) -> Plan:
    """Choose and schedule the kernel for a forward pass."""
    batch, heads, queries, _ = shape = tuple(call.query.shape)
    statistics: tuple[Sizes, Sizes]
    if not call.is_wide:
        dtype, statistics = call.query.dtype, (shape[:3], (queries * heads, 1, heads))
    else:
        dtype, statistics = torch.float32, ((*shape[:3], 2), contiguous_strides((*shape[:3], 2)))
    g, target = call.geometry(out_strides), (isas.current(), torch.get_num_threads())
    launch = bind_forward(batch, g, statistics[1][:3], call.variant(), few_queries.suits(g), *target)
    extents = tuple(0 if x is None else x.itemsize * extent(x.shape, x.stride()) for x in call[:4])
    return Plan(launch, extents, (shape, out_strides, dtype), (*statistics, torch.float32))


def bind_forward(
    batch: int,
    g: Geometry,
    logsumexp_strides: Sizes,
    variant: Variant,
    few: bool,
    isa: isas.Isa,
    threads: int,
) -> Launch:
    arguments = (*logsumexp_strides, *g)
    # In training, backward must find the same scores to the last bit, so both add in the tile's order.
    if few and not variant.is_wide:
        task_heads, schedule = few_queries.cut(batch, g, threads, isa)
        return few_queries.attend.bind(schedule, arguments, isa, variant, task_heads, g.queries)
    partition, schedule = many_queries.cut(batch, g, threads, isa)
    return many_queries.attend_by_blocks.bind(schedule, (*arguments, *partition), isa, variant)


def forward(
    plan: Plan,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    kept: torch.Tensor | None = None,
    kept_scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    launch, (query_bytes, key_bytes, value_bytes, mask_bytes), out_layout, logsumexp_layout = plan
    out, logsumexp = empty_on_cpu(*out_layout), empty_on_cpu(*logsumexp_layout)
    read = address(query, query_bytes), address(key, key_bytes), address(value, value_bytes)
    optional = 0 if mask is None else address(mask, mask_bytes), 0 if kept is None else kept.data_ptr()
    launch.run(*read, *optional, out.data_ptr(), scale, kept_scale, logsumexp.data_ptr())
    return out, logsumexp


def forward_once(call: Attention, out_strides: Sizes = ()) -> tuple[torch.Tensor, torch.Tensor]:
    """`forward` with a plan of its own. By default the output is contiguous."""
    plan = plan_forward(call, out_strides or contiguous_strides(call.query.shape))
    return forward(plan, *call[:4], call.scale, call.kept, call.kept_scale)


def backward(
    call: Attention,
    grad: torch.Tensor,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    results: Sequence[torch.Tensor] = (),
) -> tuple[torch.Tensor, ...]:
    """The gradients of the query, key and value: in the new `results`, or laid out as PyTorch's are."""
    query, key, isa = call.query, call.key, isas.current()
    if not results:
        given = ((x.dtype, x.shape, x.stride()) for x in (grad, *call[:3], grad, logsumexp))
        results = [query.new_empty_strided(shape, strides) for shape, strides in _gradient_layouts(*given)]
    targets = [_with_contiguous_rows(result) for result in results]
    grad, out = _with_contiguous_rows(grad), _with_contiguous_rows(out)
    g = call.geometry(out.stride())
    partition, schedule = gradients.cut(len(query), g, torch.get_num_threads(), isa)
    by_head = None
    if partition.task_heads != g.group:
        by_head = query.new_empty(2, *key.shape[:2], g.group, g.keys, g.width, dtype=torch.float32)
    tensors = (grad, logsumexp, *targets)
    arguments = (  # the fields of `Gradients`
        *map(address, tensors),
        *((0, 0) if by_head is None else (by_head.data_ptr(), by_head.numel() // 2)),
        *row_strides(*tensors),
    )
    launch = gradients.differentiate.bind(schedule, (*g, *partition), isa, call.variant())
    launch.run(*call.inputs(out), *arguments)
    if by_head is not None:
        targets[1:] = functools.reduce(torch.Tensor.add_, by_head.unbind(3))
    return tuple(
        result if result is target else result.copy_(target)
        for result, target in zip(results, targets, strict=True)
    )


def _with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


@functools.lru_cache(maxsize=256)
def _gradient_layouts(*inputs: Any) -> list[Any]:
    """The gradients' shapes and strides, from the meta kernel, since compiled code relies on those."""
    metas = [
        torch.empty_strided(shape, strides, dtype=dtype, device="meta") for dtype, shape, strides in inputs
    ]
    return [(x.shape, x.stride()) for x in ATTENTION_BACKWARD(*metas, 0.0, False)]
