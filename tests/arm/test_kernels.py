"""Every kernel as Arm code. `make arm` runs this, and a slice of the other tests, under emulation."""

import os

import pytest
import torch

import halfwise as hw
from halfwise._backends.cpu import isa, native
from tests.compiler.harness import assert_exact, integers
from tests.faults import jobs
from tests.jit.assembly import KERNELS

pytestmark = pytest.mark.skipif(not isa.is_arm(), reason="run by `make arm`")


@pytest.mark.skipif("QEMU_CPU" not in os.environ, reason="the CPU is real")
def test_the_emulated_cpu_is_the_one_asked_for():
    assert isa.current() is isa.NEON
    assert native.is_tuned(native.Work.PRODUCT, torch.bfloat16) == os.environ["QEMU_CPU"].startswith("max")


def test_every_kernel_runs_and_is_right(dtype, own_kernels, fresh_compiler):
    with hw.enable():
        jobs.check(dtype=dtype)
    assert_exact(lambda x: (x @ x.t()).relu().sum(1), integers(3, 5, dtype=dtype))
    assert [name for name, kernel in KERNELS.items() if not kernel._compiled] == []


@pytest.mark.parametrize("name", jobs.JOBS)
def test_it_is_right_on_the_route_that_this_cpu_takes(name, dtype):
    with hw.enable():
        jobs.check([name], dtype)
