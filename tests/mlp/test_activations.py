"""Each activation and its slope, on every half value, against float64."""

import math

import pytest
import torch

import halfwise as hw
from halfwise._backends.cpu.activation_backward import activation_backward
from tests.guarded import guarded
from tests.mlp.stacks import (
    ACTIVATIONS,
    each_activation,
)
from tests.oracle import UNIT_ROUNDOFF, assert_equal, assert_rounded_once, exact_product
from tests.tensors import every_finite, operands

FLOAT32_TINY = 2.0**-149


def float32_slack(exact, x):
    """A few roundings, and that of x² in the Gaussian's exponent. Tails are scaled by x after underflow."""
    size = x.double().abs().clamp(max=128)
    return (16 + size.clamp(max=15) ** 2) * UNIT_ROUNDOFF * exact.abs() + (1 + size) * FLOAT32_TINY


@pytest.mark.usefixtures("own_kernels")
@each_activation
def test_every_input(isa, dtype, activation):
    x = every_finite(dtype)
    result = hw.linear(x.new_ones(1), x[:, None], activation=activation)
    exact = ACTIVATIONS[activation](x.double())
    assert_rounded_once(result, exact, float32_slack(exact, x))


@each_activation
def test_nan_and_infinity(isa, dtype, activation, own_kernels):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf] * 11, dtype=dtype)[:, None]
    result = hw.linear(x, x.new_ones(20, 1), activation=activation)
    expected = ACTIVATIONS[activation](x.double()).to(dtype).expand(-1, 20)
    assert_equal(result, expected, equal_nan=True)


SLOPES_FROM_KEPT = {
    "relu": lambda y: ((y > 0).double(), 0),
    "sigmoid": lambda y: (y, -y * y),
    "tanh": lambda y: (torch.ones_like(y), -y * y),
    "gelu": lambda x: (torch.erfc(-x / math.sqrt(2)) / 2, x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "silu": lambda x: (x.sigmoid(), x * x.sigmoid() * (-x).sigmoid()),
}


@pytest.mark.parametrize("activation", SLOPES_FROM_KEPT)
def test_every_slope(isa, dtype, activation):
    kept = every_finite(dtype)
    kept = kept[kept.abs() <= 1] if activation in ("sigmoid", "tanh") else kept
    grad = torch.rand(kept.shape).to(dtype)
    first, second = SLOPES_FROM_KEPT[activation](kept.double())
    slack = float32_slack(grad * (first.abs() + abs(second)), kept)
    assert_rounded_once(activation_backward(grad, kept, activation)[0], grad * (first + second), slack)


def test_backward_stays_in_bounds_and_sums_in_float32(isa, dtype, set_threads):
    for rows, columns in [*((3, columns) for columns in range(1, 36)), (5000, 70), (9, 4500)]:
        grad, kept = torch.randint(0, 4, (2, rows, columns)).to(dtype)
        for side, threads in (("start", 1), ("end", 3)):
            set_threads(threads)
            result, sums = activation_backward(guarded(grad, side), guarded(kept, side), "relu")
            assert torch.equal(result, grad * (kept > 0))
            assert torch.equal(sums, result.double().sum(0).float().to(dtype))


@each_activation
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_layer_rounds_once_on_every_route(dtype, activation, onednn, training, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    for m, n, k, layout in [
        (37, 45, 24, "NT"),
        (70, 90, 24, "NT"),
        (70, 90, 24, "SS"),
        (3, 45, 40, "NT"),
        (3, 45, 24, "NN"),
        (45, 2, 24, "SS"),
    ]:
        x, b = operands(m, n, k, dtype, layout)
        x, bias = x.mul_(0.25).requires_grad_(training), torch.randn(2 * n).to(dtype)[::2]
        before, slack = exact_product(x, b, bias)
        # No activation's slope is above 1.13.
        slack = 1.13 * slack + 16 * UNIT_ROUNDOFF * (1 + before.abs())
        assert_rounded_once(hw.linear(x, b.t(), bias, activation), ACTIVATIONS[activation](before), slack)


@pytest.mark.usefixtures("own_kernels")
@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_a_sum_below_float16s_range_has_slope_zero(activation):
    """The output is finite, so no loss scale would ever clear a NaN in the gradients."""
    x = torch.full((1, 8), 100.0, dtype=torch.float16, requires_grad=True)
    weight = torch.full((3, 8), -100.0, dtype=torch.float16, requires_grad=True)
    output = hw.linear(x, weight, activation=activation)
    first = torch.autograd.grad(output.sum(), (x, weight), create_graph=True)
    second = torch.autograd.grad(first[0].sum(), (x, weight))
    for result in (output, *first, *second):
        assert torch.equal(result, torch.zeros_like(result))


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_slopes_at_nan_and_infinity(isa, dtype, activation):
    kept = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype)
    slopes = activation_backward(torch.ones_like(kept), kept, activation)[0]
    assert_equal(slopes, kept.new_tensor([torch.nan, 1, 0]), equal_nan=True)


@pytest.mark.filterwarnings("error")
def test_gradients_that_overflow_both_ways_give_nan_and_no_warning(dtype):
    grad = torch.zeros(4096, 64, dtype=dtype)
    grad[0], grad[-1] = torch.inf, -torch.inf
    assert activation_backward(grad, torch.ones_like(grad), "relu")[1].isnan().all()
