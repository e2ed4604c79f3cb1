"""Every test in this folder runs in Triton's interpreter, and again on a GPU if there is one."""

import pytest
import torch

from halfwise._backends import triton
from tests.gpu.devices import Device, import_harness, needs_gpu


@pytest.fixture(autouse=True, params=["interpreter", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    harness = import_harness()
    if request.param == "interpreter":
        with harness.interpreting():
            yield Device("cpu")
        return
    if not triton.serves(torch.empty(0, device="cuda")):
        pytest.skip("Triton does not serve this GPU")
    # The bounds on products are those of float32 sums.
    for kind in ("fp16", "bf16"):
        monkeypatch.setattr(torch.backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction", False)
    yield Device("cuda")
    torch.cuda.synchronize()  # so that a fault is laid to the test that caused it


@pytest.fixture
def launches(device):
    """The name of each kernel that has been launched."""
    with import_harness().counting_launches() as names:
        yield names


@pytest.fixture
def isa():
    """The CPU's cases run once here, not once for each instruction set."""
