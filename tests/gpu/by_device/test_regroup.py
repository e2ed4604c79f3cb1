"""Regroup, forward and backward."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import halfwise as hw
from halfwise._backends import regroup as backend
from halfwise._regroup_plan import transposed
from tests.regroup import test_derivatives as derivatives
from tests.regroup import test_forward as forward
from tests.regroup.backends import REMAINDERS, by_table, check_conversions, fill, plan_of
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
from tests.tensors import random_bits

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

EACH_SIZE = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
# Keys that allow the widest accesses, and more pieces than one program takes.
ALIGNED = shuffled([[16, 48, 16, 272], [32] * 9], repeats=3)


@pytest.fixture(autouse=True)
def _moved(device, monkeypatch):
    monkeypatch.setattr(hw, "regroup", device.running(hw.regroup))


test_an_example_worked_by_hand = forward.test_an_example_worked_by_hand
test_mixed_dtypes_promote_as_in_cat = forward.test_mixed_dtypes_promote_as_in_cat
test_dtype_converts = forward.test_dtype_converts
test_no_groups = forward.test_no_groups
test_lists_changed_in_place_are_planned_again = forward.test_lists_changed_in_place_are_planned_again
test_a_float64_sum_is_rounded_to_half_once = derivatives.test_a_float64_sum_is_rounded_to_half_once
test_half_gradients_reach_a_float32_input = derivatives.test_half_gradients_reach_a_float32_input_unrounded


@pytest.mark.parametrize("kind", forward.EVERY_DTYPE, ids=str)
def test_every_dtype_bit_for_bit_in_one_launch(kind, launches):
    forward.test_every_dtype_bit_for_bit(kind)
    assert launches == ["regroup_pieces"]


@settings(max_examples=15)
@given(specs(), st.integers(0, 9), st.sampled_from(EACH_SIZE), st.sampled_from(sorted(LAYOUTS)))
def test_any_plan_agrees_with_slicing(spec, batch, kind, layout):
    forward.test_any_plan_agrees_with_slicing.hypothesis.inner_test(spec, batch, kind, layout)


@settings(max_examples=10)
@given(
    specs(), st.integers(0, 5), st.sampled_from(forward.FLOATS), st.sampled_from(sorted(LAYOUTS)), st.data()
)
def test_gradients_are_wide_sums_rounded_once(spec, batch, kind, layout, data):
    check = derivatives.test_gradients_are_wide_sums_rounded_once.hypothesis.inner_test
    check(hw.regroup, spec, batch, kind, layout, data)


@pytest.mark.parametrize("dtypes", [[torch.bfloat16, torch.float16], [torch.float64] * 2], ids=str)
def test_gradients_by_fbgemms_table(device, dtypes, launches):
    derivatives.test_each_gradient_has_its_own_inputs_dtype(device.running(by_table), dtypes)
    assert len(launches) == 1 + len(set(dtypes))


@pytest.mark.parametrize("kind", EACH_SIZE, ids=str)
@pytest.mark.parametrize("key_dim", [0, 1])
def test_copies_stay_in_bounds(device, kind, key_dim, launches):
    spec = shuffled([[16, 32], [16]], repeats=1)
    for layout in LAYOUTS.values():
        values = [layout(random_bits((16, sum(row)), kind)) for row in spec.lengths]
        outputs = fill(backend.regroup, values, plan_of(spec), kind, key_dim, device.place)
        assert_same_bytes(outputs, sliced(values, *spec))
    assert len(launches) == len(LAYOUTS)


@pytest.mark.parametrize("kind", EACH_SIZE, ids=str)
def test_a_gradient_with_an_unused_key_in_every_size(device, kind, launches):
    spec = shuffled([[16, 48, 16], [32]])
    spec.groups[0].pop()
    plan = transposed(plan_of(spec))
    grads = [numbers((5, width), kind) for width in plan.input_widths]
    outputs = fill(backend.regroup, grads, plan, kind, place=device.place)
    assert_same_bytes(outputs, summed_gradients(grads, spec, 5, kind))
    assert launches == ["regroup_pieces"]


@pytest.mark.parametrize(
    ("spec", "dtype", "batch", "key_dim", "side"),
    [
        (REMAINDERS, torch.float16, 5, 1, "end"),
        (ALIGNED, torch.bfloat16, 19, 1, "start"),
        (ALIGNED, torch.float16, 8, 0, "end"),
        (SMALL, torch.bfloat16, 70, 0, "start"),
    ],
    ids=["remainders", "aligned", "aligned by rows", "tall"],
)
def test_tiles_cover_the_outputs_and_the_sums(device, dtype, spec, batch, key_dim, side):
    plan, place = plan_of(spec), functools.partial(device.place, side=side)
    values = [LAYOUTS["contiguous" if key_dim else "transposed"](x) for x in spec.values(batch, dtype)]
    outputs = fill(backend.regroup, values, plan, dtype, key_dim, place)
    assert_same_bytes(outputs, sliced(values, *spec))
    grads = [torch.randn_like(output) for output in outputs]
    expected = [x.to(dtype) for x in summed_gradients(grads, spec, batch, torch.float32)]
    assert_same_bytes(fill(backend.regroup, grads, transposed(plan), dtype, key_dim, place), expected)


@pytest.mark.parametrize(("shift", "padding"), [(1, 0), (4, 0), (0, 1), (0, 2)])
def test_an_address_or_a_stride_that_breaks_the_alignment(device, shift, padding):
    module, values = hw.nn.Regroup(*ALIGNED), ALIGNED.values(3, torch.float16)
    placed = [value.to(device.name) for value in values]
    assert_same_bytes([x.cpu() for x in module(placed)], sliced(values, *ALIGNED))
    width = values[1].shape[1]
    holder = torch.zeros(shift + 3 * (width + padding), dtype=torch.float16, device=device.name)
    placed[1] = holder[shift:].view(3, -1)[:, :width].copy_(values[1])
    assert_same_bytes([x.cpu() for x in module(placed)], sliced(values, *ALIGNED))


def test_conversions_of_every_half_value_and_every_tie(device, dtype, monkeypatch):
    if device.name == "cpu":  # the interpreter's time goes by programs, not by elements
        monkeypatch.setattr("halfwise._backends.triton.regroup._TILE_ACCESSES", 1 << 13)
    check_conversions(dtype, device.place, [[8192], [3 * 8192]])


def test_a_much_repeated_key_does_not_stall_and_a_zero_keeps_its_sign():
    value = torch.zeros(2, 3, dtype=torch.bfloat16, requires_grad=True)
    (output,) = hw.regroup([value], [["a", "b", "unused"]], [[1, 1, 1]], [["a"] * 260 + ["b"]])
    output.backward(torch.tensor([[1.0] * 260 + [-0.0]] * 2).bfloat16())
    assert_same_bytes([value.grad], [torch.tensor([[260, -0.0, 0.0]] * 2).bfloat16()])


@pytest.mark.parametrize(("inputs", "extra_launches"), [(3, 0), (30, 0), (31, 2), (70, 3)])
def test_many_tensors(inputs, extra_launches, launches):
    spec = shuffled([[8]] * inputs, repeats=2)
    values = spec.values(3, [torch.float16, torch.float32, torch.bfloat16] * inputs)
    assert_same_bytes(hw.regroup(values, *spec), sliced(values, *spec))
    assert launches == ["write_words"] * extra_launches + ["regroup_pieces"]


def test_a_plan_is_uploaded_once_for_every_batch_size(monkeypatch):
    from halfwise._backends.triton import regroup as gpu

    uploads = calls_to(monkeypatch, gpu, "upload")
    spec = shuffled([[8, 24, 104]])
    gpu.pieces_of.cache_clear()
    for batch in (1, 2, 17):
        values = spec.values(batch)
        assert_same_bytes(hw.regroup(values, *spec), sliced(values, *spec))
    assert len(uploads) == 1
