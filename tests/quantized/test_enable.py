"""8-bit casts and products under `enable()`."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._accelerate import casts, products
from tests.accelerate.differential import assert_pytorchs_error
from tests.guarded import guarded
from tests.oracle import assert_equal, assert_same_bits
from tests.quantized.weights import assert_dequantized_product, scales, weights
from tests.tensors import every_value

WIDE = (torch.float32, torch.bfloat16, torch.float16)
E4M3 = torch.float8_e4m3fn


@pytest.fixture
def served(monkeypatch):
    """The results of halfwise's 8-bit kernels."""
    results = []

    def spy(function):
        return lambda *arguments: results.append(function(*arguments)) or results[-1]

    monkeypatch.setattr(casts, "cast", spy(casts.cast))
    monkeypatch.setattr(products, "scaled_product", spy(products.scaled_product))
    return results


def test_every_value_is_cast_to_pytorchs_bits(float8, dtype, served):
    values = guarded(every_value(dtype)[3:], "end")
    wanted = values.to(float8)
    with hw.enable():
        assert values.to(float8) is served[0]
    assert torch.equal(served[0].view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.parametrize("wide", [*WIDE, E4M3], ids=str)
def test_every_byte_is_cast_to_pytorchs_bits(stored, wide, served):
    values = guarded(torch.arange(256, dtype=torch.uint8).repeat(600)[1:].view(stored), "end")
    wanted = values.to(wide)
    with hw.enable():
        found = values.to(wide)
    assert len(served) == (stored is not wide)
    assert_same_bits(found.float(), wanted.float())


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_casts_keep_pytorchs_strides(mode, served):
    x = weights(E4M3, 8, 6, 30, 20)
    views = [x, x.permute(2, 0, 3, 1), x[:1].transpose(0, 2), x[..., ::2], x[:1].expand(3, -1, -1, -1), x[2:]]
    formats = [torch.preserve_format, torch.contiguous_format, torch.channels_last]
    for view, layout in itertools.product(views, formats):
        with mode():
            wanted = view.to("cpu", torch.float16, memory_format=layout)
            with hw.enable():
                assert_equal(view.to("cpu", torch.float16, memory_format=layout), wanted, check_stride=True)
    assert len(served) == 3  # those of 4,096 elements or more, without gaps, that keep their format
    with hw.enable():
        assert x.to("meta", torch.float16).is_meta


def test_casts_are_recorded_and_spare_other_calls(served):
    x = torch.randn(100, 100, requires_grad=True)
    with hw.enable():
        (x.to(E4M3).float() * 2).sum().backward()
        assert_equal(torch.ops.aten._to_copy(2.0, dtype=torch.float16), torch.tensor(2.0).half())
        assert_equal(torch._neg_view(x.detach()).to(E4M3).float(), -x.detach().to(E4M3).float())
    assert_equal(x.grad, torch.full_like(x, 2))
    assert served


def test_a_number_that_a_kernel_casts_is_handed_back():
    x = torch.ones(3).half()
    with hw.enable(), torch._C._AutoDispatchBelowAutograd():  # as inside a custom operator
        assert [(x * number).tolist() for number in (2, 0.5, True)] == [[2] * 3, [0.5] * 3, [1] * 3]


def test_a_freed_tensor_is_not_cast():
    x = weights(E4M3, 100, 100)
    x.untyped_storage().resize_(0)
    with hw.enable(), pytest.raises(RuntimeError, match="freed or resized"):
        x.float()


@pytest.mark.parametrize("rows", [1, 37])
def test_int8_product(rows, dtype, served):
    x, weight, scale = torch.randn(rows, 128).to(dtype), weights(torch.int8, 50, 128), scales(50).to(dtype)
    with hw.enable():
        assert torch._weight_int8pack_mm(x, weight, scale) is served[0]
    assert_dequantized_product(served[0], x.double(), weight.double().t() * scale)


@pytest.mark.parametrize("out_dtype", [*WIDE, None], ids=str)
@pytest.mark.parametrize("by_line", [False, True])
@pytest.mark.parametrize("bias_dtype", [None, torch.bfloat16], ids=str)
def test_scaled_mm(out_dtype, by_line, bias_dtype, served):
    a, b = weights(E4M3, 20, 64), weights(torch.float8_e5m2, 48, 64).t()
    scale_a, scale_b = (scales(20, 1), scales(1, 48)) if by_line else (scales(), scales(1))
    bias = bias_dtype and torch.randn(48).to(bias_dtype)
    with hw.enable():
        result = torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)
    assert served[-1] is not None
    assert (result.dtype, result.stride()) == (out_dtype or E4M3, (48, 1))
    assert_dequantized_product(
        result, a.double() * scale_a, b.double() * scale_b, 0 if bias is None else bias
    )


@pytest.mark.parametrize("rows", [1, 37])
def test_float8_products(rows, float8):
    a, b, bias = (torch.randn(shape).to(float8) for shape in ((rows, 300), (50, 300), (50,)))
    with hw.enable():
        results = a @ b.t(), F.linear(a, b, bias), torch.bmm(a[None], b.t()[None])[0]
    for result, addend in zip(results, (0, bias, 0), strict=True):
        assert result.dtype is float8
        assert_dequantized_product(result, a.double(), b.double().t(), addend)


X, W, A, ONE = (
    torch.ones(4, 16).bfloat16(),
    weights(torch.int8, 32, 16),
    weights(E4M3, 16, 16),
    torch.ones(()),
)


@pytest.mark.parametrize(
    "call",
    [
        lambda: X @ W.t(),
        lambda: X @ A,
        lambda: A @ A.to(torch.float8_e5m2),
        lambda: torch._weight_int8pack_mm(X, W, torch.ones(1).bfloat16()),
        lambda: torch._weight_int8pack_mm(X, W, torch.ones(32)),
        lambda: torch._weight_int8pack_mm(X, W.byte(), torch.ones(32).bfloat16()),
        lambda: torch._weight_int8pack_mm(X[:, :8], W, torch.ones(32).bfloat16()),
        lambda: torch._scaled_mm(A, A, ONE, torch.ones(1, 16)),
        lambda: torch._scaled_mm(A, A[:8], ONE, ONE),
        lambda: torch._scaled_mm(A, A, ONE, ONE, torch.ones(3).bfloat16()),
    ],
)
def test_invalid_calls_get_pytorchs_error(call):
    assert_pytorchs_error(call, (RuntimeError, ValueError))


def test_another_float8_type_is_left_to_pytorch(served):
    x = torch.randn(100, 100)
    wanted = x.to(torch.float8_e4m3fnuz).float()
    with hw.enable():
        assert_equal(x.to(torch.float8_e4m3fnuz).float(), wanted)
    assert not served
