"""PyTorch's private precision decorators, with a reduced run that happens on every machine."""

import functools
import inspect
import unittest
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from numbers import Real
from typing import Any, TypeVar, cast
from unittest import mock

import torch

from .._internals.onednn import supports as onednn_supports
from ..precision import Mode, mode
from ..precision._mode import check_runs_when_called

_Test = TypeVar("_Test", bound=Callable[..., Any])

_ABSENT = object()

# The undecorated test whose reduced run is under way.
_reduced_test: ContextVar[object] = ContextVar("reduced_test", default=None)


def bf32_is_not_fp32() -> bool:
    """Return whether oneDNN supports bfloat16 on this CPU.

    `True` does not mean that PyTorch's precision flags have an effect. The other helpers here work either
    way.
    """
    return onednn_supports(torch.bfloat16)


def bf32_off() -> Mode:
    """Return a context manager in which float32 products have full precision. It is `mode("ieee")`."""
    return mode("ieee")


@contextmanager
def bf32_on(self: Any = None, bf32_precision: float = 1e-5) -> Iterator[Mode]:
    """Run a `with` block in the `bf32` mode.

    Args:
        self: A test case, if there is one.
        bf32_precision: The value of `self.precision` inside the block.

    Yields:
        The mode.

    Raises:
        TypeError: `bf32_precision` is not a number.
    """
    _check_tolerance("bf32_on", "bf32_precision", bf32_precision)
    if isinstance(self, Real):  # the tolerance, with `self` left out
        self = None
    with mode("bf32") as entered, _tolerance(self, bf32_precision):
        yield entered


def bf32_on_and_off(bf32_precision: float = 1e-5) -> Callable[[_Test], _Test]:
    """Decorate a test so that it runs under `ieee`, and then under `bf32`.

    If the test is given a `device` other than the CPU, or a `dtype` other than float32, it runs once, with no
    mode set.

    Args:
        bf32_precision: The value of `self.precision` during the `bf32` run.

    Raises:
        TypeError: The tolerance is not a number, or the decorator was written without parentheses.
    """
    return _in_each_mode("bf32_on_and_off", {"bf32": bf32_precision}, "cpu", (torch.float32,))


def reduced_f32_on_and_off(
    bf32_precision: float = 1e-2, tf32_precision: float = 1e-5
) -> Callable[[_Test], _Test]:
    """Decorate a test so that it runs under `ieee`, then `bf32`, and then `tf32`.

    If the test is given a `device` other than the CPU, or a `dtype` other than float32, it runs once, with no
    mode set.

    Args:
        bf32_precision: The value of `self.precision` during the `bf32` run.
        tf32_precision: Its value during the `tf32` run.

    Raises:
        TypeError: A tolerance is not a number, or the decorator was written without parentheses.
    """
    tolerances = {"bf32": bf32_precision, "tf32": tf32_precision}
    return _in_each_mode("reduced_f32_on_and_off", tolerances, "cpu", (torch.float32,))


def tf32_on_and_off(tf32_precision: float = 1e-5, *, only_if: bool = True) -> Callable[[_Test], _Test]:
    """Decorate a test so that it runs under `ieee`, and then under `tf32`.

    If the test is given a `device` other than CUDA, or a `dtype` other than float32 and complex64, it runs
    once, with no mode set.

    Args:
        tf32_precision: The value of `self.precision` during the `tf32` run.
        only_if: If it is `False`, the test is left as it is.

    Raises:
        TypeError: The tolerance is not a number, or the decorator was written without parentheses.
    """
    dtypes = (torch.float32, torch.complex64)
    decorate = _in_each_mode("tf32_on_and_off", {"tf32": tf32_precision}, "cuda", dtypes)
    return decorate if only_if else lambda test: test


def _in_each_mode(
    decorator: str, tolerances: Mapping[str, float], device_type: str, dtypes: tuple[torch.dtype, ...]
) -> Callable[[_Test], _Test]:
    for name, tolerance in tolerances.items():
        _check_tolerance(decorator, f"{name}_precision", tolerance)

    def applies(given: Mapping[str, Any]) -> bool:
        device, dtype = given.get("device"), given.get("dtype")
        # An index means an accelerator, and `torch.device` would raise where there is none.
        given_type = "cuda" if isinstance(device, int) else device and torch.device(device).type
        return given_type in (None, device_type) and dtype in (None, *dtypes)

    def decorate(test: _Test) -> _Test:
        check_runs_when_called(decorator, test)
        names, undecorated = list(inspect.signature(test).parameters), inspect.unwrap(test)

        # `wraps` shows pytest the test's own signature and marks.
        @functools.wraps(test)
        def repeated(*arguments: Any, **keywords: Any) -> Any:
            given = dict(zip(names, arguments, strict=False)) | keywords
            # Under a second decorator's reduced run, this one's modes would replace that run's.
            if not applies(given) or _reduced_test.get() is undecorated:
                return test(*arguments, **keywords)
            case = given.get("self")
            if case is None and arguments and isinstance(arguments[0], unittest.TestCase):
                case = arguments[0]  # behind a decorator that hides the parameters' names
            with _failures_named(mode("ieee"), case):
                test(*arguments, **keywords)
            for name, tolerance in tolerances.items():
                with (
                    _failures_named(mode(name), case),
                    _tolerance(case, tolerance),
                    _reduced_run(undecorated),
                ):
                    test(*arguments, **keywords)
            return None

        return cast(_Test, repeated)

    return decorate


def _check_tolerance(caller: str, name: str, value: object) -> None:
    if callable(value):
        raise TypeError(f"{caller} needs parentheses: write @{caller}()")
    if not isinstance(value, Real):
        raise TypeError(f"{caller}: {name} must be a number, but got {value!r}")


@contextmanager
def _reduced_run(test: object) -> Iterator[None]:
    token = _reduced_test.set(test)
    try:
        yield
    finally:
        _reduced_test.reset(token)


@contextmanager
def _tolerance(case: Any, tolerance: float) -> Iterator[None]:
    if case is None:
        yield
        return
    before = getattr(case, "precision", _ABSENT)
    was_own = "precision" in getattr(case, "__dict__", ())
    case.precision = tolerance
    try:
        yield
    finally:
        # A class attribute must show through again; a property must be set back.
        if before is _ABSENT or (not was_own and "precision" in getattr(case, "__dict__", ())):
            del case.precision
        else:
            case.precision = before


def _subtests_named(entered: Mode, case: Any) -> AbstractContextManager[object]:
    """Put the mode's name on subtests. Each reports its own failure, which never reaches the decorator."""
    if not isinstance(case, unittest.TestCase):
        return nullcontext()
    return mock.patch.object(case, "subTest", functools.partial(case.subTest, precision_mode=entered.name))


@contextmanager
def _failures_named(entered: Mode, case: Any) -> Iterator[None]:
    """Run in the mode. An exception keeps its type and traceback, and gains the mode's name."""
    with entered, _subtests_named(entered, case):
        try:
            yield
        except (unittest.SkipTest, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # `pytest.fail` raises no `Exception`
            label = f"[in precision mode {entered.name}{', emulated' if entered.emulated else ''}]"
            is_message = len(error.args) < 2 and all(isinstance(item, str) for item in error.args)
            if is_message and type(error).__str__ is BaseException.__str__ and not hasattr(error, "msg"):
                error.args = (" ".join((label, *error.args)),)
            else:
                # What `add_note` does from Python 3.11 on. pytest shows notes on 3.10 too.
                vars(error).setdefault("__notes__", []).append(label)
            raise
