"""Dispatch modes, function modes and the profiler, through which code can watch every call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._library import simple_registry
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode, _push_mode

from .operators import OpOverload

_CPU_AUTOCAST = torch._C.DispatchKey.AutocastCPU

# A block whose operators no dispatch mode sees.
hidden_from_modes: Any = torch._C._DisableTorchDispatch
function_modes: Callable[[], list[Any]] = _get_current_function_mode_stack
# Unlike `with mode:`, they change only this thread's state.
push_mode, pop_mode, innermost_mode = _push_mode, _pop_mode, _get_current_dispatch_mode


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Do without PyTorch's wrapper that hides a mode from Dynamo. It imports Dynamo, in seconds."""
        return False


@contextmanager
def callers_autocast() -> Iterator[None]:
    """Inside a dispatch mode, where autocast is off, bring back the caller's for a custom operator."""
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


def count_flops(op: OpOverload, formula: Callable[..., int]) -> None:
    """Give `FlopCounterMode` a formula, once `op` meets a dispatch mode. Importing it would import Triton.

    Before an operator goes to a mode, PyTorch looks for a rule for that mode's class. The hook is there.
    """
    rules: Any = simple_registry.singleton.find(op.name()).torch_dispatch_rules
    find_rule, packet = rules.find, op.overloadpacket

    def register_and_find_rule(mode_class: type) -> Any:
        if "torch.utils.flop_counter" not in sys.modules:
            return find_rule(mode_class)
        from torch.utils.flop_counter import _FlopCounterMode, flop_registry, shape_wrapper

        registered = flop_registry.setdefault(packet, shape_wrapper(formula))

        def count(mode: Any, *call: Any) -> Any:
            mode.counter.flop_registry.setdefault(packet, registered)  # it copied the registry earlier
            return mode.__torch_dispatch__(*call)

        return find_rule(mode_class) or (count if issubclass(mode_class, _FlopCounterMode) else None)

    rules.find = register_and_find_rule


def profiled_as_products(count: int, rows: int, depth: int, columns: int) -> AbstractContextManager[object]:
    """A block that the profiler records as a `bmm` of these sizes. It counts FLOPs only by such names."""
    if not torch.autograd._profiler_enabled():
        return nullcontext()
    operands = [torch.empty(count, *shape, device="meta") for shape in ((rows, depth), (depth, columns))]
    return torch._C._profiler._RecordFunctionFast("aten::bmm", operands)
