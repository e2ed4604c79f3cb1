"""Casts between storage types. PyTorch converts 8-bit floats one at a time."""

import functools
from typing import NamedTuple

import torch

from ..._internals.tensors import empty_on_cpu
from ..._sizes import ceil_div
from ..operands import address
from . import isa as isas
from .isa import Isa
from .jit import I16, I32, Launch, Pointer, Record, Schedule, Scratch, Value, kernel, minimum, select, vectors
from .pages import ALWAYS_FRESH_BYTES, prefer_huge_pages

# About 10 µs of work, which repays waking a thread.
_TASK_ELEMENTS = 1 << 16


class _Call(NamedTuple):
    x: int
    out: int
    elements: int


@kernel(_Call)
def convert(
    job: Record, task: Value, scratch: Scratch, isa: Isa, source: torch.dtype, target: torch.dtype
) -> None:
    """out = x, rounded once"""
    first, width = task * _TASK_ELEMENTS, 4 * isa.lanes  # a whole vector of bytes
    x, out = Pointer(job.x, source) + first, Pointer(job.out, target) + first
    for i, count in vectors(minimum(job.elements - first, _TASK_ELEMENTS), width):
        floats = (x + i).load(width, count)
        if source.itemsize == 1 and target is torch.bfloat16:  # there is nothing to round
            upper = (floats.reinterpret(I32) >> 16).to(I16)
            (out + i).bits.store(select((upper & 0x7FFF) > 0x7F80, 0x7FC0, upper), count)
        else:
            (out + i).store(floats, count)


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy with the same strides, of a CPU tensor that has elements, and no gaps or repeats."""
    source, out = address(x, x.nbytes), empty_on_cpu(tuple(x.shape), x.stride(), dtype)
    if out.nbytes >= ALWAYS_FRESH_BYTES:
        prefer_huge_pages(out.data_ptr(), out.nbytes)
    _launch(x.numel(), torch.get_num_threads(), isas.current(), x.dtype, dtype).run(source, out.data_ptr())
    return out


@functools.lru_cache(maxsize=256)
def _launch(elements: int, threads: int, isa: Isa, *dtypes: torch.dtype) -> Launch:
    tasks = ceil_div(elements, _TASK_ELEMENTS)
    return convert.bind(Schedule(tasks, min(tasks, threads)), [elements], isa, *dtypes)
