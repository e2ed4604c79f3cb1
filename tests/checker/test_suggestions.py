"""Suggestions are applied here as a user would apply them, and judged against float64."""

import copy

import pytest
import torch
from torch import nn

import halfwise as hw
from halfwise._checker.suggesting.search import general
from tests.checker.models import Stream, scaling
from tests.keep_fp32.models import attributes
from tests.oracle import assert_equal, relative_error


class Squares(nn.Module):
    """Its own code overflows, on the input or on a submodule's result."""

    def __init__(self, of_input):
        super().__init__()
        self.of_input, self.first, self.second = of_input, scaling(1), scaling(1)

    def forward(self, x):
        y = self.second(self.first(x))
        return y / (x if self.of_input else y).pow(2).mean().sqrt()


def check(model, x, modes="float16", **options):
    return hw.check(model, x, modes=modes, **{"backward": False, **options})


def test_one_general_pattern_cures_every_layer():
    model, x = Stream(), torch.randn(4, 8)
    true = copy.deepcopy(model).double()(x.double())
    report = check(model, x)
    (suggestion,) = report.suggestions
    assert (suggestion.patterns, suggestion.modules, suggestion.passes) == (("*.down",), 4, True)
    assert "hw.keep_fp32(model, ['*.down'])" in str(report)
    assert "512 bytes more" in str(report)

    assert not model.half()(x.half()).isfinite().all()
    before = sum(each.nbytes for each in model.parameters())
    hw.keep_fp32(model, suggestion.patterns)
    assert sum(each.nbytes for each in model.parameters()) - before == suggestion.extra_bytes
    assert relative_error(model(x.half()), true) < 2**-9
    check(model, x.half(), "as-is").raise_if_failed()


@pytest.mark.parametrize("mode", ["float16", "as-is", "autocast-float16"])
def test_the_search_leaves_the_model_as_it_was(mode):
    model, x = Stream(), torch.randn(4, 8)
    if mode == "as-is":
        model, x = model.half(), x.half()
    hw.keep_fp32(model, "norm")
    members, as_text = [dict(vars(module)) for module in model.modules()], attributes(model)
    tensors = [(each, each.data_ptr(), each.clone()) for each in model.parameters()]
    result = model(x)
    assert check(model, x, mode).suggestions[0].passes
    assert [vars(module) for module in model.modules()] == members
    assert attributes(model) == as_text
    for parameter, (same, address, values) in zip(model.parameters(), tensors, strict=True):
        assert parameter is same
        assert (parameter.data_ptr(), parameter.dtype, parameter.grad) == (address, values.dtype, None)
        assert torch.equal(parameter, values)
    assert_equal(model(x), result, equal_nan=True)


def test_autocast_costs_no_memory_and_its_modes_share_a_suggestion():
    report = check(Stream(), torch.randn(4, 8), ["autocast-float16", "cuda-autocast-float16", "bfloat16"])
    (suggestion,) = report.suggestions
    assert suggestion.modes == ("autocast-float16", "cuda-autocast-float16")
    assert (suggestion.passes, suggestion.extra_bytes) == (True, 0)


def test_every_input_counts():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.idle = scaling(1000), scaling(1000), scaling(1)

        def forward(self, a, b):
            return self.left(a), self.right(b), self.idle(a)

    small, large = torch.ones(2, 8), torch.full((2, 8), 100.0)
    report = hw.check(
        Branches(), inputs=[(large, small), (small, 2 * large)], modes="float16", backward=False
    )
    assert {(site.module, site.largest) for site in report.out_of_range} == {("left", 1e5), ("right", 2e5)}
    assert report.suggestions[0].patterns == ("left", "right")
    assert all(f"    in {name}" in str(report) for name in ("left", "right"))


def test_the_module_that_feeds_a_parents_own_code():
    (suggestion,) = check(Squares(of_input=False), 300 + torch.randn(4, 8)).suggestions
    assert (suggestion.patterns, suggestion.passes) == (("second",), True)


def test_an_overflow_in_backward():
    model = nn.Sequential(scaling(1), nn.Tanh(), scaling(2**-10))
    model[0].weight.data *= 1e-3
    options = {"loss_fn": lambda y: y.float().sum(), "loss_scale": 2**14, "backward": True}
    report = check(model, torch.full((16, 8), 500.0), **options)
    assert {(each.kind, each.phase) for each in report.errors} == {("overflow", "backward")}
    (suggestion,) = report.suggestions
    assert suggestion.passes
    hw.keep_fp32(model, suggestion.patterns)
    check(model.half(), torch.full((16, 8), 500.0).half(), "as-is", **options).raise_if_failed()


