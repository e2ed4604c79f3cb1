"""What a report says to do next. Each cure is applied here as a user would apply it."""

import functools

import pytest
import torch
from torch import nn

import halfwise as hw
from halfwise._checker.running import memory
from tests.checker.faulty import FAULTS, Product, double_raw


def errors(name, **options):
    fault = FAULTS[name]
    return hw.check(*fault.build(), modes=fault.mode, **fault.options | options).errors


def test_enable_is_named_and_only_training_is_affected():
    report = hw.check(*FAULTS["layer_norm_over_many_rows"].build(), modes="bfloat16")
    assert "fix: on a CPU, call hw.enable(); a re-check shows that this cures it" in str(report)
    for shown in (str(report), report.to_html()):
        assert "The errors affect only training" in shown
    assert hw.Report.from_json(report.to_json()).errors[0].cures == report.errors[0].cures
    assert not hw.is_enabled()
    with hw.enable():
        assert not errors("layer_norm_over_many_rows")


def test_a_cure_that_does_not_work_is_not_named():
    report = hw.check(*FAULTS["rms_norm_returns_zero"].build(), modes="float16")
    assert [each.cures for each in report.errors] == [()]
    assert "only training" not in str(report)
    assert not errors("no_half_kernel", suggest=False)[0].cures


def test_a_half_default():
    (finding,) = errors("a_new_tensor_has_the_default_dtype")
    assert "torch.set_default_dtype" in finding.cures[0]
    assert not errors("a_new_tensor_has_the_default_dtype", half_default=True)
    assert not errors("pinned_operand")[0].cures
    assert torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("no_half_kernel", "use hw.special.bessel_j0"),
        ("backward_mixes_dtypes", "decorate Product with hw.amp.autocast_function"),
        ("a_weight_changes_inside_the_block", "give torch.autocast cache_enabled=False"),
        ("a_cached_weight_is_used_at_every_step", "give torch.autocast cache_enabled=False"),
    ],
)
def test_cures(name, cure):
    methods = dict(vars(Product))
    assert cure in errors(name)[0].cures
    assert dict(vars(Product)) == methods
    assert torch.is_autocast_cache_enabled()


class WithSetup(torch.autograd.Function):
    forward = staticmethod(lambda x, weight: x @ weight)
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(Product.backward)


def test_a_function_with_setup_context():
    report = hw.check(lambda x: WithSetup.apply(x, x + 1), torch.randn(8, 8), modes="autocast-float16")
    assert report.errors[0].cures == ("decorate WithSetup with hw.amp.autocast_function",)


def test_an_operator_that_needs_an_autocast_rule():
    report = hw.check(
        lambda x: double_raw(x @ x), torch.randn(8, 8), modes="autocast-bfloat16", backward=False
    )
    assert report.errors[0].cures == (
        "call hw.amp.register_autocast('checker_tests::double_raw', torch.float32)",
    )


def test_lost_updates():
    adamw, modes = functools.partial(torch.optim.AdamW, lr=2e-5), ["bfloat16", "float16"]
    report = hw.check(nn.Embedding(64, 32), torch.arange(8), modes=modes, optimizer=adamw)
    assert {each.mode: each.cures for each in report.errors} == {
        "bfloat16": ("use hw.optim.AdamW", "on a CPU, call hw.enable()"),
        "float16": ("use hw.optim.AdamW",),
    }


def test_every_unsupported_call_is_listed():
    def target(x):
        spectrum = torch.fft.rfft(x).abs()
        return torch.special.bessel_j0(spectrum.quantile(0.5, dim=1))

    report = hw.check(target, torch.randn(4, 16), modes="bfloat16")
    assert [each.op.rpartition(".")[2] for each in report.errors] == ["rfft", "quantile", "special_bessel_j0"]
    assert report.outcomes["bfloat16"]["forward"].error is None
    assert all("hw.enable()" in each.cures[0] for each in report.errors)


def test_a_detour_writes_its_out_argument():
    def target(x):
        torch.quantile(x, 0.5, out=(median := x.new_zeros(())))
        return 1 / median

    report = hw.check(target, torch.rand(9) + 1, modes="bfloat16", backward=False)
    assert [each.kind for each in report.findings] == ["unsupported"]


LOGITS = torch.cat([torch.tensor([7.0, 8, 9, 10]), torch.linspace(-5, 2, 20)])
RANKINGS = {
    "widened": lambda x: x.sigmoid().float().argmax(),
    "scaled": lambda x: (5 * x.sigmoid()).argmax(),
    "two classes": lambda x: torch.stack([0 * x, x], 1).softmax(-1)[:, 1].argmax(),
    "by hand": lambda x: (1 / (1 + (-x).exp())).argmax(),
    "masked": lambda x: x.sigmoid().masked_fill(torch.arange(24) == 23, -torch.inf).topk(3).indices,
    "one row": lambda x: torch.stack([x, *[x.sin()] * 63]).sigmoid().argmax(1),
}


