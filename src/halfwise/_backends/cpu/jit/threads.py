"""PyTorch's thread pool, and the scratch memory that its threads work in."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from pathlib import Path
from typing import Any

import torch

_LIBRARIES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")

_OMP_PAUSE_SOFT = 1

# Bytes of scratch for each thread. Work that needs more is long enough to pay for fresh pages.
_MOST_KEPT = 8 << 20


@functools.cache
def _torch_function(name: str) -> Any:
    """A C function from PyTorch's CPU library or one that it links to, or None."""
    folder = Path(torch.__file__).parent / "lib"
    # A distribution's own build keeps its libraries on the system's path.
    for library in (*(str(folder / file) for file in _LIBRARIES), *_LIBRARIES):
        with contextlib.suppress(OSError, AttributeError):
            return getattr(ctypes.CDLL(library), name)
    return None


@functools.cache
def parallel_for_address() -> int:
    """The address of `torch_parallel_for`, in PyTorch's stable C interface; 0 in a build without it."""
    return ctypes.cast(_torch_function("torch_parallel_for"), ctypes.c_void_p).value or 0


def work_alone() -> None:
    """Keep PyTorch from starting a pool for this thread. Other threads keep their counts."""
    torch.get_num_threads()  # a thread's first use sets its count, and would undo this
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if set_count := _torch_function(name):
            set_count(1)


def release_pool() -> None:
    """End OpenMP's idle threads. It starts new ones when it needs them.

    A forked child would wait for ever on GNU OpenMP's threads, which it lacks. Stock half products are often
    serial, so a program that forks could otherwise hang only with halfwise.
    """
    if pause := _torch_function("omp_pause_resource_all"):
        pause(_OMP_PAUSE_SOFT)


if sys.platform == "linux":
    os.register_at_fork(before=release_pool)


class _Kept(threading.local):
    """One buffer for each calling thread, kept because fresh pages cost more than a small product does."""

    scratch: tuple[object, int, int] = (None, 0, 0)


kept = _Kept()


def new_scratch(size: int) -> tuple[object, int, int]:
    """`size` bytes on a cache line: their owner, which the caller holds, their address and their size."""
    storage = torch.UntypedStorage(size, device="cpu")
    scratch = storage, storage.data_ptr(), size
    if size <= _MOST_KEPT * torch.get_num_threads():
        kept.scratch = scratch
    return scratch
