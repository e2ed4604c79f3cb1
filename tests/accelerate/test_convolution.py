"""Convolutions under `enable()`, as PyTorch's callers see them."""

import functools

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._backends.cpu import convolution
from halfwise._backends.cpu.convolution import launch
from tests.accelerate.convolutions import BACKWARD, Layer, assert_bounded, assert_exact, compute
from tests.accelerate.differential import assert_pytorchs_error
from tests.oracle import assert_same_bits

LAYERS = {
    "1d": Layer((2, 9, 40), (12, 9, 3), padding=1),
    "2d": Layer((2, 9, 10, 11), (12, 9, 3, 3), stride=2, padding=1),
    "3d": Layer((2, 4, 5, 6, 7), (6, 4, 2, 3, 3), padding=1),
    "dilated": Layer((2, 4, 10, 11), (6, 4, 3, 3), dilation=2),
    "pointwise": Layer((2, 16, 5, 5), (24, 16, 1, 1)),
    "grouped": Layer((2, 8, 7, 7), (6, 4, 3, 3), groups=2),
    "depthwise": Layer((2, 10, 7, 7), (10, 1, 3, 3), padding=1, groups=10),
    "transposed 1d": Layer((2, 6, 20), (6, 17, 4), stride=2, transposed=True),
    "transposed 2d": Layer((2, 6, 5, 5), (6, 17, 3, 3), stride=2, transposed=True, output_padding=1),
    "transposed 3d": Layer((1, 6, 3, 3, 3), (6, 4, 2, 2, 2), stride=2, transposed=True),
}


@pytest.fixture
def results(monkeypatch):
    """The shapes of what halfwise computes, which it does even on a CPU with native instructions."""
    shapes, run = [], launch._run
    monkeypatch.setattr(
        launch, "_run", lambda made, *rest: shapes.append(made.layout.shape) or run(made, *rest)
    )
    monkeypatch.setattr(launch, "is_tuned", lambda work, dtype: False)
    monkeypatch.setattr(launch, "_plans", {})
    return shapes


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("onednn", [True, False])
def test_values_and_strides(name, dtype, onednn, results, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    layer = LAYERS[name]
    for layouts in ("NNN", "LLL", "LNS", "NLL", "SSN"):
        tensors = layer.tensors(dtype, layouts)
        stock = compute(layer, *tensors)
        results.clear()
        with hw.enable():
            ours = compute(layer, *tensors)
        assert len(results) == 4
        assert_bounded(ours, layer, *tensors)
        for mine, theirs in zip(ours, stock, strict=True):
            # The stride of a dimension of size 1 means nothing, to Inductor either.
            assert mine.squeeze().stride() == theirs.squeeze().stride(), layouts


@pytest.mark.parametrize("onednn", [True, False])
def test_strides_of_a_signal_whose_one_channel_came_last(onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    x, weight = torch.randn(3, 24, 1).half().mT, torch.randn(5, 1, 3).half()
    assert hw.enable()(F.conv1d)(x, weight).stride() == F.conv1d(x, weight).stride()


@pytest.mark.parametrize("wanted", [[bool(bits >> i & 1) for i in range(3)] for bits in range(8)])
def test_only_what_is_wanted_is_computed(wanted, results):
    layer = LAYERS["2d"]
    x, weight, bias, grad = layer.tensors(torch.float16)
    with hw.enable():
        every = compute(layer, x, weight, bias, grad)[1:]
        results.clear()
        some = BACKWARD(grad, x, weight, None, *layer.settings, wanted)
    assert len(results) == sum(wanted)
    assert [gradient is not None for gradient in some] == wanted
    assert all(torch.equal(one, other) for one, other in zip(some, every, strict=True) if one is not None)


def test_autocast_with_float32_parameters(dtype, results):
    layer, module = LAYERS["2d"], torch.nn.Conv2d(9, 12, 3, 2, 1)
    x, weight, bias, grad = layer.tensors(dtype)
    module.load_state_dict({"weight": weight, "bias": bias})
    leaf = x.float().requires_grad_()
    with hw.enable():
        with torch.autocast("cpu", dtype):
            y = module(leaf)
        gradients = torch.autograd.grad(y, (leaf, *module.parameters()), grad)
    assert len(results) == 4
    assert_bounded((y, *(gradient.to(dtype) for gradient in gradients)), layer, x, weight, bias, grad)


def test_inference_mode_and_same_padding(results):
    x, weight, bias, _ = Layer((2, 3, 8, 8), (4, 3, 5, 3)).tensors(torch.float16, integers=True)
    with hw.enable(), torch.inference_mode():
        y = F.conv2d(x[0], weight, bias, padding="same")
    assert len(results) == 1
    assert_same_bits(y, F.conv2d(x[0].double(), weight.double(), bias.double(), padding="same").half())


def test_second_derivatives(results):
    def penalty_gradient(x, weight, grad):
        x, weight = x.requires_grad_(), weight.requires_grad_()
        (slope,) = torch.autograd.grad(F.conv2d(x, weight, None, 2, 1), x, grad, create_graph=True)
        return torch.autograd.grad(slope, weight, x.detach())[0]

    x, weight, _, grad = LAYERS["2d"].tensors(torch.float16, integers=True)
    exact = penalty_gradient(x.double(), weight.double(), grad.double())
    with hw.enable():
        assert torch.equal(penalty_gradient(x, weight, grad), exact.half())
    assert len(results) > 2  # the output, the slope, and what differentiates that


def test_compiled_code_is_served(results):
    layer = LAYERS["2d"]
    tensors = layer.tensors(torch.float16, "LLL", integers=True)
    leaves = [tensor.clone().requires_grad_() for tensor in tensors[:3]]
    with hw.enable():
        y = torch.compile(lambda *inputs: F.conv2d(*inputs, 2, 1), fullgraph=True)(*leaves)
        gradients = torch.autograd.grad(y, leaves, tensors[3])
    assert {tuple(y.shape), layer.input, layer.weight} <= set(results)
    assert_exact((y, *gradients), layer, *tensors)


def test_float32_precision_modes_do_not_reach_half(results):
    layer = LAYERS["2d"]
    tensors = layer.tensors(torch.float16)
    with hw.enable(), hw.precision.mode("bf32"):
        assert_bounded(compute(layer, *tensors), layer, *tensors)
        ones = torch.ones(1, 1, 1, 1)
        assert F.conv2d(ones + 2**-12, ones) == 1
    assert len(results) == 4


def test_native_instructions_are_left_to_onednn(results, monkeypatch):
    layer = LAYERS["2d"]
    tensors = layer.tensors(torch.bfloat16)
    monkeypatch.setattr(launch, "is_tuned", lambda work, dtype: True)
    with hw.enable():
        compute(layer, *tensors)
        assert len(results) == (0 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else 4)
        results.clear()
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        compute(layer, *tensors)
        assert len(results) == 4


def half(*shape):
    return torch.randn(shape).half()


def forward(x=(2, 4, 6, 6), weight=(6, 4, 3, 3), bias=None, **changes):
    x, weight = (half(*given) if isinstance(given, tuple) else given for given in (x, weight))
    settings = {"stride": [1], "padding": [0], "dilation": [1], "output_padding": [0]}
    return functools.partial(
        torch.convolution, x, weight, bias, **{"transposed": False, "groups": 1} | settings | changes
    )


def backward(grad):
    settings = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True] * 3)
    return functools.partial(BACKWARD, grad, half(2, 4, 6, 6), half(6, 4, 3, 3), [6], *settings)


