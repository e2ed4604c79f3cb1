import dataclasses
import os
import tempfile

import pytest
import torch
from hypothesis import settings

import halfwise as hw
from halfwise._backends.cpu import isa as isas

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Compile afresh, and leave the user's cache alone."""
    if "HALFWISE_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["HALFWISE_CACHE_DIR"] = folder.name


def _runnable_here(row):
    """A row that this CPU lacks keeps its widths and blocks, and LLVM builds them from what the CPU has."""
    host = isas.current()
    native = row is host or row is isas.BASELINE or (row.needs and isas.cpu_features().issuperset(row.needs))
    return (
        row
        if native
        else dataclasses.replace(row, llvm_cpu=host.llvm_cpu, converts_float16=host.converts_float16)
    )


_ROWS = {row.name: _runnable_here(row) for row in isas.ISAS}


@pytest.fixture(autouse=True)
def _seeded_and_disabled():
    torch.manual_seed(0)
    with hw.disable():
        yield


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def own_kernels(monkeypatch):
    """With oneDNN off PyTorch has no native half product, so ours run on any machine."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.fixture(params=_ROWS)
def isa(request, monkeypatch):
    """Each row of the instruction set table in turn."""
    monkeypatch.setattr(isas, "current", lambda: _ROWS[request.param])
    return isas.current()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    torch._dynamo.config.assume_static_by_default = True  # PyTorch 2.10 can leave `dynamic=True` set
