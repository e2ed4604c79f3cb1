"""Every kernel, called from several Python threads and on any number of PyTorch's."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import halfwise as hw
from tests.faults import jobs

pytestmark = pytest.mark.usefixtures("own_kernels")


def test_threads_that_compute_and_switch_at_once():
    start = threading.Barrier(4)

    def work(_):
        start.wait()
        for name in [*jobs.JOBS] * 2:
            with hw.enable():
                jobs.check([name])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert not hw.is_enabled()


@pytest.mark.parametrize("name", jobs.JOBS)
def test_any_thread_count_between_calls(name, set_threads):
    with hw.enable():
        for count in (1, 3, min(64, 4 * os.cpu_count()), 2):
            set_threads(count)
            jobs.check([name])
            assert torch.get_num_threads() == count


def test_a_wrong_result_is_refused():
    with hw.enable():
        out, *gradients = jobs.run("product")
    out[3, 5] += 8
    with pytest.raises(AssertionError, match="product"):
        jobs.assert_right("product", [out, *gradients])
