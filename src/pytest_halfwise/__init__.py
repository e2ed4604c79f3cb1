"""halfwise's pytest plugin, which runs tests in the modes of `halfwise.precision`.

It is installed with halfwise, and pytest loads it for every project in the environment. So it is a package of
its own, and imports PyTorch only when a test or an option asks for a mode. `-p no:pytest_halfwise` switches
it off. A project that has its own `--precision` option needs that.

## The `precisions` mark

`@pytest.mark.precisions(*names, emulate=None)` runs a test once in each named mode, with one test id for
each. Without names, it uses every mode. `emulate` is as in `halfwise.precision.mode`. The test and its
function-scoped fixtures run in the mode, and the `precision` fixture describes it.

Put the mark on a test, a class or a module. It does not work on one `pytest.param`, or on a
`unittest.TestCase`. For the latter, use the decorators of `halfwise.testing`.

## The `--precision` option

`pytest --precision=bf32` runs a whole suite in one mode, including its fixtures. Marked tests keep their own
modes.

The option also looks for leaks. A test, class or module leaks if it leaves a precision flag, the default
dtype or autocast changed. So does a test that leaves a mode open. The change is undone, with a
`PrecisionLeakWarning`. `-W error::pytest_halfwise.PrecisionLeakWarning` makes that an error.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from halfwise.precision import Mode

    from ._suite import SuiteMode

__all__ = ["PrecisionLeakWarning"]

_SUITE: pytest.StashKey[SuiteMode] = pytest.StashKey()


class PrecisionLeakWarning(UserWarning):
    """A test changed a precision flag, the default dtype or autocast, and did not change it back."""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("halfwise").addoption(
        "--precision",
        dest="halfwise_precision",
        metavar="MODE",
        help="run every test in a halfwise precision mode, such as bf32, and warn of leaked precision flags",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "precisions(*modes, emulate=None): run the test once in each halfwise precision mode (default: all)",
    )
    if (name := config.getoption("halfwise_precision")) is not None:
        from halfwise.precision import mode

        from . import _suite

        try:
            config.stash[_SUITE] = _suite.SuiteMode(mode(name))
        except ValueError as error:
            raise pytest.UsageError(f"--precision: {error}") from None
        config.pluginmanager.register(_suite)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if (mark := metafunc.definition.get_closest_marker("precisions")) is None:
        return
    from halfwise.precision import NAMES, mode

    try:
        modes = [mode(name, **mark.kwargs) for name in mark.args or NAMES]
    except (TypeError, ValueError) as error:
        problem = f"{metafunc.definition.nodeid}: pytest.mark.precisions: {error}"
    else:
        metafunc.parametrize("_halfwise_mode", modes, ids=[each.name for each in modes], indirect=True)
        return
    pytest.fail(problem, pytrace=False)


# A plugin's autouse fixture comes first, so the test's own fixtures are made in the mode too.
@pytest.fixture(autouse=True)
def _halfwise_mode(request: pytest.FixtureRequest) -> Iterator[Mode | None]:
    marked: Mode | None = getattr(request, "param", None)
    if marked is None and request.node.get_closest_marker("precisions"):
        pytest.fail(
            "pytest.mark.precisions must be on a test, class or module that pytest can parametrize, and not "
            "on one pytest.param; on a unittest.TestCase, use the decorators of halfwise.testing",
            pytrace=False,
        )
    suite = request.config.stash.get(_SUITE, None)
    if suite is None:
        with marked or nullcontext():
            yield marked
    else:
        with suite.running(request.node, marked) as entered:
            yield entered


@pytest.fixture
def precision(_halfwise_mode: Mode | None) -> Iterator[Mode]:
    """A fixture that gives the test's mode, as a `halfwise.precision.Mode`.

    The mode comes from `pytest.mark.precisions`, or else from `--precision`. With neither, the test runs
    under `ieee`.
    """
    from halfwise.precision import mode

    with nullcontext(_halfwise_mode) if _halfwise_mode else mode("ieee") as entered:
        yield entered
