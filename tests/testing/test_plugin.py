import os
from pathlib import Path

import pytest

# Imported here because pytester unloads whatever an inner run imports, and kernels register only once.
import pytest_halfwise._suite
from halfwise.precision import NAMES

pytest_plugins = ["pytester"]

PRELUDE = """
import unittest, pytest, torch

def product():
    x = torch.full((64, 64), 1 + 2**-12, dtype=torch.float32)
    return (x @ torch.eye(64, dtype=torch.float32))[0, 0].item()
"""


@pytest.fixture(autouse=True)
def _only_this_plugin(monkeypatch):
    """Loaded by name, so that it makes no difference whether the entry point is installed."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(pytest_halfwise.__file__).parents[1]), prepend=os.pathsep)


@pytest.fixture
def run(pytester):
    def run(source, *options):
        pytester.makepyfile(test_it=PRELUDE + source)
        return pytester.runpytest(
            "-p", "pytest_halfwise", "--assert=plain", "--strict-markers", "-v", *options
        )

    return run


def test_one_id_for_each_mode(run):
    result = run("""
@pytest.mark.precisions("ieee", "bf32", emulate=True)
@pytest.mark.parametrize("n", [1])
def test_exact(n):
    assert product() != 1

def test_unmarked(precision):
    assert precision.name == "ieee" and product() != 1
""")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.re_match_lines([r".*test_exact\[(ieee-1|1-ieee)\] PASSED", r".*\[(bf32-1|1-bf32)\] FAILED"])


def test_the_fixture_in_every_mode(run):
    result = run("""
@pytest.fixture
def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(16, 8)

@pytest.mark.precisions
class TestLayer:
    def test_it(self, layer, precision, request):
        assert request.node.name == f"test_it[{precision.name}]"
        x = torch.randn(4, 16, dtype=precision.input_dtype)
        assert layer(x).dtype == precision.dtype
        expected = x.double() @ layer.weight.double().T + layer.bias.double()
        torch.testing.assert_close(layer(x).double(), expected, rtol=precision.rtol, atol=precision.atol)
""")
    result.assert_outcomes(passed=len(NAMES))


def test_a_suite_keeps_its_own_names(run):
    result = run("""
@pytest.mark.precisions("float16")
@pytest.mark.parametrize("precision", [32])
def test_it(precision):
    assert precision == 32 and torch.get_default_dtype() == torch.float16
""")
    result.assert_outcomes(passed=1)


def test_a_whole_suite_under_a_mode(run):
    source = """
@pytest.fixture(scope="session")
def early():
    return product()

def test_function(early, precision):
    assert early == product() == 1 and precision.name == "bf32"

class Case(unittest.TestCase):
    def test_method(self):
        self.assertEqual(product(), 1)
"""
    result = run(source, "--precision=bf32")
    result.assert_outcomes(passed=2, warnings=0)
    result.stdout.fnmatch_lines(["precision: bf32*"])
    run(source).assert_outcomes(failed=2)


def test_a_mark_replaces_the_mode_of_the_suite(run):
    source = """
@pytest.mark.precisions("ieee")
def test_marked():
    assert torch.get_default_dtype() == torch.float32

def test_unmarked():
    assert torch.get_default_dtype() == torch.float16
"""
    run(source, "--precision=float16").assert_outcomes(passed=2, warnings=0)


def test_the_mode_of_a_wider_fixture_outlasts_a_marked_test(run):
    source = """
from halfwise.precision import current, mode

@pytest.fixture(scope="module", autouse=True)
def reduced():
    with mode("tf32", emulate=True):
        yield

@pytest.mark.precisions("float16")
def test_marked():
    assert product() == 1

def test_later():
    assert product() == 1 and current().name == "tf32"
"""
    run(source, "--precision=ieee").assert_outcomes(passed=2, warnings=0)


def test_a_mode_that_is_left_open_is_closed(run):
    source = """
from halfwise.precision import current, mode

def test_leaky():
    mode("ieee").__enter__()

def test_later():
    assert product() == 1 and current().name == "tf32"
"""
    result = run(source, "--precision=tf32")
    result.assert_outcomes(passed=2, warnings=1)
    result.stdout.fnmatch_lines(["*test_leaky leaked*mode('ieee') left open*"])


LEAKS = """
class TestWithItsOwnFlags:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def exact(cls):
        torch.set_float32_matmul_precision("highest")
        yield
        torch.set_float32_matmul_precision("medium")

    @pytest.mark.parametrize("n", [1, 2])
    def test_it(self, n):
        assert product() != 1

class LeakyCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        torch.set_default_dtype(torch.float64)

    def test_it(self):
        assert torch.get_default_dtype() == torch.float64

def test_leaky():
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"

def test_later():
    assert product() == 1 and torch.get_default_dtype() == torch.float32
"""


def test_leaks_are_reported_and_undone(run):
    result = run(LEAKS, "--precision=bf32")
    result.assert_outcomes(passed=5, warnings=2)
    result.stdout.fnmatch_lines(
        [
            "*LeakWarning: *LeakyCase leaked*get_default_dtype() from torch.float32 to torch.float64",
            "*PrecisionLeakWarning: *test_leaky leaked*mkldnn.matmul.fp32_precision from bf16 to ieee",
        ]
    )


def test_leaks_can_be_errors(run):
    result = run(LEAKS, "--precision=bf32", "-W", "error::pytest_halfwise.PrecisionLeakWarning")
    result.assert_outcomes(passed=5, errors=2)


def test_unknown_modes(run):
    result = run("", "--precision=fp8")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*unknown precision mode 'fp8'; the modes are {', '.join(NAMES)}"])
    result = run("@pytest.mark.precisions('fp8')\ndef test_it(): pass")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*test_it: pytest.mark.precisions: unknown precision mode 'fp8'*"])


def test_the_mark_is_not_silently_ignored_on_a_unittest_case(run):
    result = run(
        "@pytest.mark.precisions('bf32')\nclass Case(unittest.TestCase):\n    def test_it(self): pass"
    )
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*use the decorators of halfwise.testing*"])


def test_the_mark_is_not_silently_ignored_on_a_parameter(run):
    result = run("""
@pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.precisions("bf32"))])
def test_it(n): pass
""")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*not on one pytest.param*"])


def test_unused_it_imports_nothing(pytester):
    pytester.makepyfile("""
        import sys

        def test_it():
            assert "pytest_halfwise" in sys.modules
            assert not {"torch", "halfwise", "llvmlite", "numba", "numpy"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess("-p", "pytest_halfwise").assert_outcomes(passed=1)
