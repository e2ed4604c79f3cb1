"""The compile back end folds a weight's cast and scale into its product."""

import copy

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise import _compiler
from halfwise._compiler.sizes import typical
from tests.compiler.harness import compiled, error, guard_buffers
from tests.oracle import assert_same_bits
from tests.quantized.weights import assert_dequantized_product, scales, weights

pytestmark = pytest.mark.usefixtures("fresh_compiler")
OUT, IN = 136, 200


@pytest.fixture
def graphs(monkeypatch):
    """Each lowered graph, with its temporaries beside guard pages."""
    found = []
    guard_buffers(monkeypatch, "end")
    monkeypatch.setattr(_compiler, "_report", found.append)
    return found


def assert_no_wide_copy(graphs, elements):
    for graph in graphs:
        assert not graph.left
        for run in graph.driver.runs:
            for layout in (at.buffer.layout for step in run.steps for at in step.operands if at.buffer):
                assert (
                    layout.dtype.itemsize == 1 or torch.Size(map(typical, layout.shape)).numel() != elements
                )


def steps(graph):
    return sum(len(run.steps) for run in graph.driver.runs)


FORMS = {
    "scale after": (lambda x, w, s, b: (x @ w.t().to(x.dtype)) * s.flatten().to(x.dtype) + b, 1),
    "scale before": (lambda x, w, s, b: F.linear(x, (w.float() * s).to(x.dtype), b), 1),
    "scale first": (lambda x, w, s, b: F.linear(x, (s * w.to(x.dtype)).to(x.dtype), b), 1),
    "divided": (lambda x, w, s, b: F.linear(x, (w.float() / (2 / s) * 2).to(x.dtype), b), 2),
    "hw.linear": (lambda x, w, s, b: hw.linear(x[None], w, b, scale=s)[0], 1),
    "on the left": (lambda x, w, s, b: torch.addmm(b[:, None], (w.float() * s).to(x.dtype), x.t()).t(), 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_product_with_one_rounding(form, stored, graphs):
    function, count = FORMS[form]
    x, weight, bias = torch.randn(3, IN).half() * 50, weights(stored, OUT, IN), torch.randn(OUT).half()
    result = compiled(function)(x, weight, scale := scales(OUT, 1), bias)
    assert_dequantized_product(result, x.double(), (weight.double() * scale).t(), bias)
    assert_no_wide_copy(graphs, OUT * IN)
    assert steps(graphs[0]) == count


@pytest.mark.parametrize("shape", [(), (OUT, 1), (IN,), (2, OUT, 1), (2, 1, 1), (2, 1, IN)], ids=str)
def test_scales_along_any_one_side_of_a_batch(shape, graphs):
    x, weight, scale = torch.randn(2, 3, IN).bfloat16(), weights(torch.int8, 2, OUT, IN), scales(*shape)
    result = compiled(lambda x, w, s: x @ (w * s).bfloat16().mT)(x, weight, scale)
    assert_dequantized_product(result, x.double(), (weight.double() * scale).mT)
    assert_no_wide_copy(graphs, 2 * OUT * IN)


def test_a_module_that_casts_in_forward_at_any_size(float8, graphs):
    weight, bias = weights(float8, OUT, IN), weights(float8, OUT)
    layer = compiled(lambda x: F.linear(x, weight.to(x.dtype), bias.to(x.dtype)), dynamic=True)
    for rows in (2, 15, 70):
        x = torch.randn(rows, IN).bfloat16()
        assert_dequantized_product(layer(x), x.double(), weight.double().t(), bias)
    assert_no_wide_copy(graphs, OUT * IN)


def test_the_int8_operator_and_a_number_for_a_scale(graphs):
    x, weight, scale = torch.randn(3, IN).bfloat16(), weights(torch.int8, OUT, IN), scales(OUT).bfloat16()
    both = compiled(lambda x, w, s: (torch._weight_int8pack_mm(x, w, s), (x @ w.t().bfloat16()) * 0.25))
    for result, factor in zip(both(x, weight, scale), (scale, 0.25), strict=True):
        assert_dequantized_product(result, x.double(), weight.double().t() * factor)
    assert_no_wide_copy(graphs, OUT * IN)


@pytest.mark.parametrize(
    "dequantize",
    [
        lambda w, s: (w.float() - 3) * s[:, :1],
        lambda w, s: (w.view(OUT, 2, -1) * s[..., None]).view(OUT, IN),
        lambda w, s: w * s[:, :1] * s[:1, :1].expand(1, IN).cumsum(1),
        lambda w, s: (w * 3).float(),  # which wraps around
        lambda w, s: s[:, :1] / (w | 1),
    ],
)
def test_what_cannot_be_folded_is_still_right(dequantize):
    x, weight, scale = torch.randn(3, IN).bfloat16(), weights(torch.int8, OUT, IN), scales(OUT, 2)
    result = compiled(lambda x, w, s: x @ dequantize(w, s).bfloat16().t())(x, weight, scale)
    assert error(result, x.double() @ dequantize(weight, scale).bfloat16().double().t()) < 2**-8


def test_a_weight_that_changes_in_the_graph():
    def function(x, w):
        wide = w.bfloat16()
        w.neg_()
        return x @ wide

    x, weight = torch.randn(3, IN).bfloat16().requires_grad_(), weights(torch.int8, IN, OUT)
    before, out = weight.double(), compiled(function)(x, weight)
    assert_dequantized_product(out, x.detach().double(), before)
    out.sum().backward()
    assert_dequantized_product(x.grad, torch.ones(3, OUT).double(), before.t())


def test_a_scale_that_changes_in_the_graph_and_a_weight_from_inference_mode():
    def function(x, w, s):
        y = x @ (w.bfloat16() * s)
        s.mul_(2)
        return y

    weight = weights(torch.int8, IN, OUT)
    with torch.inference_mode():
        frozen = weight.clone()
    for run, w in ((function, weight), (lambda x, w, s: x @ w.bfloat16(), frozen)):
        x = torch.randn(3, IN).bfloat16().requires_grad_()
        compiled(run)(x, w, torch.ones(OUT).bfloat16()).sum().backward()
        assert_dequantized_product(x.grad, torch.ones(3, OUT).double(), weight.double().t())


@pytest.mark.parametrize("form", ["scale after", "scale before", "hw.linear"])
def test_training_saves_no_wide_copy(form, graphs):
    x, weight = torch.randn(5, IN).bfloat16().requires_grad_(), weights(torch.float8_e4m3fn, OUT, IN)
    scale, upstream = scales(OUT, 1).log2().round().exp2(), torch.randn(5, OUT).bfloat16()
    compiled(FORMS[form][0])(x, weight, scale, torch.zeros(OUT).bfloat16()).backward(upstream)
    assert_dequantized_product(x.grad, upstream.double(), weight.double() * scale)
    assert len(graphs) == 2
    assert_no_wide_copy(graphs, OUT * IN)


def test_float8_in_a_chain(float8, graphs):
    def function(x):
        narrow = (x * 4).to(float8)
        return narrow, narrow.bfloat16() * 2, torch.cat([narrow, narrow.t()])

    x = (torch.randn(37, 37) * 10.0 ** torch.randint(-7, 6, (37, 37))).bfloat16()
    for found, wanted in zip(compiled(function)(x), function(x), strict=True):
        assert found.dtype is wanted.dtype
        assert_same_bits(found.float(), wanted.float())
    assert not graphs[0].left


@pytest.mark.parametrize("name", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_a_model_that_torchao_has_quantized(name, graphs):
    ao, transformers = pytest.importorskip("torchao.quantization"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 176, "vocab_size": 176, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    exact, tokens = copy.deepcopy(model).double(), torch.randint(176, (1, 7))
    ao.quantize_(model, getattr(ao, name)(set_inductor_config=False))
    for layer, twin in zip(model.modules(), exact.modules(), strict=True):
        if isinstance(layer, torch.nn.Linear):
            twin.weight.data = layer.weight.qdata.double() * layer.weight.scale
    embedded = model.model.embed_tokens(tokens).detach()
    with torch.no_grad():
        wanted, stock = exact(tokens).logits, model(tokens).logits
        with hw.enable():
            assert error(model(tokens).logits, wanted) < 1.1 * error(stock, wanted)
        assert error(compiled(model)(inputs_embeds=embedded).logits, wanted) < error(stock, wanted)
    assert_no_wide_copy(graphs, 64 * 176)
