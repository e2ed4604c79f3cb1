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
def test_fault_is_found_at_its_cause(name, set_threads):
    set_threads(1)  # stock kernels keep one partial sum for each thread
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


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_has_no_errors(name):
    report = hw.check(*SOUND[name]())
    report.raise_if_failed()
    assert report.reference == "float64"
    assert all(finding.drift for finding in report.findings), report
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
