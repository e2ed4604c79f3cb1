import functools

import pytest
import torch

import halfwise as hw
from halfwise import _regroup_plan
from halfwise._backends.cpu import regroup as cpu
from halfwise._regroup_plan import CACHE_SIZE, Run, transposed
from tests.regroup.backends import plan_of
from tests.regroup.oracle import Spec, assert_same_bytes, shuffled, sliced


def test_neighbouring_keys_merge():
    merged = plan_of(
        Spec([["a", "b", "none", "c"], ["d"]], [[1, 2, 0, 4], [8]], [["a", "none", "b", "c", "d", "b"]])
    )
    assert merged.outputs == ((Run(7, ((0, 0),)), Run(8, ((1, 0),)), Run(2, ((0, 1),))),)


def test_the_gradient_merges_unused_keys_and_sums():
    forward = plan_of(Spec([["a", "b", "c", "d"]], [[1, 2, 3, 4]], [["c", "d"], ["c", "d"]]))
    assert transposed(forward).outputs == ((Run(3, ()), Run(7, ((0, 0), (1, 0)))),)


def test_long_plans_that_differ_in_one_place_are_told_apart():
    spec = shuffled([[1] * 400])
    values = spec.values(1)
    for position in range(0, 200, 5):
        first, second = spec.groups
        first[position], second[position] = second[position], first[position]
        assert_same_bytes(hw.regroup(values, *spec), sliced(values, *spec))


def test_every_cache_is_bounded():
    value = torch.arange(2.0 * CACHE_SIZE).view(1, -1).requires_grad_()
    for cut in [*range(1, CACHE_SIZE + 10), 1]:  # the last one has been evicted
        (output,) = hw.regroup([value], [["a", "b"]], [[cut, 2 * CACHE_SIZE - cut]], [["a"]])
        assert output.tolist() == [list(range(cut))]
    members = [*vars(_regroup_plan).values(), *vars(cpu).values()]
    caches = [member for member in members if isinstance(member, type(functools.cache(len)))]
    assert caches
    assert all(0 < cache.cache_info().maxsize <= CACHE_SIZE for cache in caches)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a plan is JSON"),
        ("[[4]]", "a plan is JSON"),
        ("[[-4],[]]", "a plan is JSON"),
        ("[[4],[3]]", "a plan is JSON"),
        pytest.param("[" * 100_000, "a plan is JSON", id="nested"),
        ("[[4],[[[2,0]]]]", r"run 0 of output 0 must be \[length, input, offset"),
        ("[[4],[[[2,0,-1]]]]", "none negative"),
        ("[[4],[[[2.0,0,0]]]]", "none negative"),
        ("[[4],[[[2,0,0],[2,1,0]]]]", "run 1 of output 0 reads input 1, but there are 1"),
        ("[[4],[[],[[2,0,0,0,3]]]]", "run 0 of output 1 reads columns 3:5 of input 0, which has 4"),
        ("[[9],[[[2,0,7]]]]", r"values\[0\] has 4 columns, but lengths\[0\] adds up to 9"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_operator_checks_a_plan_written_by_hand(text, message, device):
    with pytest.raises(ValueError, match=message):
        torch.ops.halfwise.regroup([torch.ones(2, 4, device=device)], text)


@pytest.mark.parametrize("kind", [torch.float32, torch.int64])
def test_a_plan_written_by_hand_can_sum_and_pad(kind):
    (output,) = torch.ops.halfwise.regroup(
        [torch.tensor([[1, 2, 4]], dtype=kind)], "[[3],[[[1],[2,0,0,0,1]]]]"
    )
    assert output.tolist() == [[0, 3, 6]]
