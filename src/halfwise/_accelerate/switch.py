"""The process-wide switch. It is not per thread, since backward passes and data loaders have their own."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from .._process import fork_safe_lock, uninterrupted
from . import hooks, table

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_RUNS_LATER = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


@dataclass(eq=False)
class _Request:
    state: bool
    thread: int
    handle: "weakref.ref[Switch]"  # once that is gone, nothing can withdraw the request
    is_block: bool = False


# The latest request decides. Had each `with` block restored the state that it found, two blocks that
# overlap in different threads would leave the switch on for good.
_requests: list[_Request] = []
_lock = fork_safe_lock()


def install_hooks() -> None:
    with _lock:
        if not table.is_installed:
            with uninterrupted():  # or an operator could stay unserved for good
                table.install()


class Switch:
    """What `enable()` and `disable()` return.

    The switch has already been set. Use this as a context manager or a decorator to limit the effect to a
    block or a function. Decorating a generator or a coroutine function raises `TypeError`, since its body
    runs after the call has returned.
    """

    def __init__(self, state: bool) -> None:
        self._state = state
        self._entered: list[_Request] = []
        self._request: _Request | None = self._ask()

    def _ask(self) -> _Request:
        request = _Request(self._state, threading.get_ident(), weakref.ref(self))
        with _lock:
            if self._state:
                install_hooks()
            _forget_superseded()
            _requests.append(request)
            hooks.active = self._state
        return request

    def __enter__(self) -> None:
        unused, self._request = self._request, None
        own = [request for request in _requests[:] if request.thread == threading.get_ident()]
        request = unused if unused and own[-1:] == [unused] else self._ask()
        request.is_block = True
        self._entered.append(request)

    def __exit__(self, *exception: object) -> None:
        with _lock:
            own = [request for request in self._entered if request.thread == threading.get_ident()]
            request = (own or self._entered)[-1]  # a generator may be finished by another thread
            self._entered.remove(request)
            _withdraw(request)

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        if self._request is not None:
            _withdraw(self._request)
            self._request = None
        if any(test(function) for test in _RUNS_LATER):
            raise TypeError(
                f"halfwise: the body of {function.__name__} runs after the call has returned, where a "
                "decorator has no effect. Put a `with` block inside it, or around its use."
            )

        @functools.wraps(function)
        def switched(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            with Switch(self._state):
                return function(*arguments, **keywords)

        return switched


def _withdraw(request: _Request) -> None:
    """Undo a request, and its thread's later ones up to any open block, such as another coroutine's."""
    with _lock:
        if request in _requests:
            for later in _requests[_requests.index(request) :]:
                if later.thread == request.thread:
                    if later is not request and later.is_block and later.handle() is not None:
                        break
                    _requests.remove(later)
        hooks.active = bool(_requests) and _requests[-1].state


def _forget_superseded() -> None:
    """Keep the list short: of a thread's plain calls since the last open block, only the last can matter."""
    superseded: set[int] = set()
    for request in _requests[::-1]:
        if request.handle() is not None:
            break
        if request.thread in superseded:
            _requests.remove(request)
        superseded.add(request.thread)


def enable() -> Switch:
    """Send PyTorch's half-precision CPU calls to halfwise's kernels, in every thread, from now on.

    It works for models cast with `.bfloat16()` or `.half()`, under CPU autocast, in `inference_mode`, and in
    compiled code. A backward pass uses halfwise's kernels if the switch is on when that pass runs.

    Returns:
        A context manager and decorator. With `with enable():` or `@enable()`, the earlier state comes back at
        the end of the block or of each call.

    **What stays the same.** A program that works without `enable()` works with it. Only its speed and
    rounding change.

    - Results and gradients have PyTorch's dtypes and strides. They share memory, or are views, only where
      PyTorch's do.
    - If PyTorch lets you edit a tensor between forward and backward, you still may.
    - Calls in other dtypes or on other devices go to PyTorch, and give the same bits as before.
    - Invalid calls go to PyTorch too, and get its result or error. So does a product with `alpha=0`, or with
      an `out` whose range of addresses overlaps an input's.
    - Importing halfwise changes no result or setting of PyTorch.

    **Switching.** There is one switch for the whole process, and it is safe to switch while other threads
    compute. Blocks may nest, and may overlap between threads or coroutines. The latest block that is still
    open decides. Switch outside a compiled function, not inside it.

    A region under `checkpoint(..., use_reentrant=False)` is recomputed with the kernels of its forward pass,
    even if the switch has changed since.
    """
    return Switch(True)


def disable() -> Switch:
    """Undo `enable()`: send every call to PyTorch's own kernels again, in every thread.

    Returns:
        A context manager and decorator. With `with disable():` or `@disable()`, the earlier state comes back
        at the end of the block or of each call.
    """
    return Switch(False)


def is_enabled() -> bool:
    """Return whether `enable()` is in effect. The answer is the same in every thread."""
    return hooks.active
