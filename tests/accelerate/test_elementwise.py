"""Activations and powers from tables, under `enable()`."""

import functools

import mpmath
import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._backends.cpu.lines.walk import MIN_ELEMENTS
from tests.oracle import assert_rounded_once, assert_same_bits
from tests.tensors import every_value


def _sigmoid(x):
    return 1 / (1 + mpmath.exp(-x))


# PyTorch's function, its definition, and whether its backward is served too.
FUNCTIONS = {
    "gelu": (F.gelu, lambda x: x * mpmath.ncdf(x), True),
    "gelu, tanh": (
        functools.partial(F.gelu, approximate="tanh"),
        lambda x: x / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3))),
        True,
    ),
    "silu": (F.silu, lambda x: x * _sigmoid(x), True),
    "mish": (F.mish, lambda x: x * mpmath.tanh(mpmath.log1p(mpmath.exp(x))), True),
    "sigmoid": (torch.sigmoid, _sigmoid, False),
    "tanh": (torch.tanh, mpmath.tanh, False),
    "erf": (torch.erf, mpmath.erf, False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_slopes_are_rounded_once_in_the_tails_too(dtype, name):
    function, definition, has_backward = FUNCTIONS[name]
    points = torch.linspace(-9, 9, 64).to(dtype)
    x, upstream = points.repeat(MIN_ELEMENTS // 64).requires_grad_(), torch.randn(MIN_ELEMENTS).to(dtype)
    with hw.enable():
        y = function(x)
        y.backward(upstream)
    with mpmath.workprec(300):
        values, slopes = (
            torch.tensor([float(mpmath.diff(definition, p, n)) for p in points.tolist()], dtype=torch.float64)
            for n in (0, 1)
        )
    assert_rounded_once(y[:64], values, 1e-12 * values.abs())
    if has_backward:
        exact = slopes * upstream[:64]
        assert_rounded_once(x.grad[:64], exact, 1e-12 * exact.abs())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_what_is_not_finite_in_float64_is_so_here(dtype, name):
    x = every_value(dtype).requires_grad_()
    wide = x.detach().double().requires_grad_()
    with hw.enable():
        for each in (x, wide):
            FUNCTIONS[name][0](each).backward(torch.ones_like(each))
        ours, exact = (FUNCTIONS[name][0](each) for each in (x, wide))
    assert torch.equal(ours.isnan(), exact.isnan())
    assert torch.equal(ours.isinf(), exact.isinf())
    assert torch.equal(x.grad.isfinite(), wide.grad.isfinite())


@pytest.mark.parametrize("exponent", [2, 3.0, 4, -2, -3, 1.5, -1.5])
def test_float16_powers(exponent):
    x = every_value(torch.float16)
    with hw.enable():
        ours = x**exponent
    exact = x.double() ** exponent
    fits = exact.abs() < 65520
    assert_rounded_once(ours[fits], exact[fits], 0)
    assert_same_bits(ours[~fits], exact[~fits].half())


def test_layouts_and_in_place_forms_are_as_in_stock(dtype):
    block = torch.randn(4, 32, 16, 32).to(dtype)
    for x in (block.permute(0, 3, 1, 2), block.chunk(2, -1)[1], block[:1].expand(4, -1, -1, -1)):
        stock = F.gelu(x), torch.ops.aten.gelu_backward(x.contiguous(), x)
        with hw.enable():
            ours = F.gelu(x), torch.ops.aten.gelu_backward(x.contiguous(), x)
            assert torch.equal(F.silu(changed := x.clone(), inplace=True), F.silu(x))
            assert torch.equal(changed, F.silu(x))
        assert [each.stride() for each in ours] == [each.stride() for each in stock]
        # float64's own 1 + erf cancels, and is then scaled by |x| < 8.
        assert_rounded_once(ours[0], F.gelu(x.double()), 2.0**-48)
        assert_same_bits(ours[1], stock[1])  # a gradient with other strides is left to PyTorch


def test_other_calls_are_pytorchs():
    x = torch.randn(MIN_ELEMENTS).half()
    with hw.enable():
        with pytest.raises(RuntimeError, match="approximate argument must be either none or tanh"):
            F.gelu(x, approximate="cubic")
        with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
            x[:1].expand(MIN_ELEMENTS).tanh_()
        assert torch.equal(x**True, x)
