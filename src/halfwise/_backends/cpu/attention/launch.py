"""Running the attention kernels on checked tensors, into results that are laid out as PyTorch's are."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...._internals.aten import ATTENTION_BACKWARD
from ...operands import address
from .. import isa as isas
from ..isa import Isa
from ..jit import Launch
from . import few_queries, gradients, many_queries
from .arguments import Attention, Geometry, Variant, row_strides


def forward(call: Attention, out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`out`, which is a new tensor of the query's shape, and the log-sum-exp of each query's scores.

    With dropout that is two terms, the peak and the remainder. In a row that a huge mask hides, their sum
    would lose the remainder, and each key would get a weight of 1 in backward.
    """
    query = call.query
    batch, heads, queries, _ = query.shape
    if call.kept is None:
        strides = (queries * heads, 1, heads)
        logsumexp = query.new_empty_strided((batch, heads, queries), strides, dtype=torch.float32)
    else:
        logsumexp = query.new_empty(batch, heads, queries, 2, dtype=torch.float32)
    target = _with_contiguous_rows(out)
    launch = _plan(batch, call.geometry(target), call.variant(), isas.current(), torch.get_num_threads())
    launch(*call.inputs(target), logsumexp.data_ptr(), *logsumexp.stride()[:3])
    if target is not out:
        out.copy_(target)
    return out, logsumexp


@functools.lru_cache(maxsize=64)  # generation has a new length at each step, which all its layers share
def _plan(batch: int, g: Geometry, variant: Variant, isa: Isa, threads: int) -> Launch:
    if few_queries.suits(g):
        task_heads, schedule = few_queries.cut(batch, g, threads, isa)
        return few_queries.attend.bind(schedule, g, isa, variant, task_heads, g.queries)
    partition, schedule = many_queries.cut(batch, g, threads, isa)
    return many_queries.attend_by_blocks.bind(schedule, (*g, *partition), isa, variant)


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
    g = call.geometry(out)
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
    launch(*call.inputs(out), *arguments)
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
    """As the meta kernel has them, since compiled code relies on those strides."""
    metas = [
        torch.empty_strided(shape, strides, dtype=dtype, device="meta") for dtype, shape, strides in inputs
    ]
    return [(x.shape, x.stride()) for x in ATTENTION_BACKWARD(*metas, 0.0, False)]