@pytest.mark.parametrize("name", RANKINGS)
def test_saturated_scores_are_misranked_with_or_without_enable(name):
    assert not torch.equal(RANKINGS[name](LOGITS.bfloat16()), RANKINGS[name](LOGITS))
    (finding,) = hw.check(RANKINGS[name], LOGITS, modes="bfloat16").errors
    assert finding.op in ("aten.sigmoid", "aten._softmax", "aten.reciprocal")
    assert not finding.cures


class Forgetful(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.linear, self.tensors, self.layers, self.use = (
            nn.Linear(8, 8),
            [torch.randn(8)],
            [nn.Linear(8, 8)],
            use,
        )

    def forward(self, x):
        return self.linear(self.use(self, x))


@pytest.mark.parametrize(
    "use",
    [lambda self, x: x + self.tensors[0], lambda self, x: self.layers[0](x), lambda _, x: x + LOGITS[:8]],
)
def test_what_half_does_not_reach_stays_float32(use):
    model, x = Forgetful(use), torch.randn(4, 8)
    for target in (model, lambda x: model(x)):
        assert [each.kind for each in hw.check(target, x, modes="float16").errors] == ["dtype-mismatch"]
    with pytest.raises(RuntimeError, match="same dtype"):
        model.half()(x.half())


def test_a_captured_tensor_that_is_passed_to_a_module_is_cast():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    assert hw.check(lambda: layer(input=x), modes="float16").ok


def test_one_cause_on_several_lines_is_printed_once():
    def target(x):
        first = x * x
        second = x * 1000
        return first, second

    report = hw.check(target, torch.full((4,), 300.0), modes="float16", backward=False)
    assert (len(report.errors), len(report.causes), str(report).count("fix:")) == (2, 1, 1)
    for shown in (str(report), report.to_html()):
        assert "first = x * x" in shown
        assert "second = x * 1000" in shown


def test_a_float8_operand_is_named():
    weight = torch.randn(8, 8).to(torch.float8_e4m3fn)
    text = str(hw.check(lambda x: x @ weight, torch.randn(4, 8)))
    assert "loat8_e4m3fn operand" in text
    assert "precision is not the cause" not in text


def wrong_in_half(graph, inputs):
    return lambda x: [each + 3 * (x.itemsize == 2) for each in graph(x)]


def test_compiled_code_is_run_compiled_in_every_mode(fresh_compiler):
    faulty, x = torch.compile(lambda x: x.sin(), backend=wrong_in_half), torch.randn(64)
    report = hw.check(
        lambda x: faulty(x) * 2, inputs=[x[:n] for n in (9, 64)], modes=["as-is", "bfloat16", "float16"]
    )
    assert [(each.mode, each.op) for each in report.errors] == [
        (x, "torch.compile") for x in ("bfloat16", "float16")
    ]
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    model.compile(backend="aot_eager")
    hw.check(model, torch.randn(16, 8), modes=["bfloat16", "cuda-autocast-float16"]).raise_if_failed()


def test_a_fault_that_inductor_brings(fresh_compiler):
    def share_of_ties(x):
        scaled = x * 0.3
        return 1 / (scaled == (x.amax(1, keepdim=True) * 0.3).sort().values).sum(1).to(x.dtype)

    x = torch.rand(4, 1) + 1
    assert hw.check(share_of_ties, x, modes="bfloat16", backward=False).ok
    (finding,) = hw.check(torch.compile(share_of_ties), x, modes="bfloat16", backward=False).errors
    assert (finding.kind, finding.op) == ("nan", "torch.compile")
    if torch.__version__ < "2.11":  # whose Inductor raises with that option
        assert not finding.cures
    else:
        assert "emulate_precision_casts" in finding.cures[0]


def test_a_check_that_cannot_fit_is_refused_before_it_runs(monkeypatch):
    model, calls = nn.Linear(1024, 1024), []
    model.register_forward_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(memory, "available", lambda: 3 * model.weight.nbytes)
    with pytest.raises(
        MemoryError, match=r"needs about .* is free; check forward alone, with backward=False"
    ):
        hw.check(model, torch.randn(2, 1024))
    assert not calls
    assert hw.check(model, torch.randn(2, 1024), modes="bfloat16", backward=False).ok
    with pytest.raises(MemoryError, match="give smaller inputs"):
        hw.check(model, torch.randn(1024, 1024), backward=False)
