"""Which back end computes `regroup`."""

import ctypes
from collections.abc import Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._internals.tensors import times_changed
from .._regroup_plan import Plan, TableBytes
from . import triton
from .cpu import regroup as cpu
from .operands import address, check_memory, check_storages
from .reference import regroup as reference
from .tables import refuse_during_capture

_host_copies = WeakIdKeyDictionary()


def regroup(
    values: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], plan: Plan, key_dim: int
) -> None:
    """Fill new, contiguous `outputs` from dense `values` on the same device. Their shapes fit the plan."""
    if not outputs:
        return
    if triton.serves(values[0]):
        from .triton import regroup as gpu

        check_storages(*values)
        is_done = gpu.regroup(values, outputs, plan, key_dim)
    else:
        is_done = values[0].is_cpu and cpu.regroup(values, outputs, plan, key_dim)
    if not is_done:
        check_memory(*values)
        reference.regroup(values, outputs, plan, key_dim)


def host_copy(table: torch.Tensor) -> torch.Tensor:
    """A GPU table's copy on the CPU. Copying waits for the GPU, so it is kept until the table changes."""
    version = times_changed(table)
    state = (version, address(table), table.dtype, table.shape, table.stride())
    known = _host_copies.get(table)
    if known is None or known[0] != state or version is None:
        with torch.inference_mode(False):  # autograd may have to save it
            known = _host_copies[table] = state, _read(table)
    return known[1]


def _read(table: torch.Tensor) -> torch.Tensor:
    check_storages(table)
    refuse_during_capture(table.device)
    return table.to("cpu", memory_format=torch.contiguous_format, copy=True)


def snapshot(table: torch.Tensor) -> TableBytes:
    """A table's bytes, to key a cache of plans. Its version would miss writes by NumPy or `.data`."""
    if not (table.is_cpu and table.is_contiguous()):
        table = _read(table)
    content = ctypes.string_at(address(table, table.nbytes), table.nbytes)
    return TableBytes((b"i" if table.dtype is torch.int32 else b"q") + content)
