"""Where a graph's temporaries lie: in slots of one workspace, which later calls use again."""

import bisect
import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._backends.cpu import chain
from .._backends.cpu.jit import CACHE_LINE
from .._backends.cpu.pages import prefer_huge_pages
from .._sizes import round_up
from .formulas import Buffer
from .sizes import Size, Table, typical
from .steps import Step

# A larger workspace is freed after the call, which is then long enough to pay for fresh pages.
_MOST_KEPT = 64 << 20


def _bytes(buffer: Buffer) -> Size:
    dtype, shape, strides = buffer.layout
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else dtype.itemsize * (reach + 1)


class Slots:
    """Buffers share a slot if their lifetimes do not overlap. A slot is as large as its largest."""

    def __init__(self, steps: Sequence[Step], symbols: Sequence[Any]) -> None:
        used = [[at.buffer for at in step.operands if at.buffer and not at.buffer.tensor] for step in steps]
        last_use = {buffer: place for place, buffers in enumerate(used) for buffer in buffers}
        self.numbers: dict[Buffer, int] = {}
        members: list[set[Size]] = []
        free: list[tuple[int, int]] = []  # the typical size and the number, smallest first
        for place, buffers in enumerate(map(dict.fromkeys, used)):
            for buffer in buffers:
                if buffer not in self.numbers:
                    size = _bytes(buffer)
                    # The smallest that is large enough, or else the largest, which grows.
                    fitting = min(bisect.bisect_left(free, (typical(size), 0)), len(free) - 1)
                    if not free:
                        members.append(set())
                    self.numbers[buffer] = free.pop(fitting)[1] if free else len(members) - 1
                    members[self.numbers[buffer]].add(size)
            for buffer in buffers:
                if last_use[buffer] == place:
                    slot = self.numbers[buffer]
                    bisect.insort(free, (max(map(typical, members[slot])), slot))
        self.count = len(members)
        self.sizes = Table([tuple(sizes) for sizes in members], symbols, max).at


def places(sizes: Sequence[int]) -> list[int]:
    """Where each part but the first starts, on a cache line, and where the last one ends."""
    return list(itertools.accumulate(round_up(size, CACHE_LINE) for size in sizes))


class Workspace(NamedTuple):
    owner: object
    address: int
    size: int
    status: Any  # the chain's status words, at the start


# One for each call that has been running at once. All graphs share them.
_idle: list[Workspace] = []


def borrow(size: int) -> Workspace:
    """A workspace for one call. After an exception it is not given back, so its status is always zero."""
    try:
        if (workspace := _idle.pop()).size >= size:
            return workspace
        del workspace
    except IndexError:  # another thread can take the last between a test and the pop
        pass
    size += size // 8  # or a growing cache would replace it at every token
    storage = torch.UntypedStorage(size, device="cpu")
    prefer_huge_pages(storage.data_ptr(), size)
    status = (ctypes.c_int64 * (chain.STATUS_BYTES // 8)).from_address(storage.data_ptr())
    status[chain.STATUS] = 0
    return Workspace(storage, storage.data_ptr(), size, status)


def give_back(workspace: Workspace) -> None:
    if workspace.size <= _MOST_KEPT:
        _idle.append(workspace)
