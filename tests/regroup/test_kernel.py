"""The CPU kernel on every instruction set, at every remainder, and the reference back end beside it."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import halfwise as hw
from halfwise._backends import regroup as backend
from halfwise._backends.cpu import regroup as cpu
from halfwise._backends.reference import regroup as reference
from halfwise._regroup_plan import transposed
from tests.guarded import guarded
from tests.regroup.backends import REMAINDERS, check_conversions, fill, plan_of
from tests.regroup.oracle import (
    LAYOUTS,
    SMALL,
    assert_same_bytes,
    numbers,
    shuffled,
    sliced,
    specs,
    summed_gradients,
)
from tests.spies import calls_to
from tests.tensors import in_sparse_file, random_bits


@pytest.fixture
def lookups(monkeypatch):
    """The arguments of each launch that is made. The last is the variant."""
    cpu._prepare.cache_clear()
    yield calls_to(monkeypatch, cpu.regroup_runs, "bind")
    cpu._prepare.cache_clear()


def between_guards(values, plan, dtype, key_dim=1):
    results = [
        fill(backend.regroup, values, plan, dtype, key_dim, lambda x, side=side: guarded(x, side))
        for side in ("start", "end")
    ]
    assert_same_bytes(*results)
    return results[0]


@pytest.mark.parametrize("kind", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128], ids=str)
def test_copies_stay_in_bounds(isa, kind):
    for layout in LAYOUTS.values():
        values = [layout(random_bits((3, sum(row)), kind)) for row in REMAINDERS.lengths]
        assert_same_bytes(between_guards(values, plan_of(REMAINDERS), kind), sliced(values, *REMAINDERS))


@pytest.mark.parametrize("kind", [torch.uint8, torch.bfloat16, torch.complex128], ids=str)
@pytest.mark.parametrize(
    "lengths", [[[64, 192, 64], [128] * 5], [[64, 192, 63], [128] * 5]], ids=["lines", "odd"]
)
def test_large_outputs_are_streamed_if_they_are_whole_cache_lines(isa, kind, lengths, monkeypatch, lookups):
    monkeypatch.setattr(cpu, "_STREAMED_BYTES", 0)
    spec = shuffled(lengths)
    for layout in LAYOUTS.values():
        values = [layout(random_bits((70, sum(row)), kind)) for row in lengths]
        assert_same_bytes(between_guards(values, plan_of(spec), kind), sliced(values, *spec))
    assert any(variant.streams for *_, variant in lookups) == (lengths[0][-1] == 64)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "misaligned"])
def test_a_large_gradient_with_an_unused_key(set_threads, lookups, threads, shift):
    set_threads(threads)
    spec, batch = shuffled([[16, 48, 16], [128] * 5]), 3001
    spec.groups[0].pop()
    plan = transposed(plan_of(spec))
    grads = [torch.randn(batch, width) for width in plan.input_widths]
    outputs = [torch.ones(shift + batch * width)[shift:].view(batch, width) for width in plan.output_widths]
    backend.regroup(grads, outputs, plan, 1)
    assert_same_bytes(outputs, summed_gradients(grads, spec, batch, torch.float32))
    assert [variant.streams for *_, variant in lookups] == [shift == 0]


@pytest.mark.parametrize("length", [1, 3, 8, 31, 64, 100, 300])
def test_a_key_that_fills_its_tensor_stays_in_bounds(isa, length):
    spec = shuffled([[length], [length]])
    values = spec.values(1, torch.bfloat16)
    assert_same_bytes(between_guards(values, plan_of(spec), torch.bfloat16), sliced(values, *spec))


@pytest.mark.parametrize("key_dim", [0, 1])
def test_sums_stay_in_bounds(isa, key_dim):
    plan, kind = transposed(plan_of(REMAINDERS)), (torch.float16, torch.bfloat16)[key_dim]
    for layout in LAYOUTS.values():
        grads = [layout(numbers((5, width), kind)) for width in plan.input_widths]
        expected = [x.to(kind) for x in summed_gradients(grads, REMAINDERS, 5, torch.float32)]
        assert_same_bytes(between_guards(grads, plan, kind, key_dim), expected)


def test_conversions_of_every_half_value_and_every_tie(isa, dtype):
    check_conversions(dtype, lambda x: guarded(x, "end"), [[*range(1, 128), 64], [3 * 8192 - 37, 37]])


@pytest.mark.parametrize("key_dim", [0, 1])
@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize(
    ("batch", "lengths"),
    [
        (1, [[100_003, 7], [64] * 900]),
        (3, [[50_001], [3, 9001]]),
        (1031, [[16] * 13, [5] * 9]),
        (99_001, [[1, 2]]),
    ],
)
def test_tasks_cover_the_outputs(set_threads, threads, batch, lengths, key_dim):
    set_threads(threads)
    spec = shuffled(lengths, repeats=1)
    values = spec.values(batch)
    for layout in (LAYOUTS["contiguous"], LAYOUTS["transposed"]):
        outputs = fill(backend.regroup, [layout(x) for x in values], plan_of(spec), torch.float32, key_dim)
        assert_same_bytes(outputs, sliced(values, *spec))


def test_offsets_beyond_32_bits(tmp_path):
    width = (1 << 32) + 8
    value = in_sparse_file(tmp_path / "sparse", 2 * width, torch.uint8).view(2, width)
    value[:, -8:] = torch.arange(1, 17).view(2, 8)
    (output,) = hw.regroup([value], [["wide", "last"]], [[width - 8, 8]], [["last"]])
    assert output.flatten().tolist() == list(range(1, 17))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_a_large_output_asks_for_huge_pages():
    value = torch.randn(9, 1 << 17)
    (output,) = hw.regroup([value], [["a"]], [[1 << 17]], [["a"]])
    assert torch.equal(output, value)
    regions = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    middle = output.data_ptr() + output.nbytes // 2
    (flags,) = (flags for start, end, flags in regions if int(start, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()


def test_calls_from_several_threads():
    def work(batch):
        spec = shuffled([[batch, 3, 40]], repeats=batch)
        values = spec.values(batch)
        return hw.regroup(values, *spec), sliced(values, *spec)

    with ThreadPoolExecutor(4) as pool:
        for outputs, expected in pool.map(work, range(1, 60)):
            assert_same_bytes(outputs, expected)


@given(specs(), st.integers(0, 4), st.sampled_from([torch.bfloat16, torch.float32]), st.integers(0, 1))
def test_the_reference_back_end(spec, batch, target, key_dim):
    plan, values = plan_of(spec), spec.values(batch, torch.bfloat16)
    outputs = fill(reference.regroup, values, plan, target, key_dim)
    assert_same_bytes(outputs, [x.to(target) for x in sliced(values, *spec)])
    grads = [torch.randn_like(output) for output in outputs]
    expected = [x.bfloat16() for x in summed_gradients(grads, spec, batch, torch.float32)]
    assert_same_bytes(fill(reference.regroup, grads, transposed(plan), torch.bfloat16, key_dim), expected)


def test_the_reference_back_end_touches_only_the_values_device():
    plan = transposed(plan_of(SMALL))
    values, outputs = (
        [torch.empty(2, width, device="meta") for width in widths]
        for widths in (plan.input_widths, plan.output_widths)
    )
    backend.regroup(values, outputs, plan, 1)
    assert all(output._version > 0 for output in outputs)
