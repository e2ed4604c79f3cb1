"""One pass over tensors whose elements lie alike in memory."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._sizes import ceil_div
from .launch import launch, program_number

# Two 16-byte accesses for each of NVIDIA's 128 threads, and one for each of AMD's 256.
BLOCK = tl.constexpr(2048)


@triton.jit
def for_each_block(
    first: tl.tensor, elements: tl.tensor, body: tl.constexpr, operands: tl.tuple, OPTION: tl.constexpr
) -> None:
    """Only the last block has a mask: under one that may end anywhere, no access is wide."""
    start = program_number(first) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    if start + BLOCK <= elements:
        body(operands, offsets, None, OPTION)
    else:
        body(operands, offsets, offsets < elements, OPTION)


def launch_over(function: Any, out: torch.Tensor, *inputs: torch.Tensor, **constants: Any) -> torch.Tensor:
    launch(function, ceil_div(out.numel(), BLOCK.value), out, out.numel(), out, *inputs, **constants)
    return out
