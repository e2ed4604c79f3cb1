"""Keeping a step whole when the process forks, exits, runs short of memory or gets a Ctrl-C."""

from __future__ import annotations

import atexit
import ctypes
import mmap
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file, and keep its permissions. Readers, also after a crash, see all the old or all the new.

    `tempfile` would hang on Windows, where it tries 2³¹ names in a folder that it may not write to.
    """
    draft = path.with_name(f".halfwise-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def fork_safe_lock() -> threading.RLock:
    """A lock that a fork waits for. The child would otherwise inherit it held, and its work half done."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class _LastStep:
    """Runs a step when Python frees its exit handlers: after the last has run, and before it shuts down."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step, self._is_exiting = step, False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:  # a forked child may drop the handlers without running them
            self._step()


def after_exit_handlers(step: Callable[[], None]) -> None:
    """Run `step` after every exit handler. `atexit` would run it before those registered earlier."""
    atexit.register(_LastStep(step))


def has_memory(size: int) -> bool:
    """Whether `size` bytes can be mapped. None of them is touched."""
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        return False
    return True


def require_memory(size: int, purpose: str) -> None:
    """Raise `MemoryError` ahead of a step that would end the process if it ran out, as LLVM does."""
    if not has_memory(size):
        raise MemoryError(f"halfwise: {purpose} needs {size >> 20} MiB of free memory, and there is less")


_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_SIGACTION_BYTES = 256  # more than its structure takes on any system


class _DeferredHandler:
    """Stands in for the program's handler of Ctrl-C, and calls it later unless `is_open`."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self._handler = handler
        self._arrivals: list[FrameType | None] = []
        self.is_open = False
        self.raised: BaseException | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._arrivals.append(frame)
        if self.is_open:
            self.deliver()

    def deliver(self) -> None:
        if self._arrivals:
            frame, self._arrivals = self._arrivals[0], []
            try:
                self._handler(signal.SIGINT, frame)
            except BaseException as error:
                self.raised = error
                raise


_deferring: list[_DeferredHandler] = []  # the main thread's, innermost last


def _open_all() -> None:
    """Stop deferring Ctrl-C in a child. If another thread forked it, it never leaves these blocks."""
    for deferred in _deferring:
        deferred.is_open = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_all)


def _handler() -> Any:
    """Python's handler of Ctrl-C, or None outside the main thread, where none is raised."""
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


def _set_handler(handler: Any) -> None:
    """Set Python's handler of Ctrl-C, and keep the one that C code such as faulthandler or MPI has set.

    `signal.signal` replaces both, and only `sigaction` can read the second and put it back.
    """
    in_c = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(signal.SIGINT, None, in_c)
    signal.signal(signal.SIGINT, handler)
    _sigaction(signal.SIGINT, in_c, None)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C to this block's end, or its next `interruptible` part, so no state is half changed."""
    if not callable(handler := _handler()):
        yield
        return
    _set_handler(deferred := _DeferredHandler(handler))
    _deferring.append(deferred)
    try:
        yield
    finally:
        _deferring.remove(deferred)
        try:
            if _handler() is deferred:
                _set_handler(handler)
        finally:
            deferred.is_open = True  # for any handler that has been set since, and calls this one
        deferred.deliver()


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C through in a long part of an `uninterrupted` block, which may be left at any point."""
    if not _deferring or _handler() is None:
        yield
        return
    deferred = _deferring[-1]
    was_open, deferred.raised = deferred.is_open, None
    try:
        deferred.is_open = True
        deferred.deliver()
        yield
    finally:
        deferred.is_open = was_open
    if deferred.raised is not None:  # in a destructor or a weak reference's callback, where Python drops it
        raise deferred.raised
