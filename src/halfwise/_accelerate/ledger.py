"""Counting and timing the half-precision CPU calls of a process, by who computed them.

Each moment is booked once. What an override or one of halfwise's operators calls is part of that call. What
one of PyTorch's kernels calls is part of that kernel, except for calls that halfwise serves.
"""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from .._containers import tensors_in
from .._formats import HALF_DTYPES
from .._internals import dispatch, operators, watching
from .._internals.operators import OpOverload
from .._internals.tensors import TRACING_TENSOR_TYPES
from .._stepping import steps
from . import table
from .override import Function
from .reasons import Reason, why_left

# On tensors of fewer elements than this, a call costs more than its arithmetic.
SMALL_ELEMENTS = 1 << 14
# A row tells this many lines and shapes apart, so that its memory is bounded.
_KINDS = 64
COMPILED = "compiled graph"
_FLOAT8 = [getattr(torch, name) for name in dir(torch) if name.startswith("float8_")]
_DTYPES = frozenset({*HALF_DTYPES, *_FLOAT8})


@dataclass
class Entry:
    served: bool
    operator: str
    dtype: torch.dtype
    calls: int = 0
    seconds: float = 0.0
    small_calls: int = 0
    small_seconds: float = 0.0
    lines: dict[str, float] = field(default_factory=dict)  # seconds, by `file:line`
    shapes: dict[tuple[tuple[int, ...], ...], float] = field(default_factory=dict)  # calls
    reasons: dict[Reason, float] = field(default_factory=dict)  # seconds


class _Thread(threading.local):
    serving = False
    served_seconds = 0.0
    last_served = ""


_thread = _Thread()
_totals: dict[tuple[bool, str, torch.dtype], Entry] = {}
_users_line: Callable[[], str | None]
_lock = threading.RLock()
is_started = False
# The nodes that the compile back end has left to PyTorch, by operator and reason.
nodes_left: Counter[tuple[str, str]] = Counter()


def start(users_line: Callable[[], str | None]) -> None:
    """Watch this thread, and those that start later, for the rest of the process."""
    global is_started, _users_line
    _users_line = users_line
    if not watching.key_is_free():
        raise RuntimeError(f"halfwise: no report is possible, as the {watching.KEY} dispatch key is in use")
    table.install(wrap=_timed)
    steps.run_update = _timed_as("optimizer step", "", steps.run_update)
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
        entries = list(_totals.values())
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


def _narrow_dtype(values: Iterable[Any]) -> torch.dtype | None:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.dtype in _DTYPES and value.is_cpu and type(value) not in TRACING_TENSOR_TYPES:
                return value.dtype
        elif isinstance(value, list | tuple) and (dtype := _narrow_dtype(value)):
            return dtype
    return None


def _add(tally: dict[Any, float], kind: Hashable, amount: float) -> None:
    if kind and (kind in tally or len(tally) < _KINDS):
        tally[kind] = tally.get(kind, 0) + amount


def _book(left: OpOverload | None, name: str, seconds: float, arguments: Iterable[Any], result: Any) -> None:
    """`left` is the operator, if PyTorch computed it."""
    with watching.unseen_by_torch_function():
        if (dtype := _narrow_dtype(arguments) or _narrow_dtype([result])) is None:
            return
        tensors = [each for each in tensors_in(list(arguments)) if not each.is_nested]
        is_small = all(each.numel() < SMALL_ELEMENTS for each in tensors + tensors_in([result]))
        shapes = tuple(tuple(each.shape) for each in tensors[:3])
        reason = left and why_left(left, dtype, tensors)
    key, line = (left is None, name, dtype), _users_line()
    with _lock:
        entry = _totals.get(key) or _totals.setdefault(key, Entry(*key))
        entry.calls += 1
        entry.seconds += seconds
        if is_small:
            entry.small_calls += 1
            entry.small_seconds += seconds
        _add(entry.lines, line, seconds)
        _add(entry.shapes, shapes, 1)
        _add(entry.reasons, reason, seconds)


def time_compiled_run(run: Callable[[], None], tensors: Iterable[torch.Tensor]) -> None:
    """Book one of the compile back end's native calls, which the dispatcher never sees."""
    began = perf_counter()
    run()
    _book(None, COMPILED, perf_counter() - began, list(tensors), None)


def _timed(op: OpOverload, serve: Function) -> Function:
    return _timed_as(operators.name_of(op), operators.stem_of(op), serve)


def _timed_as(name: str, stem: str, serve: Function) -> Function:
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
            _thread.last_served = stem
            _book(None, name, seconds, arguments, result)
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
        _thread.last_served, served_before = "", _thread.served_seconds
        with watching.unwatched():
            began = perf_counter()
            result = go_on(keys, *arguments, **keywords)
            seconds = perf_counter() - began
        if _thread.last_served != operators.stem_of(op) and not _thread.serving:
            _book(op, name, seconds - (_thread.served_seconds - served_before), arguments, result)
        return result

    return kernel