INVALID = {
    "channels": lambda: forward(x=(2, 5, 6, 6)),
    "ranks": lambda: forward(x=(2, 4, 6)),
    "no dimensions": lambda: forward(x=(2, 4), weight=(6, 4)),
    "four dimensions": lambda: forward(x=(1, 1, 2, 2, 2, 2), weight=(1,) * 6),
    "small input": lambda: forward(x=(2, 4, 2, 6)),
    "small input, strided": lambda: forward(x=(2, 4, 2, 6), stride=[3]),
    "stride 0": lambda: forward(stride=[0]),
    "three strides": lambda: forward(stride=[1, 1, 1]),
    "negative padding": lambda: forward(padding=[-1]),
    "dilation 0": lambda: forward(dilation=[0]),
    "groups 0": lambda: forward(groups=0),
    "uneven groups": lambda: forward(weight=(5, 2, 3, 3), groups=2),
    "weight dtype": lambda: forward(weight=torch.randn(6, 4, 3, 3)),
    "bias length": lambda: forward(bias=half(5)),
    "bias rank": lambda: forward(bias=half(6, 1)),
    "transposed channels": lambda: forward(transposed=True),
    "output padding": lambda: forward(weight=(4, 6, 3, 3), transposed=True, output_padding=[1]),
    "no output": lambda: forward(weight=(4, 6, 3, 3), transposed=True, padding=[5]),
    "gradient's shape": lambda: backward(half(2, 6, 4, 5)),
    "gradient's dtype": lambda: backward(torch.randn(2, 6, 4, 4)),
}


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_call_gets_pytorchs_error(name, results, own_kernels):
    assert_pytorchs_error(INVALID[name](), (RuntimeError, IndexError, ValueError))
    assert not results


def test_other_calls_get_pytorchs_result(results, own_kernels):
    in_float32 = forward(torch.randn(2, 4, 6, 6), torch.randn(6, 4, 3, 3))
    for call in (forward(x=(0, 4, 6, 6)), forward(bias=torch.randn(6)), in_float32):
        assert_same_bits(hw.enable()(call)(), call())
    assert not results


@pytest.mark.parametrize("freed", range(4))
@pytest.mark.parametrize("planned", [False, True])
def test_a_freed_storage_is_refused(freed, planned, results):
    layer = LAYERS["1d"]
    x, weight, bias, grad = tensors = layer.tensors(torch.float16, "LLL")

    def run():
        convolution.forward(x, weight, bias, *layer.settings)
        convolution.backward(grad, x, weight, None, *layer.settings, [True] * 3)

    if planned:
        run()
    tensors[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or resized"):
        run()
