"""`hw.linear` with 8-bit weights."""

import functools

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._backends import products
from halfwise._backends.reference.activations import ACTIVATIONS
from tests.guarded import guard_scratch, guarded
from tests.oracle import assert_equal, assert_same_bits, relative_error
from tests.quantized.weights import assert_dequantized_product, scales, weights
from tests.tensors import laid_out

# Rows, columns, depth and the weight's layout: every route, and the transposed product.
SHAPES = [(1, 77, 333, "N"), (4, 77, 333, "N"), (15, 131, 203, "N"), (50, 141, 533, "N"), (50, 141, 533, "T")]
SHAPES += [(2, 77, 133, "T"), (1, 270, 530, "T"), (40, 3, 133, "N")]


@pytest.fixture
def no_reference(monkeypatch):
    monkeypatch.delattr(products.reference, "scaled_linear")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_route(shape, stored, monkeypatch, no_reference):
    *sizes, layout = shape
    guard_scratch(monkeypatch, "end")
    rows, columns, depth = sizes
    weight = laid_out(weights(stored, columns, depth), layout)
    given = torch.randn(rows, depth).half(), weight, torch.randn(columns).half(), scales(columns)
    x, weight, bias, scale = (guarded(each, "end") for each in given)
    result = hw.linear(x, weight, bias, scale=scale)
    assert_dequantized_product(result, x.double(), weight.double().t() * scale, bias)


@pytest.mark.parametrize("rows", [1, 40])
def test_every_value_on_every_instruction_set(isa, stored, rows):
    """Each column has one pattern, at a place of its own, so that NaN and infinity spoil no other."""
    patterns = torch.arange(256, dtype=torch.uint8)
    result = hw.linear(torch.ones(rows, 256).bfloat16(), patterns.diag().view(stored))
    assert_same_bits(result, (patterns.view(stored).bfloat16() + 0).expand(rows, 256))


@pytest.mark.parametrize(
    "scale",
    [None, 0.25, 3, scales(), scales(1), scales(1, 1), scales(19, 1), scales(38)[::2], scales(19).half()],
    ids=lambda scale: str(getattr(scale, "shape", scale)),
)
def test_each_form_of_scale(scale, no_reference):
    x, weight = torch.randn(2, 3, 40).bfloat16(), weights(torch.int8, 19, 40)
    factor = torch.as_tensor(1 if scale is None else scale).flatten().double()
    assert_dequantized_product(hw.linear(x, weight, scale=scale), x.double(), weight.double().t() * factor)


def test_sums_may_pass_float16_before_their_scale():
    x, weight = torch.full((1, 4096), 100.0).half(), torch.full((2, 4096), 127, dtype=torch.int8)
    assert hw.linear(x, weight, scale=2.0**-12).tolist() == [[12704.0] * 2]  # 12,700, rounded


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_are_rounded_once(activation, dtype, no_reference):
    weight = weights(torch.float8_e4m3fn, 50, 70)
    given = torch.randn(3, 5, 70).to(dtype), torch.randn(50).to(dtype), scales(50, 1)
    upstream = torch.randn(3, 5, 50).to(dtype)

    def both_passes(function, x, bias, scale):
        out = function(*(leaves := [each.requires_grad_() for each in (x, bias, scale)]))
        return out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))

    found = both_passes(lambda x, bias, scale: hw.linear(x, weight, bias, activation, scale=scale), *given)
    wanted = both_passes(
        lambda x, bias, scale: ACTIVATIONS[activation].function(F.linear(x, weight.double() * scale, bias)),
        *(each.detach().double() for each in given),
    )
    # The slopes of sigmoid and tanh come from the rounded output, as PyTorch's do.
    roundings = 2 if activation in ("sigmoid", "tanh") else 1
    for result, exact, like in zip(found, wanted, (upstream, *given), strict=True):
        assert result.dtype is like.dtype
        assert relative_error(result, exact) < roundings * torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("activation", ["none", "tanh", "gelu"])
