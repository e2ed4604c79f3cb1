"""Telling PyTorch's profiler of the matrix products inside a fused kernel."""

from contextlib import AbstractContextManager, nullcontext

import torch


def profiled_as_products(count: int, rows: int, depth: int, columns: int) -> AbstractContextManager[object]:
    """A block that the profiler records as a `bmm` of these sizes. It counts FLOPs only by such names."""
    if not torch.autograd._profiler_enabled():
        return nullcontext()
    operands = [torch.empty(count, *shape, device="meta") for shape in ((rows, depth), (depth, columns))]
    return torch._C._profiler._RecordFunctionFast("aten::bmm", operands)
