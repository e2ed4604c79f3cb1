"""`--precision`: one mode around a whole run, and a watch on the tests that would change it.

This module is a plugin that is registered only when the option is given.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytest

from halfwise.precision import Mode
from halfwise.precision._state import Snapshot, settings_in_effect

from . import _SUITE, PrecisionLeakWarning


class SuiteMode:
    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self._entered = ExitStack()

    def enter(self) -> ExitStack:
        self._entered.enter_context(self.mode)
        return self._entered

    @contextmanager
    def running(self, test: pytest.Item, marked: Mode | None) -> Iterator[Mode]:
        if marked is None:
            with _watched(test):
                yield self.mode
            return
        # A marked test has the mode that its id names, and no other.
        before = Snapshot.take()
        self._entered.close()
        try:
            with marked, _watched(test):
                yield marked
        finally:
            self.enter()
            before.restore()


def pytest_report_header(config: pytest.Config) -> str:
    mode = config.stash[_SUITE].mode
    return f"precision: {mode.name}{' (emulated)' if mode.emulated else ''}"


@pytest.fixture(scope="session", autouse=True)
def _halfwise_session(pytestconfig: pytest.Config) -> Iterator[None]:
    with pytestconfig.stash[_SUITE].enter():
        yield


# A wider fixture may set flags for its own tests. It leaks only if they outlast its scope.
@pytest.fixture(scope="module", autouse=True)
def _halfwise_module(request: pytest.FixtureRequest) -> Iterator[None]:
    with _watched(request.node):
        yield


@pytest.fixture(scope="class", autouse=True)
def _halfwise_class(request: pytest.FixtureRequest) -> Iterator[None]:
    with _watched(request.node):
        yield


@contextmanager
def _watched(node: pytest.Item | pytest.Collector) -> Iterator[None]:
    before, old = Snapshot.take(), settings_in_effect()
    yield
    new = settings_in_effect()
    before.restore()
    if changes := [f"{name} from {old[name]} to {new[name]}" for name in old if old[name] != new[name]]:
        node.warn(PrecisionLeakWarning(f"{node.nodeid} leaked a change, now undone: {'; '.join(changes)}"))
