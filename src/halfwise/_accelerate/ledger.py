"""Counting and timing the half-precision CPU calls of a process, by who computed them.

Each moment is booked once. What an override or one of halfwise's operators calls is part of that call. What
one of PyTorch's kernels calls is part of that kernel, except for calls that halfwise serves.
"""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, NamedTuple

import torch

from .._formats import HALF_DTYPES
from .._internals import dispatch, operators, watching
from .._internals.operators import OpOverload
from .._internals.tensors import TRACING_TENSOR_TYPES
from . import table
from .override import Function


class Entry(NamedTuple):
    served: bool
    operator: str
    dtype: torch.dtype
    calls: int
    seconds: float


class _Thread(threading.local):
    serving = False
    served_seconds = 0.0
    last_served: OpOverload | None = None


_thread = _Thread()
_totals: dict[tuple[bool, str, torch.dtype], tuple[int, float]] = {}
_lock = threading.RLock()
is_started = False
# The nodes that the compile back end has left to PyTorch, by operator and reason.
nodes_left: Counter[tuple[str, str]] = Counter()


def start() -> None:
    """Watch this thread, and those that start later, for the rest of the process."""
    global is_started
    if not watching.key_is_free():
        raise RuntimeError(f"halfwise: no report is possible, as the {watching.KEY} dispatch key is in use")
    table.install(wrap=_timed)
    dispatch.lasting_library("_").fallback(torch.library.fallthrough_kernel, watching.KEY)
    libraries = {name: dispatch.lasting_library(name) for name in ("aten", "halfwise")}
    for op in watching.working_operators(tuple(libraries)):
        kernel = _stock_kernel(op) if op.namespace == "aten" else _own_kernel(op)
        dispatch.register_kernel(libraries[op.namespace], op, kernel, watching.KEY, with_keyset=True)
    is_started = True
    watching.watch_this_thread(True)
    threading.setprofile(_watch_new_thread)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_start_afresh)


def close() -> list[Entry]:
    """Stop watching this thread, and hand over what has been booked, slowest first."""
    watching.watch_this_thread(False)
    with _lock:
        entries = [Entry(*key, *total) for key, total in _totals.items()]
        _totals.clear()
    return sorted(entries, key=lambda entry: -entry.seconds)


def _watch_new_thread(*event: object) -> None:
    sys.setprofile(None)
    # What halfwise does in a thread of its own is part of the call that waits for it.
    watching.watch_this_thread(not threading.current_thread().name.startswith("halfwise-"))


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _totals.clear()
    nodes_left.clear()


def _half_dtype(values: Iterable[Any]) -> torch.dtype | None:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.dtype in HALF_DTYPES and value.is_cpu and type(value) not in TRACING_TENSOR_TYPES:
                return value.dtype
        elif isinstance(value, list | tuple) and (dtype := _half_dtype(value)):
            return dtype
    return None


def _book(served: bool, name: str, seconds: float, arguments: Iterable[Any], result: Any) -> None:
    with watching.unseen_by_torch_function():
        dtype = _half_dtype(arguments) or _half_dtype([result])
    if dtype is not None:
        with _lock:
            calls, earlier = _totals.get((served, name, dtype), (0, 0.0))
            _totals[served, name, dtype] = calls + 1, earlier + seconds


def time_compiled_run(run: Callable[[], None], tensors: Iterable[torch.Tensor]) -> None:
    """Book one of the compile back end's native calls, which the dispatcher never sees."""
    began = perf_counter()
    run()
    _book(True, "compiled graph", perf_counter() - began, tensors, None)


def _timed(op: OpOverload, serve: Function) -> Function:
    name = operators.name_of(op)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        if _thread.serving:
            return serve(*arguments, **keywords)
        try:
            _thread.serving = True
            with watching.unwatched():
                began = perf_counter()
                result = serve(*arguments, **keywords)
                seconds = perf_counter() - began
        finally:
            _thread.serving = False
        if result is not None:
            _thread.served_seconds += seconds
            _thread.last_served = op
            _book(True, name, seconds, arguments, result)
        return result

    return timed


def _own_kernel(op: OpOverload) -> Callable[..., Any]:
    go_on = watching.continuation(op)
    timed = _timed(op, go_on)

    def kernel(keys: Any, *arguments: Any) -> Any:
        return (go_on if watching.will_be_rewritten(op, keys) else timed)(keys, *arguments)

    return kernel


def _stock_kernel(op: OpOverload) -> Callable[..., Any]:
    name, go_on = operators.name_of(op), watching.continuation(op)

    def kernel(keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if watching.will_be_rewritten(op, keys):
            return go_on(keys, *arguments, **keywords)
        _thread.last_served, served_before = None, _thread.served_seconds
        with watching.unwatched():
            began = perf_counter()
            result = go_on(keys, *arguments, **keywords)
            seconds = perf_counter() - began
        if _thread.last_served is not op and not _thread.serving:
            _book(False, name, seconds - (_thread.served_seconds - served_before), arguments, result)
        return result

    return kernel
