"""Launching a kernel, and what every kernel's signature has in common.

A kernel's grid has one dimension, as the others end at 65,535, and its first argument is the number of the
launch's first program. Integer arguments are 64 bits wide and never specialised: Triton would otherwise
compile again for sizes that are 1, multiples of 16 or beyond 32 bits, with other types in each variant.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from ..._sizes import ceil_div

# The widest access, on both makers' GPUs.
VECTOR_BYTES = 16
# An elementwise block: two 16-byte accesses for each of NVIDIA's 128 threads, and one for each of AMD's 256.
BLOCK = tl.constexpr(2048)

# Of 32 threads each on NVIDIA's GPUs, and of 64 on AMD's data-centre ones.
_WARPS = 4
# ROCm counts a grid's threads in 32 bits, and a program has up to 256.
_MAX_PROGRAMS = 1 << 23


def kernel(function: Callable[..., None]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is tl.int64])


@triton.jit
def program_number(first: tl.tensor) -> tl.tensor:
    """This program's place in the whole grid. It has 64 bits, and so has every offset made from it."""
    return tl.program_id(0).to(tl.int64) + first


def launch(function: Any, programs: int, on: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    """Run `programs` programs on the device of `on`. Triton itself would take the current device."""
    with torch.cuda.device_of(on):
        for first in range(0, programs, _MAX_PROGRAMS):
            grid = (min(programs - first, _MAX_PROGRAMS),)
            function[grid](first, *arguments, num_warps=_WARPS, **constants)


@triton.jit
def for_each_block(
    first: tl.tensor, elements: tl.tensor, body: tl.constexpr, operands: tl.tuple, OPTION: tl.constexpr
) -> None:
    """Run `body` on this program's block. Only the last has a mask, under which no access is wide."""
    start = program_number(first) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    if start + BLOCK <= elements:
        body(operands, offsets, None, OPTION)
    else:
        body(operands, offsets, offsets < elements, OPTION)


def launch_over(function: Any, out: torch.Tensor, *inputs: torch.Tensor, **constants: Any) -> torch.Tensor:
    """Run an elementwise kernel, on inputs whose elements lie in memory as those of `out` do."""
    launch(function, ceil_div(out.numel(), BLOCK.value), out, out.numel(), out, *inputs, **constants)
    return out
