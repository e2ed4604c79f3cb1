"""halfwise's pytest plugin: the `precisions` mark, the `precision` fixture and `--precision`.

It is a package of its own because pytest loads it for every project in the environment, and importing
halfwise imports PyTorch. Nothing here does so until a test or an option asks for a mode.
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
    """The test's precision mode, with its `name`, `dtype`, `input_dtype`, `rtol`, `atol` and `emulated`.

    It comes from `pytest.mark.precisions`, or else from `--precision`, or else is ieee.
    """
    from halfwise.precision import mode

    with nullcontext(_halfwise_mode) if _halfwise_mode else mode("ieee") as entered:
        yield entered
