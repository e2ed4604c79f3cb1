"""`scaled_dot_product_attention` under `enable()`."""

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._backends.cpu import attention
from halfwise._internals.attention import FORWARD
from tests.oracle import UNIT_ROUNDOFF, assert_rounded_once

pytestmark = pytest.mark.usefixtures("own_kernels")

QUERIES, KEYS, WIDTH = 20, 33, 16
OPTIONS = {
    "plain": lambda dtype: {},
    "causal": lambda dtype: {"is_causal": True, "scale": 0.3},
    "boolean": lambda dtype: {"attn_mask": torch.rand(QUERIES, KEYS) < 0.8},
    "padding": lambda dtype: {"attn_mask": torch.rand(3, 1, 1, KEYS) < 0.8},
    "by head": lambda dtype: {"attn_mask": torch.randn(1, 6, QUERIES, KEYS).to(dtype)},
    "float32": lambda dtype: {"attn_mask": torch.randn(3, 6, QUERIES, 1)},
}


def inputs(dtype, key_heads=6, transposed=False):
    sizes = [(6, QUERIES), (key_heads, KEYS), (key_heads, KEYS), (6, QUERIES)]
    if transposed:
        return [torch.randn(3, length, heads, WIDTH).to(dtype).transpose(1, 2) for heads, length in sizes]
    return [torch.randn(3, heads, length, WIDTH).to(dtype) for heads, length in sizes]


def both_passes(query, key, value, upstream, **options):
    leaves = [x.detach().requires_grad_() for x in (query, key, value)]
    output = F.scaled_dot_product_attention(*leaves, enable_gqa=True, **options)
    return output, *torch.autograd.grad(output, leaves, upstream)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("key_heads", "transposed"), [(6, False), (3, True), (1, False)])
@pytest.mark.parametrize("piece", [1, 20_000, 1 << 20])
def test_against_float64_and_stock(dtype, options, key_heads, transposed, piece, monkeypatch):
    monkeypatch.setattr(attention, "_PIECE_ELEMENTS", piece)
    tensors, options = inputs(dtype, key_heads, transposed), OPTIONS[options](dtype)
    wide = {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in options.items()
    }
    exact, stock = both_passes(*(x.double() for x in tensors), **wide), both_passes(*tensors, **options)
    with hw.enable():
        ours = both_passes(*tensors, **options)
    # Each weight is an exponential of a float32 dot product of size below 32; the values are below 5.
    slack = (2 * WIDTH * 32 + KEYS) * UNIT_ROUNDOFF * 5
    assert_rounded_once(ours[0], exact[0], slack)
    for result, theirs, expected in zip(ours, stock, exact, strict=True):
        assert (result.dtype, result.stride()) == (theirs.dtype, theirs.stride())
        assert (result - expected).norm() < (theirs - expected).norm()


def test_a_row_that_is_masked_out_is_as_in_stock(dtype):
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool)
    mask[4] = False
    with hw.enable():
        output, *gradients = both_passes(*inputs(dtype), attn_mask=mask)
    assert not output[:, :, 4].any()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_float32_is_untouched():
    tensors = inputs(torch.float32)
    stock = both_passes(*tensors)
    with hw.enable():
        assert all(map(torch.equal, both_passes(*tensors), stock))


def test_float16_keeps_its_precision_in_a_reduced_mode():
    tensors = inputs(torch.float16)
    exact = both_passes(*(x.double() for x in tensors))[0]
    with hw.enable(), hw.precision.mode("bf32"):
        assert (both_passes(*tensors)[0] - exact).norm() < torch.finfo(torch.float16).eps * exact.norm()


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: FORWARD(q, k, v, 0.5),
        lambda q, k, v: FORWARD(q, k, v[..., :8]),
        lambda q, k, v: FORWARD(q[0], k[0], v[0]),
        lambda q, k, v: FORWARD(q, k, v, attn_mask=torch.ones(3, QUERIES, KEYS)),
        lambda q, k, v: FORWARD(q, k, v, attn_mask=torch.ones(QUERIES, KEYS).double()),
    ],
)
def test_errors_are_pytorchs(call):
    def message():
        with pytest.raises(RuntimeError) as raised:
            call(*inputs(torch.bfloat16)[:3])
        return str(raised.value)

    assert hw.enable()(message)() == message()
