"""The interpreter's watch on memory rejects kernels that only work when programs run in turn."""

import pytest
import torch

from tests.gpu.devices import import_harness

harness = import_harness()
triton, tl = harness.triton, harness.tl


@triton.jit
def copy(out, x, READ_STEP: tl.constexpr, WRITE_STEP: tl.constexpr):
    tl.store(out + tl.program_id(0) * WRITE_STEP, tl.load(x + tl.program_id(0) * READ_STEP))


@triton.jit
def masked_off(out):
    lane = tl.arange(0, 2)
    tl.store(out + lane, tl.load(out + lane, lane < 0))


def test_races_are_caught():
    x, out = torch.arange(3.0), torch.zeros(2)
    with harness.interpreting():
        copy[(2,)](out, x, 2, 1)
        assert out.tolist() == [0, 2]
        with pytest.raises(AssertionError, match="written twice"):
            copy[(2,)](out, x, 1, 0)
        with pytest.raises(AssertionError, match="both read and written"):
            copy[(2,)](x[1:], x, 1, 1)


def test_a_lane_that_is_masked_off_is_not_zero():
    out = torch.zeros(2)
    with harness.interpreting():
        masked_off[(1,)](out)
    assert out.isnan().all()