def test_a_model_that_a_function_calls():
    model = Stream()
    (suggestion,) = check(lambda x: model(x).sum(0), torch.randn(4, 8)).suggestions
    assert (suggestion.model, suggestion.patterns, suggestion.passes) == ("Stream", ("*.down",), True)


@pytest.mark.parametrize(
    ("target", "value", "reason"),
    [
        (Squares(of_input=True), 300, "even with every module of the target in float32"),
        (nn.Sequential(nn.LayerNorm(8)), 1e5, "even with every module of the target in float32"),
        (scaling(1000), 300, "there is no submodule"),
        (lambda x: x * x, 300, "the target runs no module"),
    ],
    ids=["own code", "the input itself", "a lone layer", "a function"],
)
def test_it_says_when_no_choice_helps(target, value, reason):
    report = check(target, value * (1 + torch.rand(4, 8)))
    (suggestion,) = report.suggestions
    assert (suggestion.patterns, suggestion.passes) == ((), False)
    assert reason in suggestion.remaining[0]
    assert "No choice of modules helps" in str(report)
    assert "No choice of modules helps" in report.to_html()


def test_it_claims_no_pass_while_another_error_remains():
    class Cancels(Stream):
        def forward(self, x):
            return super().forward(x), (x + 500) - 500

    report = check(Cancels(), torch.randn(4, 8))
    (suggestion,) = report.suggestions
    assert (suggestion.patterns, suggestion.passes) == (("*.down",), False)
    assert suggestion.remaining[0].startswith("precision in aten.sub")
    assert "still fails" in " ".join(str(report).split())
    accepted = {"kind": "precision", "mode": "float16"}
    assert check(Cancels(), torch.randn(4, 8), ignore=accepted).suggestions[0].passes


def test_the_re_check_takes_the_optimizers_step_too():
    model = nn.Sequential(scaling(1000), nn.LayerNorm(8), nn.Linear(8, 64))
    options = {"backward": True, "optimizer": lambda parameters: torch.optim.SGD(parameters, lr=1e-7)}
    (suggestion,) = check(model, 100 * torch.randn(4, 8), **options).suggestions
    assert (suggestion.patterns, suggestion.passes) == (("0",), False)
    assert suggestion.remaining[0].startswith("lost-update")


@pytest.mark.parametrize("options", [{"suggest": False}, {"ignore": "overflow"}, {"modes": "bfloat16"}])
def test_no_search(options):
    assert check(Stream(), torch.randn(4, 8), **options).suggestions == []


def test_patterns_match_only_their_own_kind():
    mixed = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1))
    twice = nn.ModuleDict({"a": Stream(), "b": Stream(), "m": mixed, "odd[0]*": nn.ReLU()})
    modules = dict(twice.named_modules())
    assert general("a.blocks.1.down", modules) == "a.*.down"
    assert general("m.2", modules) == "m.2"
    assert hw.keep_fp32(twice, general("odd[0]*", modules)).names == ("odd[0]*",)


def test_flan_t5():
    transformers = pytest.importorskip("transformers")
    name = "google/flan-t5-small"
    model = transformers.T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = {
        **tokenizer("Translate English to German: The house is wonderful.", return_tensors="pt"),
        "decoder_input_ids": torch.tensor([[0, 644, 4598, 229]]),
        "use_cache": False,
    }
    with torch.no_grad():
        true = model(**inputs).logits.double()
    report = hw.check(model, kwargs=inputs, modes="float16", backward=False)
    assert report.outcomes["float16"]["forward"].error > 0.02
    products = {site.module for site in report.out_of_range if site.op == "aten.mm"}
    assert products == {f"encoder.block.{at}.layer.1.DenseReluDense.wo" for at in (6, 7)}
    (suggestion,) = report.suggestions
    assert (suggestion.patterns, suggestion.extra_bytes) == (("encoder.*.wo",), 8 * 2**20)
    assert suggestion.passes

    hw.keep_fp32(model, suggestion.patterns)
    hw.check(model.half(), kwargs=inputs, modes="as-is", backward=False).raise_if_failed()
    assert relative_error(model(**inputs).logits, true) < 4 * 2**-11
