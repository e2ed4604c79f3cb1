"""An optimizer's step in one pass, with stochastic rounding. `reference/update.py` gives the same bits."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch

from ..._sizes import ceil_div
from ..operands import address, address_to_write
from ..update_rules import MIXING, Functions, Numbers, Rule
from . import isa as isas
from .isa import Isa
from .jit import (
    F32,
    I16,
    I32,
    Launch,
    Pointer,
    Record,
    Schedule,
    Scratch,
    Value,
    intrinsic,
    kernel,
    lane_numbers,
    maximum,
    minimum,
    select,
    shuffle,
)
from .lines.walk import Line, Step

# About 30 µs of work, and few enough tasks that each is a long stretch of memory.
_LEAST_TASK_ELEMENTS, _TASKS_PER_THREAD = 1 << 15, 8
# Elements. The arithmetic fills the processor's window, so it would not run ahead to the next loads.
_PREFETCH_DISTANCE = 512
_FUNCTIONS = Functions(functools.partial(intrinsic, "sqrt"), maximum, select)


class _Tensors(NamedTuple):
    weight: int
    source: int
    state_0: int
    state_1: int
    state_2: int
    key: int


class _Size(NamedTuple):
    length: int
    piece: int


def _random_bits(step: Step, key: Value) -> Value:
    """16 for each element. Two neighbours share one word."""
    width = step.lanes.width
    words = lane_numbers(width // 2) + ((step.place >> 1).to(I32) + key)
    for shift, factor in MIXING:
        words = (words ^ (words >> shift)) * factor
    if step.lanes.is_paired:
        return shuffle(words & 0xFFFF, range(width), words >> 16)
    return words.reinterpret(I16).to(I32)


def _rounded(x: Value, dtype: torch.dtype, bits: Value, nan_may_carry: bool) -> Value:
    """One of the two neighbours in `dtype`, each as likely as it is near."""
    if dtype is torch.float32:
        return x
    if dtype is torch.bfloat16:
        chosen = ((x.reinterpret(I32) + bits) & -0x10000).reinterpret(F32)
    else:  # moved by the least normal number, a subnormal one has that number's spacing
        least = torch.finfo(dtype).tiny
        offset = select(intrinsic("fabs", x) < least, intrinsic("copysign", x.like(least), x), 0.0)
        chosen = (((x + offset).reinterpret(I32) + (bits >> 3)) & -0x2000).reinterpret(F32) - offset
    return select(x != x, x, chosen) if nan_may_carry else chosen


def _store(step: Step, target: Pointer, exact: Value) -> None:
    """Store numbers that need no rounding."""
    if target.kind is not torch.bfloat16:
        return step.store(target, exact)
    words, half = exact.reinterpret(I32), step.lanes.width // 2
    if step.lanes.is_paired:
        packed = ((words.part(0, half) >> 16) | (words.part(half, half) & -0x10000)).reinterpret(I16)
    else:
        packed = (words >> 16).to(I16)
    (target + step.offset).bits.store(packed, step.lanes.present)


@kernel(_Tensors, Numbers, _Size)
def update_weights(
    job: Record, task: Value, scratch: Scratch, isa: Isa, rule: Rule, dtypes: tuple[torch.dtype, ...]
) -> None:
    starts = job.weight, job.source, job.state_0, job.state_1, job.state_2
    weight, source, *state = map(Pointer, starts, dtypes)
    numbers = SimpleNamespace(**{name: getattr(job, name).to(F32) for name in Numbers._fields})
    key, first = job.key.to(I32), task * job.piece
    row = Line.row(job.length, isa, dtypes[0])
    for step in row._replace(first=first, stop=minimum(first + job.piece, job.length)).steps():
        for each in (weight, source, *state):
            for line in range(0, step.lanes.width, each.per_line):
                (each + step.offset + (line + _PREFETCH_DISTANCE)).prefetch()
        results = rule(numbers, _FUNCTIONS, *map(step.load, (weight, source, *state)))
        # All take the same bits. Each is still unbiased, and a ratio of two moments gains by it.
        bits = _random_bits(step, key)
        for target, result, dtype in zip((weight, *state), results, (dtypes[0], *dtypes[2:]), strict=True):
            _store(step, target, _rounded(result, dtype, bits, nan_may_carry=torch.float32 in dtypes))


@functools.lru_cache(maxsize=256)
def _plan(length: int, rule: Rule, dtypes: tuple[torch.dtype, ...], isa: Isa, threads: int) -> Launch:
    piece = _LEAST_TASK_ELEMENTS * ceil_div(length, _LEAST_TASK_ELEMENTS * _TASKS_PER_THREAD * threads)
    tasks = ceil_div(length, piece)
    return update_weights.bind(Schedule(tasks, min(tasks, threads)), [length, piece], isa, rule, dtypes)


def prepare(rule: Rule, numbers: Numbers, key: int, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """The weight, the source and the state are not empty, and have one shape and strides, without gaps."""
    weight, source, *state = tensors
    weight_at, *state_at = (address_to_write(x, x.nbytes) for x in (weight, *state))
    launch = _plan(
        weight.numel(), rule, tuple(x.dtype for x in tensors), isas.current(), torch.get_num_threads()
    )
    arguments = weight_at, address(source, source.nbytes), *state_at, *[0] * (3 - len(state)), key, *numbers
    torch.autograd.graph.increment_version([weight, *state])
    return lambda held=tensors: launch.run(*arguments)  # type: ignore[misc]
