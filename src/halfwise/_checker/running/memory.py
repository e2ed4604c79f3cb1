"""How much memory a check will take, and refusing one that cannot fit."""

import contextlib
import ctypes
import platform
from pathlib import Path

import psutil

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


def require(state: State, activation_bytes: int, backward: bool, steps: bool) -> None:
    """Raise `MemoryError` unless the check fits. `steps` says whether it has an optimizer."""
    weights = sum(4 * each.numel() for each in state.tensors() if each.is_cpu and each.is_floating_point())
    needed, free = estimate(weights, activation_bytes, backward, steps), available()
    if needed <= free:
        return
    options = {
        "leave out the optimizer": estimate(weights, activation_bytes, backward),
        "check forward alone, with backward=False or --no-backward": estimate(weights, 0, False),
        "give smaller inputs": estimate(weights, 0, backward, steps),
    }
    ways = [f"{way} (from {_gibibytes(size)})" for way, size in options.items() if size <= free]
    raise MemoryError(
        f"check: this needs about {_gibibytes(needed)} more memory, and {_gibibytes(free)} is free; "
        + ", or ".join([*ways, "check one submodule at a time"])
    )


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:.3g} GiB"
