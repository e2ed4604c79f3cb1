"""The arguments of a check, and what its report holds."""

import dataclasses
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfwise as hw
from tests.checker.faulty import FAULTS


def square(x):
    return x * x


LARGE, SMALL = torch.full((4,), 300.0), torch.ones(4)


def test_one_cause_is_printed_once_for_all_its_modes():
    report = hw.check(lambda x: x @ x, torch.full((4, 4), 200.0))
    assert [each.mode for each in report.findings] == ["float16", "autocast-float16", "cuda-autocast-float16"]
    finding, text = report.findings[0], str(report)
    assert finding.values == {"value": 160000, "limit": 65504}
    assert (finding.location.file, type(finding.location.line)) == (__file__, int)
    assert text.count("error: overflow, forward, aten.mm") == 1
    assert "modes: float16, autocast-float16, cuda-autocast-float16" in text
    assert "lambda x: x @ x" in text
    assert len(re.findall(r"^\S+ +(ok|error) ", text, re.MULTILINE)) == 8
    with pytest.raises(hw.CheckError, match=r"reaches 1\.6e\+05") as raised:
        report.raise_if_failed()
    assert pickle.loads(pickle.dumps(raised.value)).report == report
    assert b"torch._" not in pickle.dumps(report)


def test_failure_in_float32_is_not_a_finding():
    report = hw.check(lambda x: x @ x, torch.ones(2, 3))
    assert (report.ok, report.findings) == (False, [])
    assert "lambda x: x @ x" in report.failure
    with pytest.raises(hw.CheckError, match=r"(?s)fails in float32 as well.*Traceback.*cannot be multiplied"):
        report.raise_if_failed()


def test_reference_falls_back_to_float32():
    def target(x):
        if x.dtype is torch.float64:
            raise TypeError("no doubles")
        return x * x

    report = hw.check(target, LARGE, modes=["float16", "bfloat16"])
    assert report.reference == "float32"
    assert "The reference is float32, since in float64 it raises TypeError: no doubles" in str(report)
    assert [(each.kind, each.mode) for each in report.findings] == [("overflow", "float16")]


def test_errors_are_measured_against_float64():
    x = torch.randn(256)
    report = hw.check(lambda x: x.float().exp().to(x.dtype), x, modes="bfloat16", backward=False)
    true = x.double().exp()
    expected = (x.bfloat16().float().exp().bfloat16() - true).norm() / true.norm()
    assert report.outcomes["bfloat16"]["forward"].error == pytest.approx(expected.item(), rel=1e-12)
    assert report.outcomes["bfloat16"]["backward"].status == "skipped"


def test_several_inputs():
    steps = []
    report = hw.check(
        square,
        inputs=[SMALL, (LARGE,), {"x": 2 * LARGE}],
        modes="float16",
        suggest=False,
        _progress=lambda *at: steps.append(at),
    )
    assert [(each.kind, each.input) for each in report.findings] == [("overflow", 1)]
    assert [(each.phase, each.largest) for each in report.out_of_range] == [("forward", 360000)]
    assert steps == [(at, 9, name) for at, name in enumerate(["float32", "float64", "float16"] * 3)]


def test_nested_inputs_and_outputs():
    @dataclasses.dataclass
    class Batch:
        rows: list
        label: str

    def target(batch, *, extra):
        batch.rows.append(extra["scale"][0])
        return {"deep": [Batch([batch.rows[0] * batch.rows[-1]], batch.label)], "count": 3}

    batch = Batch([LARGE], "text")
    report = hw.check(target, (batch,), {"extra": {"scale": (LARGE + 1,)}}, modes=["float16", "bfloat16"])
    assert [(each.kind, each.mode) for each in report.findings] == [("overflow", "float16")]
    assert 0 < report.outcomes["bfloat16"]["backward"].error < torch.finfo(torch.bfloat16).eps
    assert len(batch.rows) == 1


def test_an_operator_as_the_target_is_located_at_the_check():
    (finding,) = hw.check(torch.ops.aten.mul.Tensor, (LARGE, LARGE), modes="float16").findings
    assert (finding.op, finding.location.file) == ("aten.mul", __file__)


def test_ranges_and_errors_by_module():
    model = nn.Sequential(
        nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    )
    for layer, weight in zip(model, (1000, 1000, 2), strict=True):
        nn.init.constant_(layer.weight, weight)
    report = hw.check(model, torch.tensor([[0.5], [0.0], [-2.0]]), modes="float16", backward=False)
    assert [(each.module, each.smallest, each.largest) for each in report.layers] == [
        ("0", 500, 2e3), ("1", 5e5, 2e6), ("2", 1e6, 4e6),
    ]  # fmt: skip
    assert [each.errors["float16"] for each in report.layers] == [0, torch.inf, torch.inf]
    assert [(each.module, each.formats) for each in report.out_of_range] == [(n, ("float16",)) for n in "12"]
    assert [each.modules for each in report.findings] == [("1",)]


def test_as_is_casts_nothing():
    model, x = nn.Sequential(nn.Linear(4, 4).half(), nn.Linear(4, 4)), torch.randn(2, 4).half()
    (finding,) = hw.check(model, x, modes="as-is").findings
    assert (finding.kind, finding.module) == ("dtype-mismatch", "1")
    model[1].register_forward_pre_hook(lambda module, inputs: inputs[0].float())
    model[1].register_forward_hook(lambda module, inputs, output: output.half())
    assert hw.check(model, x, modes="as-is").ok
    assert not hw.check(square, LARGE.half(), modes="as-is").ok


