"""Dispatch modes, function modes and the profiler, through which code can watch every call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode

_CPU_AUTOCAST = torch._C.DispatchKey.AutocastCPU

# A block whose operators no dispatch mode sees.
hidden_from_modes: Any = torch._C._DisableTorchDispatch


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The wrapper that does it would import Dynamo, which takes seconds."""
        return False


@contextmanager
def callers_autocast() -> Iterator[None]:
    """A dispatch mode runs with autocast off. Without one, it would be on inside a custom operator."""
    with torch.overrides.enable_reentrant_dispatch():
        excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(_CPU_AUTOCAST)
    before = torch._C._dispatch_tls_is_dispatch_key_excluded(_CPU_AUTOCAST)
    torch._C._dispatch_tls_set_dispatch_key_excluded(_CPU_AUTOCAST, excluded)
    try:
        yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_excluded(_CPU_AUTOCAST, before)


def is_watched() -> bool:
    """Whether anything needs to see this thread's work as operators."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._get_tracing_state() is not None
    )


def function_modes() -> list[Any]:
    return _get_current_function_mode_stack()


def profiled_as_products(count: int, rows: int, depth: int, columns: int) -> AbstractContextManager[object]:
    """A block that the profiler records as a `bmm` of these sizes. It counts FLOPs only by such names."""
    if not torch.autograd._profiler_enabled():
        return nullcontext()
    operands = [torch.empty(count, *shape, device="meta") for shape in ((rows, depth), (depth, columns))]
    return torch._C._profiler._RecordFunctionFast("aten::bmm", operands)
