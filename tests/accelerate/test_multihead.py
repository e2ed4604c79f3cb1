"""`nn.MultiheadAttention` keeps no score in half, whichever way it takes."""

import copy

import pytest
import torch
from torch import nn

import halfwise as hw

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("own_kernels")]

PADDING = torch.arange(12) >= torch.tensor([[12], [7]])
MASKS = {
    "none": {},
    "padding": {"key_padding_mask": PADDING},
    "causal": {"attn_mask": torch.ones(12, 12).triu(1).bool()},
    "both": {"key_padding_mask": PADDING, "attn_mask": torch.ones(12, 12).triu(1).bool()},
}


def exact_projections(dtype):
    """Only attention itself can then be off."""
    layer = nn.MultiheadAttention(64, 2, batch_first=True, dtype=dtype)
    with torch.no_grad():
        layer.in_proj_weight.copy_(torch.eye(64).repeat(3, 1))
        layer.out_proj.weight.copy_(torch.eye(64))
    return layer, copy.deepcopy(layer).double()


def assert_near(found, wanted, dtype):
    assert found.dtype is dtype
    assert found.shape == wanted.shape
    assert (found - wanted).abs().max() <= 2 * torch.finfo(dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("weights", ["none", "averaged", "each head's"])
@pytest.mark.parametrize("training", [False, True])
def test_large_scores(training, weights, masks, dtype):
    layer, wide = (each.train(training) for each in exact_projections(dtype))
    settings = MASKS[masks] | {
        "need_weights": weights != "none",
        "average_attn_weights": weights == "averaged",
    }
    for x in (3 + 0.3 * torch.randn(2, 12, 64), 200 * torch.randn(2, 12, 64)):
        x, exact = x.to(dtype), x.to(dtype).double()
        with hw.enable(), torch.set_grad_enabled(training):
            found, wanted = layer(x, x, x, **settings), wide(exact, exact, exact, **settings)
        assert found[0].stride() == wanted[0].stride()
        assert_near(found[0], wanted[0], dtype)
        if weights == "none":
            assert found[1] is None
        else:
            assert_near(found[1], wanted[1], dtype)


@pytest.mark.parametrize("backend", [None, "halfwise"])
def test_gradients_through_the_weights(backend, dtype, fresh_compiler):
    inputs = [(mean + size * torch.randn(2, 12, 64)).to(dtype) for mean, size in ((3, 1), (3, 0.1), (0, 1))]
    layer, wide = exact_projections(dtype)
    given, exact = (
        [x.to(kind, copy=True).requires_grad_() for x in inputs] for kind in (dtype, torch.float64)
    )
    upstream = torch.randn(2, 12, 64).to(dtype)
    with hw.enable():
        run = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
        run(*given)[0].backward(upstream)
    wide(*exact)[0].backward(upstream.double())
    for x, y in zip(given, exact, strict=True):
        assert_near(x.grad, y.grad, dtype)


def test_separate_projections_and_added_keys(dtype):
    layer = nn.MultiheadAttention(16, 2, add_bias_kv=True, add_zero_attn=True, kdim=8, vdim=4, dtype=dtype)
    inputs = [torch.randn(5, width).to(dtype) for width in (16, 8, 4)]
    with hw.enable():
        found = layer(*inputs)
    for ours, wanted in zip(found, layer.double()(*(x.double() for x in inputs)), strict=True):
        assert_near(ours, wanted, dtype)


@pytest.mark.parametrize("average", [False, True])
def test_nested_inputs(average, dtype):
    layer, wide = (each.eval() for each in exact_projections(dtype))
    x = torch.nested.nested_tensor([200 * torch.randn(n, 64) for n in (5, 9)], dtype=dtype)
    with hw.enable(), torch.no_grad():
        found = layer(x, x, x, average_attn_weights=average)
        wanted = wide(*[x.double()] * 3, average_attn_weights=average)
    assert_near(found[0].to_padded_tensor(0), wanted[0].to_padded_tensor(0), dtype)
    assert_near(found[1], wanted[1], dtype)


@pytest.mark.parametrize("padding", [None, PADDING], ids=["dense", "nested"])
def test_an_encoder_in_inference(padding):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 1).half().eval()
    encoder.layers[0].self_attn = exact_projections(torch.float16)[0].eval()
    x = (300 * torch.randn(2, 12, 64)).half()
    with torch.no_grad():
        assert encoder(x, src_key_padding_mask=padding).isnan().any()
        with hw.enable():
            found = encoder(x, src_key_padding_mask=padding)
        assert_near(found, encoder.double()(x.double(), src_key_padding_mask=padding), torch.float16)


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float32])
def test_every_argument_may_be_a_keyword(kind):
    layer, x = exact_projections(kind)[0], torch.randn(5, 64).to(kind)
    given = {"query": x, "key": x, "value": x, "embed_dim_to_check": 64, "num_heads": 2}
    given |= {"in_proj_weight": layer.in_proj_weight, "in_proj_bias": layer.in_proj_bias}
    given |= {"bias_k": None, "bias_v": None, "add_zero_attn": False, "dropout_p": 0.0}
    given |= {"out_proj_weight": layer.out_proj.weight, "out_proj_bias": layer.out_proj.bias}
    with hw.enable():
        assert torch.equal(nn.functional.multi_head_attention_forward(**given)[0], layer(x, x, x)[0])