def test_a_loss_scale_cures_underflow_and_then_overflows():
    layer, x = nn.Linear(8, 8), torch.randn(16, 8)

    def kinds(scale):
        options = {"loss_fn": lambda y: y.float().square().mean() * 1e-6, "loss_scale": scale}
        return {each.kind for each in hw.check(layer, x, modes="autocast-float16", **options).errors}

    assert [kinds(scale) for scale in (1, 2.0**16, 2.0**50)] == [{"underflow"}, set(), {"overflow"}]


def test_an_input_without_a_derivative():
    labels, weights = torch.tensor([0, 1]), torch.rand(3) + 1
    report = hw.check(F.cross_entropy, (torch.randn(2, 3), labels, weights), modes="bfloat16")
    assert report.ok
    assert "inputs' gradients are not checked" in str(report)


@pytest.mark.parametrize(
    ("rule", "matches"),
    [
        ("overflow", True),
        ("underflow", False),
        (["nan", "mul"], True),
        ("test_report.py:*", True),
        ({"op": "aten.m*", "mode": "float16"}, True),
        ({"op": "aten.m*", "phase": "backward"}, False),
        (lambda finding: finding.values["value"] < 1e5, True),
    ],
)
def test_ignore(rule, matches):
    report = hw.check(square, LARGE, modes="float16", ignore=rule)
    assert (report.ok, len(report.ignored)) == (matches, matches)
    assert report.outcomes["float16"]["forward"].status == ("ok" if matches else "error")


def test_ignoring_one_finding_leaves_another():
    def target(x):
        first = x * x
        return first, x.exp()

    first, second = hw.check(target, LARGE, modes="float16").findings
    assert hw.check(target, LARGE, modes="float16", ignore=[first]).findings == [second]


@pytest.mark.parametrize(
    ("case", "threshold"),
    [
        ("rotary_positions", {"amplification": 1e4}),
        ("rotary_positions", {"lost_bits": 1}),
        ("layer_norm_over_many_rows", {"operator_eps": 64}),
        ("layer_norm_over_many_rows", {"visible_eps": 64}),
        ("moving_average_stalls", {"absorptions": 1000}),
    ],
)
def test_thresholds_can_be_overridden(case, threshold):
    fault = FAULTS[case]
    assert hw.check(
        *fault.build(), modes=fault.mode, thresholds=hw.Thresholds(**threshold), **fault.options
    ).ok


def test_drift_is_a_note():
    model = nn.Sequential(
        *(each for _ in range(12) for each in (nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()))
    )
    report = hw.check(model, torch.randn(32, 64), modes="bfloat16")
    assert report.ok
    assert [(each.severity, each.phase, each.drift) for each in report.findings] == [
        ("note", "backward", True)
    ]


def test_names_cannot_steer_the_terminal():
    model = nn.Sequential()
    model.add_module("\x1b[2J", nn.Softplus(threshold=1e9))
    model.add_module("b", nn.Identity())
    model[0].forward = square
    text = str(hw.check(model, LARGE, modes="float16"))
    assert "\x1b" not in text
    assert r"\x1b[2J" in text


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": 3}, TypeError, "target must be a function.*got int"),
        ({"target": nn.ReLU}, TypeError, "pass an instance"),
        ({"target": nn.LazyLinear(2)}, ValueError, "lazy parameters"),
        ({"modes": ["fp16"]}, ValueError, "unknown mode 'fp16'.*as-is"),
        ({"modes": torch.float16}, TypeError, "unknown mode torch.float16"),
        ({"modes": []}, ValueError, "modes is empty"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a dict"),
        ({"inputs": [SMALL]}, ValueError, "either args or inputs"),
        ({"args": (), "inputs": SMALL}, TypeError, "one entry for each call"),
        ({"args": (), "inputs": []}, ValueError, "inputs is empty"),
        ({"loss_fn": square}, TypeError, r"one element.*shape \(4,\)"),
        ({"loss_scale": 0}, ValueError, "loss_scale must be positive"),
        ({"ignore": {"line": "3"}}, ValueError, "a dict in ignore"),
        ({"ignore": [3]}, TypeError, "ignore takes"),
        ({"thresholds": {}}, TypeError, "halfwise.Thresholds"),
    ],
)
def test_wrong_calls(arguments, error, message):
    with pytest.raises(error, match=message):
        hw.check(**{"target": square, "args": SMALL, **arguments})


def test_outputs_that_are_not_comparable_tensors():
    x = torch.tensor([1.001, 2.0])
    number = hw.check(lambda x: x[0].item(), x, modes="bfloat16", backward=False)
    assert number.outcomes["bfloat16"]["forward"].error == pytest.approx(1e-3, rel=0.01)
    assert "none is compared" in str(hw.check(str, x, modes="bfloat16"))
    (note,) = hw.check(lambda x: x[x > 1], x, modes="bfloat16", backward=False).findings
    assert (note.severity, "shape (1,)" in note.message) == ("note", True)
