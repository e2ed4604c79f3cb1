"""`mode()`, and the facts of a mode that a test needs."""

import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import ParamSpec, TypeVar

import torch

from .._process import uninterrupted
from . import _state
from ._names import settings_of

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# tf32 has float16's significand.
_OPERAND_DTYPES = {"ieee": torch.float32, "bf16": torch.bfloat16, "tf32": torch.float16}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[Mode, ExitStack]] = []


_thread = _Thread()


class Mode:
    """A precision mode, as `mode()` returns it, with the dtypes and tolerances that a test needs.

    It is a context manager and a decorator, and may be reused and nested. `with` gives the mode itself. Leave
    a block in the thread that entered it, or `RuntimeError` is raised. Decorating a class, a generator or a
    coroutine function raises `TypeError`.

    Attributes:
        name: One of `NAMES`.
        dtype: The dtype of a matrix product's result.
        input_dtype: The dtype in which to make inputs and parameters. Under autocast it is float32.
        eps: The gap between 1 and the next value, in the format of a product's operands.
        rtol: A relative tolerance for one operation whose results are around 1. It is 4 × `eps`. For `ieee`,
            it is the float32 default of `torch.testing.assert_close`.
        atol: The absolute tolerance, chosen in the same way.
    """

    def __init__(self, name: str, *, emulate: bool | None = None) -> None:
        self._settings = settings = settings_of(name)
        if emulate is not None and not isinstance(emulate, bool):
            raise TypeError(f"mode: emulate must be None, True or False, but got {emulate!r}")
        if emulate is False and settings.cuda_rules:
            raise ValueError(
                f"mode: {name!r} is an emulation, so emulate cannot be False; "
                f"the real one is {name.removeprefix('cuda-')!r}"
            )
        self._emulate = emulate
        self.name = name
        self.input_dtype = settings.default_dtype or torch.float32
        self.dtype = settings.autocast_dtype or self.input_dtype
        self.eps = torch.finfo(_OPERAND_DTYPES[settings.products] if settings.products else self.dtype).eps
        # Two rounded factors and a rounded result make 1.5 eps in each term. 4 eps allows for terms whose
        # magnitudes add up to over twice their sum. For ieee, these are `assert_close`'s defaults.
        self.rtol, self.atol = (1.3e-6, 1e-5) if name == "ieee" else (4 * self.eps, 4 * self.eps)

    @property
    def emulated(self) -> bool:
        """Whether halfwise, and not PyTorch or the hardware, gives CPU tensors this mode's behaviour."""
        products = self._settings.products
        if products in ("bf16", "tf32"):
            return not _state.hardware_honours(products) if self._emulate is None else self._emulate
        return self._settings.cuda_rules

    def __enter__(self) -> "Mode":
        settings = self._settings
        with ExitStack() as undo:
            # A Ctrl-C comes at the end of this, while `undo` still holds every step.
            with uninterrupted():
                undo.enter_context(_state.process_in(settings, self.emulated))
                if settings.autocast_dtype:
                    undo.enter_context(
                        _state.thread_in_autocast(settings.autocast_dtype, settings.cuda_rules)
                    )
            _thread.open.append((self, undo.pop_all()))
        return self

    def __exit__(self, *exception: object) -> None:
        positions = [position for position, (entered, _) in enumerate(_thread.open) if entered is self]
        if not positions:
            raise RuntimeError(f"{self!r} was not entered in this thread")
        with uninterrupted():
            _thread.open.pop(positions[-1])[1].close()

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        check_runs_when_called(repr(self), function)

        @functools.wraps(function)
        def in_mode(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            with self:
                return function(*arguments, **keywords)

        return in_mode

    def __repr__(self) -> str:
        return f"mode({self.name!r}{'' if self._emulate is None else f', emulate={self._emulate}'})"


def check_runs_when_called(decorator: str, function: object) -> None:
    """Raise unless this is a plain function. A generator's body would run after the mode had ended."""
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"{decorator} decorates a function, but got {function!r}")
    deferring = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(function) for test in deferring):
        raise TypeError(
            f"{decorator} cannot decorate {function!r}, whose body runs after the call has returned; "
            "use `with halfwise.precision.mode(...)` inside it"
        )


def mode(name: str, *, emulate: bool | None = None) -> Mode:
    """Run a `with` block, or each call of a decorated function, in a precision mode.

    At the end, every precision flag and the default dtype are as they were. An autocast mode also restores
    autocast.

    Args:
        name: One of `NAMES`.
        emulate: For `"bf32"` and `"tf32"`, whether to round the operands of float32 CPU products in software.
            With `None`, halfwise tries one matmul and one convolution, and emulates unless PyTorch's flags
            changed both. Hardware may keep small products exact, so use `True` for the same behaviour
            everywhere.

    Returns:
        The mode. It takes effect when you enter it, or call a function that it decorates.

    Raises:
        TypeError: `name` is not a string, or `emulate` is not a bool or `None`.
        ValueError: `name` is unknown, or `emulate` is `False` for a `cuda-autocast` mode.
    """
    return Mode(name, emulate=emulate)


def current() -> Mode | None:
    """Return the innermost mode that this thread has entered, or `None` if there is none."""
    return _thread.open[-1][0] if _thread.open else None


def open_modes() -> list[Mode]:
    """The modes that this thread is in, outermost first."""
    return [entered for entered, _ in _thread.open]


def close_modes(keep: int) -> list[Mode]:
    """Leave all of this thread's modes but the outermost `keep`. Returns those left, outermost first."""
    closed = open_modes()[keep:]
    for entered in reversed(closed):
        entered.__exit__()
    return closed
