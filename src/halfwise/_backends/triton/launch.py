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

# The widest access, on both makers' GPUs.
VECTOR_BYTES = 16

# Of 32 threads each on NVIDIA's GPUs, and of 64 on AMD's data-centre ones.
_WARPS = 4
# ROCm counts a grid's threads in 32 bits, and a program has up to 256.
_MAX_PROGRAMS = 1 << 23


def kernel(function: Callable[..., None]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is tl.int64])


@triton.jit
def program_number(first: tl.tensor) -> tl.tensor:
    """In 64 bits, and so is every offset that is made from it."""
    return tl.program_id(0).to(tl.int64) + first


def launch(function: Any, programs: int, on: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    """Triton takes the current device and its current stream, wherever the arguments are."""
    with torch.cuda.device_of(on):
        for first in range(0, programs, _MAX_PROGRAMS):
            grid = (min(programs - first, _MAX_PROGRAMS),)
            function[grid](first, *arguments, num_warps=_WARPS, **constants)
