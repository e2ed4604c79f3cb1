"""Which back end computes `regroup`."""

import ctypes
from collections.abc import Sequence

import torch

from .._regroup_plan.plan import Plan
from .._regroup_plan.table import Integers
from .cpu import regroup as cpu
from .cpu.storage import address, check_storages
from .reference import regroup as reference


def regroup(
    values: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], plan: Plan, key_dim: int
) -> None:
    """Fill new, contiguous `outputs` from dense `values` on the same device. Their shapes fit the plan."""
    if outputs and not (values[0].is_cpu and cpu.regroup(values, outputs, plan, key_dim)):
        reference.regroup(values, outputs, plan, key_dim)


def snapshot(table: torch.Tensor) -> Integers:
    """What a dense int32 or int64 tensor holds now. Its version would miss writes by NumPy or `.data`."""
    if not (table.is_cpu and table.is_contiguous()):
        check_storages(table)
        table = table.cpu().contiguous()
    content = ctypes.string_at(address(table, table.nbytes), table.nbytes)
    return Integers((b"i" if table.dtype is torch.int32 else b"q") + content)
