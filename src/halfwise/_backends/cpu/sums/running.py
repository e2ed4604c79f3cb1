"""Adding a term to two running sums in one pass: one in float32, and one that is rounded at every step."""

import functools
from typing import NamedTuple

import torch

from ...._sizes import ceil_div
from ...operands import address, address_to_write
from .. import isa as isas
from ..isa import Isa
from ..jit import F32, Launch, Pointer, Record, Schedule, Scratch, Value, kernel, minimum, vectors

_TASK_ELEMENTS = 1 << 15


class _Arguments(NamedTuple):
    exact: int
    rounded: int
    term: int
    length: int


@kernel(_Arguments)
def add_to_both(job: Record, task: Value, scratch: Scratch, isa: Isa, dtype: torch.dtype) -> None:
    first = task * _TASK_ELEMENTS
    for place, count in vectors(minimum(job.length - first, _TASK_ELEMENTS), isa.lanes):
        term = (Pointer(job.term, dtype) + (first + place)).load(isa.lanes, count)
        for start in (Pointer(job.exact, F32), Pointer(job.rounded, dtype)):
            total = start + (first + place)
            total.store(total.load(isa.lanes, count) + term, count)


@functools.lru_cache(maxsize=64)
def _plan(length: int, dtype: torch.dtype, isa: Isa, threads: int) -> Launch:
    tasks = ceil_div(length, _TASK_ELEMENTS)
    return add_to_both.bind(Schedule(tasks, min(tasks, threads)), [length], isa, dtype)


def add(exact: torch.Tensor, rounded: torch.Tensor, term: torch.Tensor) -> None:
    """In place. The three are not empty, and have one shape and the same strides, without gaps."""
    sums = [address_to_write(each, each.nbytes) for each in (exact, rounded)]
    launch = _plan(term.numel(), term.dtype, isas.current(), torch.get_num_threads())
    launch.run(*sums, address(term, term.nbytes))
