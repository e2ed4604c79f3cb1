"""PyTorch's thread pool, and the scratch memory that its threads work in."""

import ctypes
import functools
import threading
from pathlib import Path

import torch

_LIBRARIES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")


@functools.cache
def parallel_for_address() -> int:
    """Of `torch_parallel_for`, in PyTorch's stable C interface; 0 in a build without it."""
    folder = Path(torch.__file__).parent / "lib"
    # A distribution's own build keeps its libraries on the system's path.
    for library in (*(str(folder / name) for name in _LIBRARIES), *_LIBRARIES):
        try:
            return ctypes.cast(ctypes.CDLL(library).torch_parallel_for, ctypes.c_void_p).value or 0
        except (OSError, AttributeError):
            continue
    return 0


class _Scratch(threading.local):
    """One buffer for each calling thread, kept because fresh pages cost more than a small product does."""

    held: tuple[torch.UntypedStorage | None, int, int] = (None, 0, 0)


_scratch = _Scratch()


def scratch(size: int) -> tuple[object, int, int]:
    """At least `size` bytes on a cache line: their owner, which the caller holds, address and size."""
    held = _scratch.held
    if held[2] < size:
        storage = torch.UntypedStorage(size, device="cpu")
        held = _scratch.held = (storage, storage.data_ptr(), size)
    return held
