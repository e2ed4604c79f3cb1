"""What the host decides about a GPU, with stand-ins for the device."""

import contextlib
import functools
import sys
import threading
import time
import types
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

from halfwise._backends import regroup, tables, triton
from halfwise._cli.timing import interleaved, turn
from tests.fresh import run_python
from tests.gpu.devices import import_harness

GPU = torch.device("cuda", 1)
ON_GPU = types.SimpleNamespace(is_cuda=True, device=GPU)


@pytest.fixture
def cuda(monkeypatch):
    """`torch.cuda`, as far as the host's code uses it."""
    state = types.SimpleNamespace(capability=(9, 0), capturing=False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: state.capability)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: f"the stream of {device}")
    triton._works_on.cache_clear()
    yield state
    triton._works_on.cache_clear()


@pytest.fixture
def driver(cuda):
    with mock.patch.object(import_harness().triton.runtime.driver, "_active") as active:
        yield active


def test_triton_is_the_default_and_the_switch_is_read_at_each_call(driver, monkeypatch):
    assert triton.serves(ON_GPU)
    for setting, expected in (("0", False), ("1", True), ("", True)):
        monkeypatch.setenv("HALFWISE_TRITON", setting)
        assert triton.serves(ON_GPU) == expected
    monkeypatch.setenv("HALFWISE_TRITON", "off")
    with pytest.raises(ValueError, match="HALFWISE_TRITON must be 0 or 1, but it is 'off'"):
        triton.serves(ON_GPU)


@pytest.mark.filterwarnings("error")
def test_the_plain_path_serves_other_devices_and_older_gpus(driver, cuda):
    cuda.capability = (7, 5)
    for tensor in (ON_GPU, torch.empty(1), torch.empty(1, device="meta")):
        assert not triton.serves(tensor)


@pytest.mark.filterwarnings("error")
def test_the_plain_path_serves_without_triton(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert not triton.serves(ON_GPU)


@pytest.mark.parametrize("fault", ["no C compiler", "older than 3.6", "TRITON_INTERPRET"])
def test_a_triton_that_cannot_work_warns_once(driver, fault, monkeypatch):
    if fault == "no C compiler":
        driver.get_current_target.side_effect = RuntimeError(fault)
    elif fault == "TRITON_INTERPRET":
        monkeypatch.setenv(fault, "1")
    else:
        monkeypatch.setattr("triton.__version__", "3.5.1+git")
    with pytest.warns(RuntimeWarning, match=f"cannot serve cuda:1.*{fault}") as caught:
        assert [triton.serves(ON_GPU), triton.serves(ON_GPU)] == [False, False]
    assert len(caught) == 1


def test_a_launch_is_made_on_its_tensors_device(monkeypatch):
    import_harness()
    from halfwise._backends.triton.launch import launch

    calls = mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "device_of", calls.device_of)
    launch({(1,): calls.kernel}, 1, ON_GPU)
    assert [call[0] for call in calls.mock_calls] == [
        *("device_of", "device_of().__enter__", "kernel", "device_of().__exit__")
    ]
    calls.device_of.assert_called_with(ON_GPU)


class Table:
    is_cuda, device, stream = True, GPU, None

    def record_stream(self, stream):
        self.stream = stream

    def to(self, device):
        return threading.current_thread()


def test_a_table_outlives_the_streams_and_graphs_that_read_it(cuda, monkeypatch):
    monkeypatch.setattr(tables, "_captured", {})
    assert tables.lend(Table()).stream == "the stream of cuda:1"
    streamed = weakref.ref(tables.lend(Table()))
    cuda.capturing = True
    captured = weakref.ref(tables.lend(Table()))
    assert (streamed() is None, captured() is None) == (True, False)


def test_a_table_is_uploaded_clear_of_cuda_graphs(cuda):
    assert tables.upload(Table(), GPU) is not threading.current_thread()
    cuda.capturing = True
    with pytest.raises(RuntimeError, match="same call once before the capture"):
        tables.upload(Table(), GPU)


def test_fbgemms_table_is_read_again_only_after_a_change():
    table = torch.arange(12).view(2, 6)
    with torch.inference_mode():
        first = regroup.host_copy(table)
    assert regroup.host_copy(table) is first
    assert not first.is_inference()
    table[1].zero_()
    assert (first.sum(), regroup.host_copy(table).sum()) == (66, 15)
    table.data = torch.ones(2, 6, dtype=torch.int64)
    assert regroup.host_copy(table).sum() == 12
    with torch.inference_mode():  # such a tensor's changes are not counted
        table = torch.arange(6)
        regroup.host_copy(table)
        assert regroup.host_copy(table.zero_()).sum() == 0


def test_timing_waits_for_queued_work(monkeypatch):
    """On a clock of its own: a call takes the host 1 ms, and leaves the device 2 or 6 ms of work."""
    clock = types.SimpleNamespace(host=0.0, device=0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.host)

    def queue(seconds):
        clock.device = max(clock.host, clock.device) + seconds
        clock.host += 0.001

    def synchronize():
        clock.host = max(clock.host, clock.device)

    waiting = functools.partial(turn, synchronize=synchronize)
    seconds = interleaved({"a": lambda: queue(0.002), "b": lambda: queue(0.006)}, turn=waiting)
    assert seconds == pytest.approx({"a": 0.002, "b": 0.006})


def test_a_process_with_no_gpu_imports_no_triton_and_the_benchmark_says_what_it_lacks():
    code = """
        import sys, torch, halfwise as hw
        from benchmarks.__main__ import main
        x = torch.ones(2, 2, requires_grad=True)
        hw.special.i0(hw.regroup([hw.mlp(x, [x, x])], [["a"]], [[2]], [["a"]])[0]).sum().backward()
        assert "triton" not in sys.modules
        sys.argv[1:] = ["--device", "cuda"]
        main()
    """
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    finished = run_python(code, expect=1, cwd=Path(__file__).parents[2], **hidden)
    assert (
        finished.stderr == f"benchmarks: --device cuda needs a GPU, but torch {torch.__version__} finds 0\n"
    )
