"""Tensors beside pages that cannot be touched, so that a kernel's stray access kills the test run."""

import ctypes
import dataclasses
import importlib
import itertools
import mmap
from unittest import mock

import torch

from halfwise._backends.cpu.jit import Launch, threads
from halfwise._backends.strides import extent

_PROT_NONE = 0
_LIBC = ctypes.CDLL(None)
_run = Launch.run


def _pages(size):
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _forbid(page):
    assert _LIBC.mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, _PROT_NONE) == 0


def guarded(tensor, side):
    """A copy with the same strides, whose first (side "start") or last ("end") byte borders such a page."""
    size = extent(tensor.shape, tensor.stride()) * tensor.element_size()
    usable = _pages(size)
    memory = mmap.mmap(-1, usable + 2 * mmap.PAGESIZE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    for offset in (0, mmap.PAGESIZE + usable):
        _forbid(whole.data_ptr() + offset)
    first = mmap.PAGESIZE + (usable - size if side == "end" else 0)
    flat = whole[first : first + size].view(tensor.dtype)
    flat.copy_(tensor.as_strided(flat.shape, (1,)))
    return flat.as_strided(tensor.shape, tensor.stride())


def guard_scratch(monkeypatch, side):
    """Give each launch buffers that each border such a page, and are NaN in every format."""
    launching = importlib.import_module("halfwise._backends.cpu.jit.kernel")

    def run_guarded(launch, *arguments):
        sizes = [4 * floats for floats in launch.schedule.scratch.values()]
        # Each buffer has whole pages, after one that cannot be touched. One more ends the last worker's.
        starts = list(itertools.accumulate((_pages(size) + mmap.PAGESIZE for size in sizes), initial=0))
        *guards, each_worker = starts
        memory = mmap.mmap(-1, launch.schedule.workers * each_worker + mmap.PAGESIZE)
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        ctypes.memset(whole.data_ptr(), 255, len(memory))
        for worker, guard in itertools.product(range(launch.schedule.workers), starts):
            _forbid(whole.data_ptr() + worker * each_worker + guard)
        slack = [_pages(size) - size if side == "end" else 0 for size in sizes]
        offsets = [guard + mmap.PAGESIZE + extra for guard, extra in zip(guards, slack, strict=True)]
        with (
            mock.patch.object(launching, "_offsets", return_value=[*offsets, each_worker]),
            mock.patch.object(threads.kept, "scratch", (whole, whole.data_ptr(), len(memory))),
        ):
            _run(dataclasses.replace(launch), *arguments)

    monkeypatch.setattr(Launch, "run", run_guarded)
