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
    """Python lets go of its exit handlers once the last has run, and only then starts to shut down."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step, self._is_exiting = step, False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:  # a forked child may drop the handlers without running them
            self._step()


def after_exit_handlers(step: Callable[[], None]) -> None:
    """Unlike with `atexit.register`, after those that were registered earlier too."""
    atexit.register(_LastStep(step))


def has_memory(size: int) -> bool:
    """Whether that much can be mapped. None of it is touched."""
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        return False
    return True


def require_memory(size: int, purpose: str) -> None:
    if not has_memory(size):
        raise MemoryError(f"halfwise: {purpose} needs {size >> 20} MiB of free memory, and there is less")


_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_SIGACTION_BYTES = 256  # more than its structure takes on any system


class _Hold:
    """Stands in for the program's handler of Ctrl-C."""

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


_holds: list[_Hold] = []  # the main thread's, innermost last


def _open_all() -> None:
    """A child that another thread forks would never reach the end of these blocks."""
    for hold in _holds:
        hold.is_open = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_all)


def _handler() -> Any:
    """None in a thread where no Ctrl-C is raised."""
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


def _set_handler(handler: Any) -> None:
    """Python's alone. `signal.signal` also replaces one that C code, such as faulthandler, has set."""
    in_c = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(signal.SIGINT, None, in_c)
    signal.signal(signal.SIGINT, handler)
    _sigaction(signal.SIGINT, in_c, None)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C that arrives in this block takes effect at its end, or in the next `interruptible` part."""
    if not callable(handler := _handler()):
        yield
        return
    _set_handler(hold := _Hold(handler))
    _holds.append(hold)
    try:
        yield
    finally:
        _holds.remove(hold)
        try:
            if _handler() is hold:
                _set_handler(handler)
        finally:
            hold.is_open = True  # for any handler that has been set since, and calls this one
        hold.deliver()


@contextmanager
def interruptible() -> Iterator[None]:
    """A long part of an `uninterrupted` block, which may be left at any point."""
    if not _holds or _handler() is None:
        yield
        return
    hold = _holds[-1]
    was_open, hold.raised = hold.is_open, None
    try:
        hold.is_open = True
        hold.deliver()
        yield
    finally:
        hold.is_open = was_open
    if hold.raised is not None:  # in a destructor or a weak reference's callback, where Python drops it
        raise hold.raised
