"""Each operator follows the table, and is right whoever computes which part."""

import pytest
import torch

import halfwise as hw
from halfwise._accelerate import recurrent
from halfwise._backends import mlp
from halfwise._backends.cpu.attention import route as attention
from halfwise._backends.cpu.convolution import launch
from halfwise._backends.cpu.gemm import Route, route_of
from tests.accelerate.convolutions import BACKWARD, Layer, compute, in_float64
from tests.native.cpus import BF16, FP16
from tests.oracle import UNIT_ROUNDOFF, assert_rounded_once, exact_product
from tests.spies import calls_to
from tests.tensors import operands


def meta_route(rows, dtype):
    x, weight = (torch.empty(count, 512, dtype=dtype, device="meta") for count in (rows, 512))
    return route_of(x, weight.t())


@pytest.mark.parametrize(
    ("cpu", "working", "most_rows"),
    [
        ("Zen 4", BF16, 8),
        ("Sapphire Rapids", BF16, 4),
        ("Sapphire Rapids", FP16, 8),
        ("Granite Rapids", FP16, 4),
        ("Graviton 3", BF16, 4),
    ],
)
def test_a_tuned_product_gets_all_but_the_skinniest(cpu, working, most_rows, pose_as):
    pose_as(cpu)
    routes = [meta_route(rows, working) for rows in (1, most_rows, most_rows + 1, 512)]
    assert routes == [Route.DOTS, Route.DOTS, Route.PYTORCH, Route.PYTORCH]


@pytest.mark.parametrize("cpu", ["Lunar Lake", "Ice Lake", "Apple M2"])
def test_other_cpus_keep_their_products(cpu, dtype, pose_as):
    pose_as(cpu)
    assert meta_route(512, dtype) is Route.BLOCKED


def test_an_activation_is_fused_by_onednn_only_on_x86(pose_as, monkeypatch):
    x, b = operands(70, 90, 24, BF16, "NT")
    theirs = torch.empty(70, 90, dtype=BF16)
    monkeypatch.setattr(mlp, "activated_linear", lambda *arguments: theirs.fill_(7))
    pose_as("Zen 4")
    assert hw.linear(x, b.t(), activation="tanh").eq(7).all()
    pose_as("Graviton 3")
    before, slack = exact_product(x, b, None)
    assert_rounded_once(hw.linear(x, b.t(), activation="tanh"), before.tanh(), slack + 16 * UNIT_ROUNDOFF)


@pytest.mark.parametrize(
    ("cpu", "working", "is_ours"),
    [
        ("Zen 4", BF16, True),
        ("Sapphire Rapids", BF16, False),
        ("Sapphire Rapids", FP16, True),
        ("Graviton 3", BF16, False),
    ],
)
def test_attention_is_left_to_a_matrix_unit(cpu, working, is_ours, pose_as):
    pose_as(cpu)
    x, logsumexp = torch.randn(1, 2, 5, 16).to(working), torch.zeros(1, 2, 5)
    assert (attention.forward(x, x, x) is not None) == is_ours
    assert (attention.backward(x, x, x, x, x, logsumexp, 0.0, False) is not None) == is_ours


LAYERS = {
    "plain": Layer((2, 4, 5, 6), (3, 4, 2, 3)),
    "1d": Layer((2, 4, 9), (3, 4, 2)),
    "3d": Layer((1, 2, 3, 4, 4), (3, 2, 2, 2, 2)),
    "grouped": Layer((2, 4, 5, 6), (6, 2, 2, 3), groups=2),
    "depthwise": Layer((2, 4, 5, 6), (4, 1, 2, 3), groups=4),
    "transposed": Layer((2, 4, 3, 3), (4, 3, 2, 3), stride=2, transposed=True),
}


def signs(layer, dtype):
    """Their sums are exact even in half, in which PyTorch's plain kernels may add."""
    return [tensor.sign() for tensor in layer.tensors(dtype, "LLL", integers=True)]


# What is halfwise's, of the output y and the gradients of the input x, the weight w and the bias b.
@pytest.mark.parametrize(
    ("cpu", "working", "name", "ours"),
    [
        *(("Lunar Lake", each, "plain", "yxwb") for each in (BF16, FP16)),
        *(("Zen 4", BF16, name, "") for name in LAYERS),
        *(("Sapphire Rapids", FP16, name, "wb") for name in ("plain", "1d", "3d", "grouped", "transposed")),
        ("Granite Rapids", FP16, "plain", ""),
        ("Granite Rapids", FP16, "depthwise", "xwb"),
        *(("Graviton 3", BF16, name, "xwb") for name in ("plain", "1d")),
        *(("Graviton 3", BF16, name, "yxwb") for name in ("3d", "grouped", "depthwise", "transposed")),
    ],
)
def test_each_pass_of_a_convolution_is_routed_on_its_own(cpu, working, name, ours, pose_as, monkeypatch):
    pose_as(cpu)
    layer, runs = LAYERS[name], calls_to(monkeypatch, launch, "_run")
    tensors = signs(layer, working)
    results = hw.enable()(compute)(layer, *tensors)
    parts = {result.shape: part for part, result in zip("yxwb", results, strict=True)}
    assert {parts[made.layout.shape] for made, *_ in runs} == set(ours)
    for result, exact in zip(results, in_float64(layer, *tensors), strict=True):
        assert torch.equal(result.double(), exact)


@pytest.mark.parametrize("wanted", [[bool(bits >> i & 1) for i in range(3)] for bits in range(8)])
def test_a_split_backward_gives_only_what_is_wanted(wanted, pose_as):
    pose_as("Sapphire Rapids")
    layer = LAYERS["plain"]
    x, weight, bias, grad = signs(layer, FP16)
    gradients = hw.enable()(BACKWARD)(grad, x, weight, None, *layer.settings, wanted)
    assert [gradient is not None for gradient in gradients] == wanted
    for gradient, exact in zip(gradients, in_float64(layer, x, weight, bias, grad)[1:], strict=True):
        assert gradient is None or torch.equal(gradient.double(), exact)


def test_a_split_backward_can_be_differentiated(pose_as):
    pose_as("Sapphire Rapids")
    layer = LAYERS["plain"]

    def second_derivatives(x, weight, _, grad):
        leaves = x.requires_grad_(), weight.requires_grad_()
        y = torch.convolution(*leaves, None, *layer.settings)
        slopes = torch.autograd.grad(y, leaves, grad, create_graph=True)
        return torch.autograd.grad(slopes, leaves, leaves)

    tensors = signs(layer, FP16)
    exact = second_derivatives(*(tensor.double() for tensor in tensors))
    for result, value in zip(hw.enable()(second_derivatives)(*tensors), exact, strict=True):
        assert torch.equal(result.double(), value)


@pytest.mark.parametrize(
    ("cpu", "working", "ours"),
    [
        ("Zen 4", BF16, []),
        ("Granite Rapids", FP16, ["training"]),
        ("Lunar Lake", BF16, ["inference", "training"]),
        ("Graviton 3", BF16, ["inference", "training"]),
    ],
)
def test_an_lstm_is_fused_unless_onednn_is_tuned_for_the_pass(cpu, working, ours, pose_as, monkeypatch):
    pose_as(cpu)
    fused = calls_to(monkeypatch, recurrent, "_layers")
    for name in ("inference", "training"):
        fused.clear()
        with hw.enable(), torch.set_grad_enabled(name == "training"):
            torch.nn.LSTM(4, 4).to(working)(torch.ones(3, 2, 4, dtype=working))
        assert bool(fused) == (name in ours)
