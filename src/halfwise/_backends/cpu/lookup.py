"""Table lookups by bit pattern: a function's values, and its derivative times an upstream gradient.

Entries are loaded one by one into a vector. On AMD's Zen 5, gather instructions take up to 1.7 times as long.
"""

import functools
from typing import NamedTuple

import torch

from ..._sizes import ceil_div
from ..operands import address
from ..strides import lie_alike
from . import isa as isas
from .isa import Isa
from .jit import (
    F32,
    F64,
    I16,
    I32,
    I64,
    Kernel,
    Launch,
    Pointer,
    Record,
    Schedule,
    Scratch,
    Value,
    kernel,
    loop,
    minimum,
    vector_of,
    when,
)
from .pages import prefer_huge_pages

# About 10 µs of work, which repays waking a thread. Whole cache lines, so that no two tasks share one.
TASK_ELEMENTS = 1 << 15

_VALUES_AT_ONCE = 8

# From this size glibc never reuses freed memory, and page faults take several times as long as the lookup.
_ALWAYS_FRESH_BYTES = 32 << 20

# Of float64's 53 bits 13 stay: float16's 11, and two more, after which a second rounding is harmless.
_DROPPED_BITS = (1 << 40) - 1


class _Call(NamedTuple):
    table: int
    x: int
    grad: int
    out: int  # may be `x` or `grad`: each element is read before it is written
    elements: int


def _span(job: Record, task: Value, step: int) -> tuple[Value, Value, Value]:
    """A task's first element, the end of its whole steps, and its end."""
    first = task * TASK_ELEMENTS
    end = minimum(first + TASK_ELEMENTS, job.elements)
    return first, end & -step, end


def _entries(table: Pointer, x: Pointer, lanes: int) -> Value:
    """The table's entries for a vector of `x`. Loads limit this loop, so each brings two patterns."""
    pairs = [(x + lane).to(I32).load() for lane in range(0, lanes, 2)]
    return vector_of([table[pattern.to(I64)] for pair in pairs for pattern in (pair & 0xFFFF, pair >> 16)])


@kernel(_Call)
def look_up_values(job: Record, task: Value, scratch: Scratch, isa: Isa) -> None:
    """out = table[x]"""
    table, x, out = (Pointer(start, I16) for start in (job.table, job.x, job.out))
    first, whole, end = _span(job, task, _VALUES_AT_ONCE)
    for i in loop(first, whole, _VALUES_AT_ONCE):
        (out + i).store(_entries(table, x + i, _VALUES_AT_ONCE))
    for i in loop(whole, end):
        out[i] = table[x[i].to(I64)]


@kernel(_Call)
def scale_by_derivatives(job: Record, task: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype) -> None:
    """out = grad · table[x]"""
    table = Pointer(job.table, F64)
    x, grad, out = Pointer(job.x, I16), Pointer(job.grad, dtype), Pointer(job.out, dtype)

    def step(i: Value, count: Value | None = None) -> None:
        if count is None:
            slopes = _entries(table, x + i, isa.lanes)
        else:
            slopes = vector_of([table[x[i + minimum(count - 1, lane)].to(I64)] for lane in range(isa.lanes)])
        products = (grad + i).load(isa.lanes, count).to(F64) * slopes
        (out + i).store(_rounded_to_odd(products), count)

    first, whole, end = _span(job, task, isa.lanes)
    for i in loop(first, whole, isa.lanes):
        step(i)
    with when(whole < end):
        step(whole, end - whole)


def _rounded_to_odd(doubles: Value) -> Value:
    """As float32, with a last bit that records whether any were lost, so that narrowing rounds once.

    13 bits fit float32 even among its subnormals, down to where bfloat16 has only zero left.
    """
    words = doubles.reinterpret(I64)
    sticky = words | ((words & _DROPPED_BITS) + _DROPPED_BITS)
    return (sticky & ~_DROPPED_BITS).reinterpret(F64).to(F32)


def values(table: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`table[x]`, into a new, dense `out`. The table has a 16-bit entry for each pattern."""
    _prepare(out)
    x = _laid_out_like(out, x, spare=out)
    launch = _launch(look_up_values, out.numel(), torch.get_num_threads(), isas.current())
    launch.run(table.data_ptr(), address(x), 0, out.data_ptr())
    return out


def scaled_derivatives(
    table: torch.Tensor, grad: torch.Tensor, x: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    """`grad * table[x]`, rounded once. The table is float64; `grad` has the dtype and shape of `x`."""
    _prepare(out)
    grad = _laid_out_like(out, grad, spare=out)
    x = _laid_out_like(out, x, spare=None if grad is out else out)
    launch = _launch(scale_by_derivatives, out.numel(), torch.get_num_threads(), isas.current(), x.dtype)
    launch.run(table.data_ptr(), address(x), address(grad), out.data_ptr())
    return out


def _prepare(out: torch.Tensor) -> None:
    if out.nbytes >= _ALWAYS_FRESH_BYTES:
        prefer_huge_pages(out.data_ptr(), out.nbytes)


def _laid_out_like(out: torch.Tensor, tensor: torch.Tensor, spare: torch.Tensor | None) -> torch.Tensor:
    """`tensor`, or a copy of it in `spare`, whose elements lie in memory as those of the dense `out` do."""
    if tensor.stride() == out.stride() or lie_alike(out.shape, out.stride(), tensor.stride()):
        return tensor
    return (torch.empty_like(out) if spare is None else spare).copy_(tensor)


@functools.lru_cache(maxsize=256)
def _launch(lookup: Kernel, elements: int, threads: int, isa: Isa, *variant: torch.dtype) -> Launch:
    tasks = ceil_div(elements, TASK_ELEMENTS)
    return lookup.bind(Schedule(tasks, workers=max(1, min(tasks, threads))), [elements], isa, *variant)
