"""The seeded property run. `make scale` takes all 100,000 cases, and `make test` the first few."""

import pytest
import torch

import halfwise as hw
from tests.guarded import guard_scratch
from tests.scale import cases
from tests.scale.full import at_full_scale

pytestmark = pytest.mark.usefixtures("own_kernels")

SHARE = 10_000


def run(numbers, monkeypatch, set_threads):
    for position, number in enumerate(numbers):
        if position % 50 == 0:
            set_threads(1 + position // 50 % 3)
            guard_scratch(monkeypatch, "start" if position % 100 else "end")
        cases.check(number)


def test_a_quick_slice(monkeypatch, set_threads):
    run(range(40), monkeypatch, set_threads)


@at_full_scale
@pytest.mark.parametrize("first", range(0, 100_000, SHARE))
def test_every_case(first, monkeypatch, set_threads):
    run(range(first, first + SHARE), monkeypatch, set_threads)


def test_a_wrong_result_is_found(monkeypatch):
    monkeypatch.setattr(hw, "matmul", lambda a, b: (a @ b) * (1 + 2 * torch.finfo(a.dtype).eps))
    with pytest.raises(AssertionError, match=r"case \d, product: .* elements are out"):
        list(map(cases.check, range(8)))
