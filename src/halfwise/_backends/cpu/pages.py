"""Huge pages for large outputs. Faulting in fresh memory 4 KiB at a time takes longer than filling it."""

import ctypes
import functools
import mmap
from collections.abc import Callable

# Twice the usual huge page, so that a whole one lies inside wherever the tensor starts.
_LARGE_BYTES = 4 << 20
# From this size on, glibc's allocator never reuses memory, so that every page is fresh.
ALWAYS_FRESH_BYTES = 32 << 20

_MADV_HUGEPAGE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)  # only Linux has it


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages, for memory that is about to be written in full. The system is free to refuse."""
    if _MADV_HUGEPAGE is not None and size >= _LARGE_BYTES:
        start, end = address + -address % mmap.PAGESIZE, (address + size) & -mmap.PAGESIZE
        _madvise()(start, end - start, _MADV_HUGEPAGE)
