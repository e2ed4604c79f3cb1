"""Products are right on whichever route this CPU gives them. tests/native has the routes of other CPUs."""

import pytest
import torch

import halfwise as hw
from halfwise._backends.cpu.gemm import Route, route_of
from tests.oracle import assert_product
from tests.tensors import operands


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize(
    "shape", [(1, 300, 200), (7, 9, 11), (40, 50, 600), (2, 3, 20_000), (300, 1, 70)], ids=str
)
def test_the_bound_holds_on_whichever_route_this_cpu_takes(dtype, shape, layout):
    a, b = operands(*shape, dtype, layout)
    bias = torch.randn(shape[1]).to(dtype)
    assert_product(hw.matmul(a, b), a, b)
    assert_product(hw.linear(a, b.t(), bias), a, b, bias)


def test_many_tiny_matrices_are_left_to_pytorch_and_right(dtype):
    a, b = torch.randn(2, 1000, 3, 3).to(dtype)
    assert route_of(a, b) is Route.PYTORCH
    assert_product(hw.matmul(a, b), a, b)
