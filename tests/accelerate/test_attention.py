"""`scaled_dot_product_attention` under `enable()`."""

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._backends.cpu.attention import few_queries, widened
from halfwise._internals.attention import FORWARD
from tests.guarded import guarded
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
    monkeypatch.setattr(widened, "_PIECE_ELEMENTS", piece)
    monkeypatch.setattr(widened, "_MIN_BAND", 7)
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


def exact_attention(query, key, value, mask):
    """The output and the log-sum-exp, by the definition."""
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.double() @ key.mT * query.shape[-1] ** -0.5 + (0 if mask is None else mask)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


@pytest.mark.parametrize(
    ("heads", "key_heads", "queries", "masked"),
    [(6, 2, 1, None), (2, 2, 1, "half"), (6, 1, 4, "float32"), (2, 1, 7, None)],
)
def test_a_few_queries(isa, dtype, heads, key_heads, queries, masked, monkeypatch):
    served, forward = [], few_queries.forward
    monkeypatch.setattr(few_queries, "forward", lambda *given: served.append(0) or forward(*given))
    sizes = [(1, 8), (2, 64), (13, 5), (255, 16), (256, 33), (257, 64), (1030, 80)]
    for keys, width in sizes:
        query = torch.randn(2, queries, heads, width).to(dtype).transpose(1, 2)
        key, value = torch.randn(2, 2, key_heads, keys + 3, width).to(dtype)[..., :keys, :]
        mask = None
        if masked:  # with a whole first block unseen, and a peak that rises
            mask = (
                torch.linspace(-3, 3, keys)
                .repeat(2, 1, queries, 1)
                .to(dtype if masked == "half" else torch.float32)
            )
            mask[0, ..., : keys // 2] = -torch.inf
        exact, exact_logsumexp = exact_attention(query, key, value, mask)
        for side in ("start", "end"):
            tensors = [x if x is None else guarded(x, side) for x in (query, key, value, mask)]
            with hw.enable():
                output, logsumexp = FORWARD(*tensors[:3], attn_mask=tensors[3])
            # A score's error is a weight's relative one. Its terms add up to under 16; values are under 5.
            error = ((width + 4) * 16 + keys) * UNIT_ROUNDOFF
            assert_rounded_once(output, exact, 2 * error * 5)
            assert_rounded_once(logsumexp, exact_logsumexp, error)
        stock = FORWARD(query, key, value, attn_mask=mask)
        assert [output.stride(), logsumexp.stride()] == [x.stride() for x in stock]
    assert len(served) == 2 * len(sizes)


def test_a_few_queries_that_are_blind_or_see_nan(dtype):
    query, key, value, upstream = inputs(dtype)
    mask = torch.ones(3, KEYS, dtype=torch.bool)
    mask[1], key[0, 0, 5, 0], query[1, 2, 2, 3] = False, torch.nan, torch.inf
    exact = F.scaled_dot_product_attention(query[:, :, :3].double(), key.double(), value.double(), mask)
    with hw.enable():
        output, *gradients = both_passes(query[:, :, :3], key, value, upstream[:, :, :3], attn_mask=mask)
    assert torch.equal(output.isnan(), exact.isnan())
    assert not output[2, :, 1].any()
    assert all(gradient[2].isfinite().all() for gradient in gradients)


def test_a_row_that_is_masked_out_is_as_in_stock(dtype):
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool)
    mask[4] = False
    with hw.enable():
        output, *gradients = both_passes(*inputs(dtype), attn_mask=mask)
    assert not output[:, :, 4].any()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_large_mask_is_never_widened_whole(monkeypatch):
    largest, widen = [], torch.Tensor.float
    monkeypatch.setattr(torch.Tensor, "float", lambda x: largest.append(x.numel()) or widen(x))
    tensors = torch.randn(4, 1, 1, 2048, 8).bfloat16()
    with hw.enable():
        both_passes(*tensors, attn_mask=torch.ones(2048, 2048, dtype=torch.bool).tril())
    assert max(largest) == widened._PIECE_ELEMENTS < 2048 * 2048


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
