"""Tensors of more than 2³¹ elements, every one of them checked. A test holds at most two, of 4.3 GB each.

Their rows repeat with a prime period. So float64 need only judge one period, and an index that has wrapped
at a power of two lands on other values.
"""

import pytest
import torch

import halfwise as hw
from tests.oracle import assert_product, assert_rounded_once
from tests.regroup.oracle import sliced
from tests.scale.full import at_full_scale

pytestmark = [at_full_scale, pytest.mark.usefixtures("own_kernels")]

PERIOD, WIDTH = 251, 1000
REPEATS = 2**31 // (PERIOD * WIDTH) + 10
ROWS = PERIOD * REPEATS


def period(dtype, width=WIDTH):
    return torch.randn(PERIOD, width).to(dtype)


def repeated(rows):
    return rows.expand(REPEATS, -1, -1).reshape(ROWS, -1)


def first_period(result):
    """Having checked that every other is the same."""
    periods = result.unflatten(0, (REPEATS, PERIOD))
    assert all(torch.equal(periods[0], other) for other in periods)
    return periods[0]


def test_products_that_read_a_huge_matrix():
    rows = period(torch.bfloat16)
    huge = repeated(rows)
    assert huge.numel() > 2**31
    for columns in (1, 9):  # by dots, and blocked
        b = torch.randn(WIDTH, columns).bfloat16()
        assert_product(first_period(hw.matmul(huge, b)), rows, b)

    # Summed over all its rows: by scaled rows, and blocked. These sums are exact in float32.
    rows = torch.randint(-2, 3, (PERIOD, WIDTH)).bfloat16()
    huge.view(REPEATS, PERIOD, WIDTH).copy_(rows)
    for count in (1, 9):
        a = torch.randint(-2, 3, (count, ROWS)).bfloat16()
        exact = a.view(count, REPEATS, PERIOD).double().sum(1) @ rows.double()
        assert torch.equal(hw.matmul(a, huge), exact.bfloat16())


def test_a_product_that_writes_a_huge_matrix():
    rows, b = period(torch.float16, 9), torch.randn(9, WIDTH).half()
    assert_product(first_period(hw.matmul(repeated(rows), b)), rows, b)


def test_a_lookup():
    rows = period(torch.float16)
    exact = rows.double().atan()
    assert_rounded_once(first_period(hw.tabulate(torch.atan)(repeated(rows))), exact, exact.abs() * 2.0**-50)


def test_a_regroup():
    rows = period(torch.bfloat16)
    plan = [["a", "b", "c"]], [[300, 1, 699]], [["c", "a", "b"]]
    (result,) = hw.regroup([repeated(rows)], *plan)
    assert torch.equal(first_period(result), sliced([rows], *plan)[0])


def test_an_indexed_sum():
    rows, source = period(torch.float16), period(torch.float16)
    huge = repeated(rows)
    with hw.enable():
        huge.index_add_(0, torch.arange(ROWS - PERIOD, ROWS), source)
    assert torch.equal(huge[-PERIOD:], (rows.float() + source.float()).half())
    huge[-PERIOD:] = rows
    assert torch.equal(first_period(huge), rows)
