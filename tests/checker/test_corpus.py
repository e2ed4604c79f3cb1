"""Every fault is found once, at its cause, and no sound case raises an alarm."""

import inspect

import pytest
import torch

import halfwise as hw
from tests.checker.faulty import FAULTS
from tests.checker.sound import SOUND


def marked_line(build):
    lines, first = inspect.getsourcelines(build)
    (number,) = (first + offset for offset, line in enumerate(lines) if line.rstrip().endswith("# cause"))
    return f"{inspect.getsourcefile(build)}:{number}"


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_at_its_cause(name):
    fault = FAULTS[name]
    report = hw.check(*fault.build(), modes=fault.mode, **fault.options)
    found = [
        (each.kind, each.severity, each.mode, each.phase, each.op, each.location)
        for each in report.errors or report.findings
    ]
    expected = fault.kind, fault.severity, fault.mode, fault.phase, fault.op, marked_line(fault.build)
    assert found == [expected], report
    assert report.findings[0].module == fault.module
    assert report.ok == (fault.severity == "note")
    assert report.outcomes[fault.mode][fault.phase].status == fault.severity


@pytest.mark.parametrize("threads", [2, 32])
def test_a_stalled_sum_is_found_with_any_number_of_threads(threads, set_threads):
    case, reports = FAULTS["layer_norm_over_many_rows"].build(), []
    for count in (1, threads):
        set_threads(count)
        reports.append(hw.check(*case, modes="bfloat16"))
        assert torch.get_num_threads() == count
    (alone,), (together,) = (report.errors for report in reports)
    assert together.values == pytest.approx(alone.values, rel=0.01)


def test_the_worst_result_of_a_line_is_the_one_reported():
    # With a constant upstream gradient the bias's sum stalls at 256, and the weight's only wanders.
    report = hw.check(torch.nn.LayerNorm(64), torch.randn(2048, 64), modes="bfloat16", loss_fn=torch.sum)
    assert [each.values["error"] for each in report.errors] == [pytest.approx(1 - 256 / 2048)]


def test_a_damaged_row_is_named():
    (finding,) = hw.check(*FAULTS["one_row_with_an_offset"].build(), modes="bfloat16").errors
    assert "at index [5]" in finding.message


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_upstream_gradients_are_unrelated_to_seeded_inputs(seed):
    torch.manual_seed(seed)
    report = hw.check(torch.nn.LayerNorm(64, elementwise_affine=False), torch.randn(32, 64), modes="bfloat16")
    assert report.outcomes["bfloat16"]["backward"].error < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_has_no_errors(name):
    report = hw.check(*SOUND[name]())
    report.raise_if_failed()
    assert report.reference == "float64"
    in_cudnn = ["cuda-autocast-bfloat16"] * (name == "gated_recurrence")
    assert [finding.mode for finding in report.findings if not finding.drift] == in_cudnn, report
    assert all(by_pass["forward"].error < 0.15 for by_pass in report.outcomes.values()), report


def ragged(values):
    return hw.regroup(values, [["a", "b"], ["c"]], [[3, 5], [4]], [["c", "a"], ["b"]])


OWN_OPERATORS = {
    "matmul": lambda: (hw.matmul, (torch.randn(12, 40), torch.randn(40, 24))),
    "linear": lambda: (hw.linear, (torch.randn(12, 40), torch.randn(24, 40), torch.randn(24), "gelu")),
    "mlp": lambda: (hw.nn.MLP([40, 24, 24, 8]), torch.randn(12, 40)),
    "regroup": lambda: (ragged, ([torch.randn(6, 8), torch.randn(6, 4)],)),
    "i1": lambda: (hw.special.i1, 2 * torch.randn(64)),
    "log_i0": lambda: (hw.special.log_i0, 90 * torch.rand(64)),
}


@pytest.mark.parametrize("name", OWN_OPERATORS)
def test_own_operators_pass(name):
    report = hw.check(*OWN_OPERATORS[name]())
    report.raise_if_failed()
    assert all(each.status != "skipped" for by_pass in report.outcomes.values() for each in by_pass.values())