def test_derivatives_of_every_kind(activation):
    weight = weights(torch.int8, 3, 4)
    leaves = [each.double().requires_grad_() for each in (torch.randn(2, 4), torch.randn(3), scales(3))]

    def layer(x, bias, scale):
        return hw.linear(x, weight, bias, activation, scale=scale)

    assert torch.autograd.gradcheck(layer, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(layer, leaves, check_fwd_over_rev=True)


def test_vmap_and_opcheck():
    x, weight, scale = torch.randn(3, 2, 40).bfloat16(), weights(torch.int8, 3, 5, 40), scales(3, 5)

    def layer(x, weight, scale):
        return hw.linear(x, weight, scale=scale)

    assert_equal(torch.vmap(layer)(x, weight, scale), torch.stack(list(map(layer, x, weight, scale))))
    shared = functools.partial(layer, weight=weight[0], scale=scale[0])
    assert_equal(torch.vmap(shared)(x), shared(x))
    torch.library.opcheck(
        torch.ops.halfwise.scaled_linear, (x.requires_grad_(), weight[0], scale[0], None, "silu")
    )


@pytest.mark.parametrize("backend", ["aot_eager", "halfwise"])
def test_autocast_leaves_weight_and_scale(backend, fresh_compiler):
    x, weight, bias, scale = (
        torch.randn(4, 40),
        weights(torch.float8_e5m2, 9, 40),
        torch.randn(9),
        scales(9, 1),
    )
    wanted = hw.linear(x.bfloat16(), weight, bias.bfloat16(), scale=scale)
    with torch.autocast("cpu", torch.bfloat16):
        for linear in (hw.linear, torch.compile(hw.linear, backend=backend, fullgraph=True)):
            assert_equal(linear(x, weight, bias, scale=scale), wanted)


def test_lora_trains_over_a_frozen_base_and_saves_no_copy(stored):
    weight, scale, x = weights(stored, 32, 64), scales(32), torch.randn(128, 64).bfloat16()
    target = hw.linear(x + x[:, :1] * 0.5, weight, scale=scale)
    down, up = (torch.randn(64, 2) / 8).requires_grad_(), torch.zeros(2, 64, requires_grad=True)
    optimizer, losses, saved = torch.optim.Adam([down, up], 0.02), [], []
    for _ in range(150):
        adapted = x + (x.float() @ down @ up).bfloat16()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each) or each, lambda each: each
        ):
            out = hw.linear(adapted, weight, scale=scale)
        optimizer.zero_grad()
        (loss := F.mse_loss(out.float(), target.float())).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 100
    assert {each.data_ptr() for each in saved} == {weight.data_ptr(), scale.data_ptr()}


def test_empty_layers():
    x, bias = torch.ones(3, 0).half(), torch.ones(2).half()
    assert_equal(hw.linear(x, weights(torch.int8, 2, 0), bias, scale=2.0), bias.expand(3, 2))
    assert hw.linear(x.t(), weights(torch.int8, 2, 3)).shape == (0, 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scale": scales(8)}, ValueError, r"scale is \[8\], but must be one number, or \[6\] or \[6, 1\]"),
        ({"scale": scales(1, 6)}, ValueError, r"scale is \[1, 6\]"),
        ({"scale": scales(6, 2)}, ValueError, r"scale is \[6, 2\]"),
        ({"scale": [1.0]}, TypeError, "scale must be a tensor or a number, but is a list"),
        ({"scale": torch.ones(6).int()}, TypeError, "scale must be half, float32 or float64, but is int32"),
        ({"scale": scales(6).to("meta")}, RuntimeError, "one device"),
        ({"weight": torch.ones(6, 8).byte()}, TypeError, "must be one of int8, float8_e4m3fn, .* is uint8"),
        ({"weight": weights(torch.float8_e4m3fnuz, 6, 8)}, TypeError, "but is float8_e4m3fnuz"),
        ({"weight": torch.ones(6, 8).half(), "scale": 2.0}, TypeError, "with a scale .* but is float16"),
        ({"weight": weights(torch.int8, 8, 6)}, ValueError, r"x is \[4, 8\] and weight is \[8, 6\]"),
        ({"bias": torch.ones(6)}, TypeError, "bias is float32, but x is float16"),
        ({"bias": torch.ones(5).half()}, ValueError, r"bias is \[5\], but weight has 6 rows"),
        ({"activation": "swish"}, ValueError, "unknown activation"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        hw.linear(**{"x": torch.ones(4, 8).half(), "weight": weights(torch.int8, 6, 8)} | change)


def test_an_unfrozen_weight_is_refused_only_in_backward(float8):
    out = hw.linear(torch.ones(4, 8).half(), weights(float8, 6, 8).requires_grad_())
    with pytest.raises(RuntimeError, match="an 8-bit weight can have no gradient"):
        out.sum().backward()
