"""How much memory a check will take, and refusing one that cannot fit."""

import contextlib
import ctypes
import platform
from pathlib import Path

import psutil
from torch import Tensor

from .calls import is_real
from .state import State

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_CONTAINERS_LIMIT = Path("/sys/fs/cgroup/memory.max")
# As multiples of the float32 sizes, beyond the user's own copy. `python -m benchmarks check` compares.
_WEIGHTS_IN_FORWARD, _WEIGHTS_IN_BACKWARD, _WEIGHTS_IN_A_STEP, _ACTIVATIONS = 2.3, 4.7, 9, 3


def estimate(weight_bytes: int, activation_bytes: int, backward: bool, steps: bool = False) -> int:
    copies = _WEIGHTS_IN_A_STEP if steps else _WEIGHTS_IN_BACKWARD if backward else _WEIGHTS_IN_FORWARD
    return int(copies * weight_bytes + _ACTIVATIONS * activation_bytes)


def available() -> int:
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
        free = min(free, int(_CONTAINERS_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return max(0, free)


def release() -> None:
    """Give freed memory back. glibc keeps that of small tensors, and cannot use it for large ones."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def require(state: State, inputs: list[Tensor], activation_bytes: int, backward: bool, steps: bool) -> None:
    """Raise `MemoryError` unless the check fits. `steps` says whether it has an optimizer."""
    weights, given = (
        sum(4 * x.numel() for x in each if is_real(x) and x.is_cpu) for each in (state.tensors(), inputs)
    )
    needed, free = estimate(weights + given, activation_bytes, backward, steps), available()
    if needed <= free:
        return
    options = {
        "leave out the optimizer": estimate(weights + given, activation_bytes, backward),
        "check forward alone, with backward=False or --no-backward": estimate(
            weights + given, activation_bytes, False
        ),
        "give smaller inputs": estimate(weights, 0, backward, steps),
    }
    ways = [way for way, size in options.items() if size <= free]
    raise MemoryError(
        f"check: this needs about {needed >> 20:,} MiB more memory, and {free >> 20:,} MiB is free; "
        + ", or ".join([*ways, "check one submodule at a time"])
    )
