"""Tensors beside pages that cannot be touched, so that a kernel's stray access kills the test run."""

import ctypes
import mmap

import torch

from halfwise._backends.cpu.jit import threads
from halfwise._backends.strides import extent

_PROT_NONE = 0


def guarded(tensor, side):
    """A copy with the same strides, whose first (side "start") or last ("end") byte borders such a page."""
    size = extent(tensor.shape, tensor.stride()) * tensor.element_size()
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, usable + 2 * mmap.PAGESIZE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    libc = ctypes.CDLL(None)
    for offset in (0, mmap.PAGESIZE + usable):
        assert libc.mprotect(ctypes.c_void_p(whole.data_ptr() + offset), mmap.PAGESIZE, _PROT_NONE) == 0
    first = mmap.PAGESIZE + (usable - size if side == "end" else 0)
    flat = whole[first : first + size].view(tensor.dtype)
    flat.copy_(tensor.as_strided(flat.shape, (1,)))
    return flat.as_strided(tensor.shape, tensor.stride())


def guard_scratch(monkeypatch, side):
    """Give each launch scratch memory that borders such a page, and is NaN in every format."""

    def between_guard_pages(size):
        memory = guarded(torch.full((max(size, 4),), 255, dtype=torch.uint8), side)
        return memory, memory.data_ptr(), size

    monkeypatch.setattr(threads, "scratch", between_guard_pages)
