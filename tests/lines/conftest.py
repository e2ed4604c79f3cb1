"""Every test here runs the kernels on small tensors too, with results and scratch beside unreadable pages."""

import math
import sys

import pytest
import torch

from halfwise._backends.cpu.lines import walk
from halfwise._internals.tensors import empty_on_cpu
from tests.guarded import guard_scratch, guarded


def _guarded_empty(shape, strides, dtype):
    fresh = torch.empty_strided(shape, strides, dtype=dtype)
    return (
        guarded(fresh.fill_(math.nan if dtype.is_floating_point else -1), "end") if fresh.numel() else fresh
    )


@pytest.fixture(autouse=True)
def _served_beside_guards(monkeypatch):
    monkeypatch.setattr(walk, "MIN_ELEMENTS", 1)
    guard_scratch(monkeypatch, "end")
    for name, module in list(sys.modules.items()):
        if name.startswith("halfwise._backends") and getattr(module, "empty_on_cpu", None) is empty_on_cpu:
            monkeypatch.setattr(module, "empty_on_cpu", _guarded_empty)
