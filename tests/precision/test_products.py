"""Emulated bf32 and tf32, against float64 products of operands that were rounded beforehand."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import halfwise as hw
from halfwise.precision import mode
from halfwise.testing import assert_within_ulps
from tests.gradients import with_gradients
from tests.precision.oracle import product_of, rounded


@pytest.fixture(params=["bf32", "tf32"])
def name(request):
    return request.param


@torch.library.custom_op("halfwise_tests::hidden_product", mutates_args=())
def hidden_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def linear_on_zeros(function, *shape):
    return lambda a, b: function(a.new_zeros(shape), a, b)


DIFFERENTIABLE = {
    "@": (lambda a, b: a @ b, (20, 24), (24, 28)),
    "@ transposed": (lambda a, b: a.mT @ b.mT, (24, 20), (28, 24)),
    "@ folded": (torch.matmul, (2, 3, 4), (4, 5)),
    "@ batched": (torch.matmul, (2, 2, 3, 4), (2, 2, 4, 5)),
    "linear": (F.linear, (2, 3, 8), (5, 8)),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), (2, 3, 8), (2, 5, 8)),
    "tensordot": (torch.tensordot, (3, 4, 5), (4, 5, 6)),
    "bmm": (torch.bmm, (2, 3, 8), (2, 8, 5)),
    "vmap": (torch.vmap(torch.mm), (2, 3, 8), (2, 8, 5)),
    "addmm": (linear_on_zeros(torch.addmm, 5), (3, 8), (8, 5)),
    "baddbmm": (linear_on_zeros(torch.baddbmm, 5), (2, 3, 8), (2, 8, 5)),
    "addbmm": (linear_on_zeros(torch.addbmm, 5), (2, 3, 8), (2, 8, 5)),
    "addmm_": (linear_on_zeros(torch.Tensor.addmm_, 3, 5), (3, 8), (8, 5)),
    "conv1d": (F.conv1d, (2, 3, 9), (4, 3, 2)),
    "conv2d": (lambda a, b: F.conv2d(a, b, stride=2, padding=1), (2, 3, 6, 6), (4, 3, 3, 3)),
    "conv2d grouped": (lambda a, b: F.conv2d(a, b, groups=4, padding="same"), (1, 4, 5, 5), (4, 1, 3, 3)),
    "conv3d": (F.conv3d, (1, 2, 4, 4, 4), (3, 2, 2, 2, 2)),
    "conv_transpose2d": (F.conv_transpose2d, (2, 3, 4, 4), (3, 2, 2, 2)),
    "hw.matmul": (hw.matmul, (2, 3, 8), (8, 5)),
    "hw.linear": (hw.linear, (2, 3, 8), (5, 8)),
}
# PyTorch writes these ones' gradients as elementwise products, or has none.
FORWARD_ONLY = {
    "mv": (torch.matmul, (3, 8), (8,)),
    "dot": (torch.matmul, (8,), (8,)),
    "addmv": (linear_on_zeros(torch.addmv, 3), (3, 8), (8,)),
    "mm out": (lambda a, b: torch.mm(a, b, out=a.new_empty(0)), (3, 8), (8, 5)),
    "bmm out": (lambda a, b: torch.bmm(a, b, out=a.new_empty(0)), (2, 3, 8), (2, 8, 5)),
    "expanded": (lambda a, b: torch.bmm(a, b.expand(2, 8, 5)), (2, 3, 8), (8, 5)),
    "custom operator": (hidden_product, (3, 8), (8, 5)),
    "inference_mode": (torch.inference_mode()(torch.matmul), (3, 8), (8, 5)),
    "dispatch mode": (lambda a, b: counted(torch.mm, a, b), (3, 8), (8, 5)),
    "another thread": (lambda a, b: in_thread(torch.mm, a, b), (3, 8), (8, 5)),
}


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def counted(function, *arguments):
    with FlopCounterMode(display=False):
        return function(*arguments)


def passes(function, operands, grad):
    return [function(*operands)] if grad is None else with_gradients(function, operands, grad)


def assert_rounded_product(results, name, function, operands, grad=None):
    exact, exact_grad = [rounded(x, name) for x in operands], None if grad is None else rounded(grad, name)
    expected = passes(function, exact, exact_grad)
    sizes = passes(function, [x.abs() for x in exact], None if grad is None else exact_grad.abs())
    ones = [torch.ones_like(x) for x in exact]
    depths = passes(function, ones, None if grad is None else torch.ones_like(exact_grad))
    for result, reference, size, depth in zip(results, expected, sizes, depths, strict=True):
        assert result.dtype is torch.float32
        assert_within_ulps(result, reference, 0.5, atol=depth * 2**-24 * size)


@pytest.mark.parametrize("enabled", [hw.disable, hw.enable])
@pytest.mark.parametrize("route", DIFFERENTIABLE | FORWARD_ONLY)
def test_every_route_multiplies_rounded_operands(route, name, enabled):
    function, *shapes = (DIFFERENTIABLE | FORWARD_ONLY)[route]
    operands = [torch.randn(shape) for shape in shapes]
    grad = torch.randn_like(function(*operands)) if route in DIFFERENTIABLE else None
    with enabled(), mode(name, emulate=True):
        results = passes(function, operands, grad)
    assert_rounded_product(results, name, function, operands, grad)
    with pytest.raises(AssertionError, match="out of bounds"):
        assert_rounded_product(passes(function, operands, grad), name, function, operands, grad)


@pytest.mark.parametrize(
    ("function", "shapes"), [(F.linear, [(1, 4), (3, 4)]), (F.conv1d, [(1, 4, 1), (3, 4, 1)])]
)
def test_a_bias_and_its_gradient_keep_their_bits(name, function, shapes):
    bias, grad = torch.randn(3, requires_grad=True), torch.randn(3)
    with mode(name, emulate=True):
        output = function(*map(torch.zeros, shapes), bias).flatten()
        output.backward(grad)
    assert torch.equal(output, bias)
    assert torch.equal(bias.grad, grad)


@pytest.mark.parametrize("kind", [torch.float64, torch.float16, torch.int64])
def test_other_dtypes_are_left_alone(kind):
    a = (torch.randn(8, 8) * 20).to(kind)
    expected = a @ a
    with mode("bf32", emulate=True):
        assert torch.equal(a @ a, expected)


def test_sparse_and_meta_tensors_and_errors_are_left_to_pytorch():
    a = torch.randn(4, 4)
    with mode("tf32", emulate=True):
        assert torch.equal(torch.eye(4).to_sparse() @ a, a)
        assert (a.to("meta") @ a.to("meta")).shape == (4, 4)
        with pytest.raises(RuntimeError, match=r"cannot be multiplied \(4x4 and 3x4\)"):
            a @ a[:3]


def test_a_mode_and_the_switch_share_an_operator(own_kernels):
    a = torch.tensor([[1 + 2**-12]])
    with mode("bf32", emulate=True):
        with hw.enable():
            assert a @ a == 1
        assert a @ a == 1
    x = torch.randn(20, 300).bfloat16()
    with hw.enable(), mode("bf32", emulate=True):
        assert torch.equal(x @ x.T, hw.matmul(x, x.T))


def test_the_default_rounds_on_any_machine(name):
    with mode(name):
        assert product_of(1 + 2**-12) == 1
    assert product_of(1 + 2**-12) == 1 + 2**-12


def test_emulated_says_whether_the_flags_alone_would_do(name):
    with mode(name, emulate=False) as real:
        ignored = product_of(1 + 2**-12) != 1
    assert not real.emulated
    assert mode(name, emulate=True).emulated
    assert mode(name).emulated or not ignored


def test_the_innermost_mode_decides():
    value = 1 + 2**-9 + 2**-20
    with mode("bf32", emulate=True):
        with mode("tf32", emulate=True):
            with mode("ieee"):
                assert product_of(value) == value
            assert product_of(value) == 1 + 2**-9
        assert product_of(value) == 1


def test_code_that_guards_a_product_with_flags_keeps_its_bits():
    value = 1 + 2**-12
    with mode("bf32", emulate=True):
        torch.set_float32_matmul_precision("highest")
        assert product_of(value) == value
    with mode("tf32", emulate=True):
        torch.backends.cuda.matmul.allow_tf32 = False
        assert product_of(value) == value


# Where products follow each other, a float32 error may tip a later operand's rounding the other way.
# That is rare, so most elements agree to float32's precision; without the emulation almost none does.
def agrees(result, reference):
    close = (result.double() - reference).abs() <= 2**-20 * reference.abs().max()
    return close.double().mean() > 0.9 and torch.allclose(result.double(), reference, 2**-6, 2**-6)


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, name):
        ctx.a, ctx.b, ctx.format = rounded(a, name), rounded(b, name), name
        return ctx.a @ ctx.b

    @staticmethod
    def backward(ctx, grad):
        grad = rounded(grad, ctx.format)
        return grad @ ctx.b.mT, ctx.a.mT @ grad, None


def assert_emulates(name, function, oracle, operands):
    grad = torch.randn_like(function(*operands))
    expected = passes(oracle, [x.double() for x in operands], grad.double())
    plain = passes(function, operands, grad)
    with mode(name, emulate=True):
        results = passes(function, operands, grad)
    for result, unrounded, reference in zip(results, plain, expected, strict=True):
        assert agrees(result, reference)
        assert result.stride() == unrounded.stride()
    assert not agrees(plain[0], expected[0])
    assert not agrees(plain[1], expected[1])


@pytest.mark.parametrize("variant", ["plain", "causal", "mask", "scale", "grouped"])
def test_attention(name, variant):
    heads = 2 if variant == "grouped" else 4
    operands = [
        torch.randn(2, 6, 4, 8).transpose(1, 2),
        torch.randn(2, heads, 7, 8),
        torch.randn(2, heads, 7, 8),
    ]
    seen = torch.ones(6, 7, dtype=torch.bool)
    if variant == "causal":
        seen = seen.tril()
    if variant == "mask":
        seen = torch.rand(2, 1, 6, 7) < 0.7
        seen[:, :, 2] = False
    options = {
        "causal": {"is_causal": True},
        "mask": {"attn_mask": seen},
        "scale": {"scale": 0.25},
        "grouped": {"enable_gqa": True},
    }.get(variant, {})

    def oracle(query, key, value):
        key, value = (x.repeat_interleave(4 // heads, 1) for x in (key, value))
        scores = RoundedProduct.apply(query, key.mT, name) * options.get("scale", 1 / math.sqrt(8))
        return RoundedProduct.apply(scores.masked_fill(~seen, -1e30).softmax(-1) * seen, value, name)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert_emulates(name, lambda *x: F.scaled_dot_product_attention(*x, **options), oracle, operands)


@pytest.mark.parametrize("biased", [True, False])
def test_bidirectional_lstm(name, biased):
    shapes = [(20, 4), (20, 5), *[(20,)] * (2 * biased)]
    operands = [torch.randn(shape) / 2 for shape in [(3, 6, 4), (2, 3, 5), (2, 3, 5), *shapes, *shapes]]

    def layer(x, hidden, cell, *weights):
        output, *last = torch.lstm(x, (hidden, cell), weights, biased, 1, 0.0, True, True, True)
        return torch.cat([part.flatten() for part in (output, *last)])

    def direction(x, times, hidden, cell, input_weight, hidden_weight, *biases):
        outputs = {}
        for time in times:
            sums = RoundedProduct.apply(x[:, time], input_weight.T, name) + sum(biases)
            i, f, g, o = (sums + RoundedProduct.apply(hidden, hidden_weight.T, name)).chunk(4, 1)
            cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
            outputs[time] = hidden = o.sigmoid() * cell.tanh()
        return torch.stack([outputs[time] for time in range(6)], 1), hidden, cell

    def oracle(x, hidden, cell, *weights):
        ahead = direction(x, range(6), hidden[0], cell[0], *weights[: len(shapes)])
        back = direction(x, range(5, -1, -1), hidden[1], cell[1], *weights[len(shapes) :])
        parts = torch.cat([ahead[0], back[0]], -1), ahead[1], back[1], ahead[2], back[2]
        return torch.cat([part.flatten() for part in parts])

    assert_emulates(name, layer, oracle, operands)


def test_the_fused_inference_path_of_multihead_attention(name):
    layer = torch.nn.MultiheadAttention(16, 1, batch_first=True).eval()
    x = torch.randn(2, 5, 16)

    def product(a, b):
        return rounded(a, name) @ rounded(b, name)

    query, key, value = product(x, layer.in_proj_weight.T).chunk(3, -1)
    expected = product(product((product(query, key.mT) / 4).softmax(-1), value), layer.out_proj.weight.T)
    with torch.no_grad():
        assert not agrees(layer(x, x, x)[0], expected)
        with mode(name, emulate=True):
            assert agrees(layer(x, x, x)[0], expected)
