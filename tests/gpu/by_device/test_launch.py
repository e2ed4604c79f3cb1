"""What all the kernels share: the switch, the checks, long grids and long offsets."""

import pytest
import torch

import halfwise as hw
from tests.oracle import assert_equal
from tests.tensors import every_value, in_sparse_file


def calls(x):
    return [
        lambda: hw.special.i0(x),
        lambda: torch.ops.halfwise.tabulate_backward(x, x, "i0", 1),
        lambda: hw.regroup([x], [["a", "b"]], [[8, 56]], [["b", "a"]])[0],
        lambda: hw.linear(x, x, activation="tanh"),
        lambda: torch.ops.halfwise.activation_backward(x, x, "tanh")[1],
    ]


def sample(device):
    """Small integers, whose products and sums are exact on every path."""
    return torch.randint(-1, 2, (100, 64)).bfloat16().to(device.name)


def test_the_switch_leads_back_to_the_plain_path(device, launches, monkeypatch):
    x = sample(device)
    expected = [call() for call in calls(x)]
    assert len(launches) == len(expected)
    monkeypatch.setenv("HALFWISE_TRITON", "0")
    assert_equal([call() for call in calls(x)], expected)
    assert len(launches) == len(expected)


def test_a_grid_that_is_too_long_is_launched_in_parts(device, launches, monkeypatch):
    for call in calls(sample(device)):
        expected = call()
        launches.clear()
        with monkeypatch.context() as patch:
            patch.setattr("halfwise._backends.triton.launch._MAX_PROGRAMS", 3)
            assert torch.equal(call(), expected)
        assert len(launches) > 1


def test_nothing_is_launched_for_empty_tensors(device, launches):
    x = sample(device)[:0]
    assert [call().shape for call in calls(x)] == [(0, 64), (0, 64), (0, 64), (0, 0), (64,)]
    assert not launches


@pytest.mark.parametrize("switch", ["1", "0"])
def test_a_freed_storage_is_an_error_and_not_a_fault(device, switch, monkeypatch):
    monkeypatch.setenv("HALFWISE_TRITON", switch)
    x = sample(device)
    other = x.t().clone()
    x.untyped_storage().resize_(0)
    for call in [*calls(x), lambda: hw.matmul(x, other), lambda: hw.linear(x, other.t())]:
        with pytest.raises(RuntimeError, match="freed or resized"):
            call()


@pytest.fixture
def vast(device, tmp_path):
    """Makes tensors of which only a few pages are touched."""

    def make(count, dtype):
        if device.name == "cuda":
            torch.cuda.empty_cache()
            if torch.cuda.mem_get_info()[0] < 1.2 * count * dtype.itemsize:
                pytest.skip("needs more free memory on the GPU")
            return torch.empty(count, dtype=dtype, device="cuda")
        return in_sparse_file(tmp_path / f"sparse{len(list(tmp_path.iterdir()))}", count, dtype)

    return make


@pytest.mark.parametrize("width", [(1 << 30) + 8, (1 << 31) + 16], ids=["rows", "columns"])
def test_regroup_beyond_32_bits(vast, width):
    value = vast(3 * width, torch.uint8).view(3, width)
    value[:, -8:] = torch.arange(1, 25).view(3, 8)
    (output,) = hw.regroup([value], [["wide", "last"]], [[width - 8, 8]], [["last"]])
    assert output.flatten().tolist() == list(range(1, 25))


def test_the_last_programs_of_a_pass_beyond_32_bits(device, vast):
    from halfwise._backends.triton import launch, lookup, mlp

    count = (1 << 31) + 128
    x, out = vast(count, torch.float16), vast(count, torch.float16)
    x[-128:], out[-128:] = torch.arange(-64, 64), 0
    negated = -every_value(torch.float16).to(device.name)
    lookup.look_up_values[(1,)](count // launch.BLOCK.value, count, out, negated, x)
    assert out[-128:].tolist() == list(range(64, -64, -1))

    rows, sums = count // 128, torch.zeros(2, 128, device=device.name)
    constants = {"NAME": "relu", "VECTOR": 8, "ROWS": 16, "COLUMNS": 128}
    mlp.slope_and_sum[(1,)](1, out, sums, x, x, rows, 128 // 8, rows - 1, **constants)
    assert out[-128:].tolist() == sums[1].tolist() == [0] * 64 + list(range(64))


def test_the_benchmarks_gpu_cases_run(device, launches, monkeypatch):
    from benchmarks.suites import mlp, regroup, special

    monkeypatch.setattr(special, "GPU_ELEMENTS", 100)
    monkeypatch.setattr(regroup, "GPU_SHAPES", [regroup.Shape("small", 2, ((20, 16),))])
    monkeypatch.setattr(mlp, "STACKS", {"small": ([8, 8, 1], 2)})
    for suite in (mlp, regroup, special):
        for table in suite.gpu_tables(torch.device(device.name)):
            for case in table.cases:
                assert set(table.targets) < set(case.contenders)
                for name, run in case.contenders.items():
                    launches.clear()
                    run()
                    assert bool(launches) == (name == "halfwise")
