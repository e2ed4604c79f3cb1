"""`--precision`: one mode around a whole run, and a watch on the tests that would change it.

This module is a plugin that is registered only when the option is given.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pytest

from halfwise.precision import Mode
from halfwise.precision._mode import close_modes, open_modes
from halfwise.precision._state import Snapshot, settings_in_effect

from . import _SUITE, PrecisionLeakWarning


class SuiteMode:
    def __init__(self, mode: Mode) -> None:
        self.mode = mode

    @contextmanager
    def running(self, test: pytest.Item, marked: Mode | None) -> Iterator[Mode]:
        if marked is None:
            with _watched(test):
                yield self.mode
        else:
            with self._lifted(), marked, _watched(test):
                yield marked

    @contextmanager
    def _lifted(self) -> Iterator[None]:
        """Take the suite's mode from under those of wider fixtures, and put it back in the same place."""
        before, position = Snapshot.take(), open_modes().index(self.mode)
        closed = close_modes(keep=position)
        try:
            for of_fixture in closed[1:]:
                of_fixture.__enter__()
            yield
        finally:
            close_modes(keep=position)
            for entered in closed:
                entered.__enter__()
            before.restore()


def pytest_report_header(config: pytest.Config) -> str:
    mode = config.stash[_SUITE].mode
    return f"precision: {mode.name}{' (emulated)' if mode.emulated else ''}"


@pytest.fixture(scope="session", autouse=True)
def _halfwise_session(pytestconfig: pytest.Config) -> Iterator[None]:
    with pytestconfig.stash[_SUITE].mode:
        yield


# A wider fixture may set flags for its own tests. It leaks only if they outlast its scope.
@pytest.fixture(scope="module", autouse=True)
def _halfwise_module(request: pytest.FixtureRequest) -> Iterator[None]:
    with _watched(request.node):
        yield


@pytest.fixture(scope="class", autouse=True)
def _halfwise_class(request: pytest.FixtureRequest) -> Iterator[None]:
    # Outside a class, pytest runs this for each test, which is watched already.
    with _watched(request.node) if request.cls else nullcontext():
        yield


@contextmanager
def _watched(node: pytest.Item | pytest.Collector) -> Iterator[None]:
    before, old, depth = Snapshot.take(), settings_in_effect(), len(open_modes())
    yield
    new = settings_in_effect()
    # A mode that outlasts a class or a module may belong to a still wider fixture, which will leave it.
    unclosed = close_modes(keep=depth) if isinstance(node, pytest.Item) else []
    before.restore()
    changes = [f"{entered!r} left open" for entered in unclosed]
    changes += [f"{name} from {old[name]} to {new[name]}" for name in old if old[name] != new[name]]
    if changes:
        node.warn(PrecisionLeakWarning(f"{node.nodeid} leaked a change, now undone: {'; '.join(changes)}"))
