"""Taking over ATen operators. Overrides are registered once and then switched by a flag.

They stay until exit: destroying one while another thread is inside it crashes the process. They sit on
the BackendSelect key, below autograd and autocast, so they see backward passes, `inference_mode` and
compiled code, and can hand a call back without holding the GIL.

That key holds one kernel per operator, which has two places: a server, which `enable()` switches, and the
way back to PyTorch, which the precision modes divert. An empty place costs the other nothing.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from .._internals import dispatch
from .._internals.operators import OpOverload
from .._internals.subclasses import are_plain, call_plainly
from .._process.lifetime import after_exit_handlers
from .recomputation import as_in_forward

# Takes the operator's arguments: dense CPU tensors of no subclass. Returns the result, or None to decline.
Server = Callable[..., Any]

# Takes PyTorch's kernel, then the operator's arguments, all dense CPU tensors. Returns the result.
Detour = Callable[..., Any]

active = False

# Every server, from import on, for the checker, which calls them without installing anything.
servers: dict[OpOverload, Server] = {}

_pending: list[Callable[[torch.library.Library], None]] = []
_libraries: list[torch.library.Library] = []
_lock = threading.RLock()


class Seat:
    """Where a kernel finds its server, so that `observe` can wrap it, and until then a call pays nothing."""

    __slots__ = ("op", "serve")

    def __init__(self, op: OpOverload, serve: Server) -> None:
        self.op, self.serve = op, serve
        with _lock:
            for wrap in _observers:
                self.serve = wrap(op, self.serve)
            _seats.append(self)


_seats: list[Seat] = []
_observers: list[Callable[[OpOverload, Server], Server]] = []


class _Override:
    """An operator's kernel on BackendSelect. Until it is given a server, it only hands calls back."""

    __slots__ = ("hand_back", "keys", "redispatch", "seat")

    def __init__(self, op: OpOverload, library: torch.library.Library) -> None:
        self.hand_back = self.redispatch = dispatch.redispatcher(op)
        self.seat, self.keys = Seat(op, _decline), dispatch.DENSE_CPU_KEYS
        dispatch.register_kernel(library, op, self._kernel, "BackendSelect", with_keyset=True)

    def set_server(self, seat: Seat, keys: int) -> None:
        self.seat, self.keys = seat, keys

    def set_detour(self, detour: Detour | None) -> None:
        self.hand_back = self.redispatch if detour is None else functools.partial(self._take, detour)

    def _kernel(self, keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if keys.raw_repr() == self.keys and as_in_forward(self, active):
            if not keywords and are_plain(map(type, arguments)):
                result = self.seat.serve(*arguments)
            elif _stays_float32(arguments[0]):
                result = None  # every server would decline, and looking through lists takes longer
            else:
                result = call_plainly(self.seat.serve, arguments, keywords)
            if result is not None:
                return result
        return self.hand_back(keys & dispatch.AFTER_BACKEND_SELECT, *arguments, **keywords)

    def _take(self, detour: Detour, keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if keys.raw_repr() != dispatch.CPU_KEYS:
            return self.redispatch(keys, *arguments, **keywords)
        return detour(functools.partial(self.redispatch, keys), *arguments, **keywords)


_overrides: dict[OpOverload, _Override] = {}


def at_first_enable(register: Callable[[torch.library.Library], None]) -> None:
    """Put off a registration, so that importing halfwise changes nothing in PyTorch."""
    _pending.append(register)


def take_over(op: OpOverload, serve: Server, keys: int = dispatch.DENSE_CPU_KEYS) -> None:
    """`keys` are those of the calls to serve."""
    servers[op] = serve
    at_first_enable(lambda library: _override(op, library).set_server(Seat(op, serve), keys))


def take_over_derivative(op: OpOverload, serve: Server) -> None:
    """As `take_over`, but above autograd, which then records what `serve` calls and not `op`."""

    def register(library: torch.library.Library) -> None:
        redispatch, seat = dispatch.redispatcher(op), Seat(op, serve)

        def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
            is_on = as_in_forward(seat, active)
            if is_on and (result := call_plainly(seat.serve, arguments, keywords)) is not None:
                return result
            return redispatch(dispatch.to_stock_autograd(keys), *arguments, **keywords)

        dispatch.register_kernel(library, op, kernel, "AutogradCPU", with_keyset=True)

    at_first_enable(register)


def observe(wrap: Callable[[OpOverload, Server], Server]) -> None:
    """Wrap every server, present and future, for the rest of the process."""
    with _lock:
        _observers.append(wrap)
        for seat in _seats:
            seat.serve = wrap(seat.op, seat.serve)


def is_installed() -> bool:
    return not _pending


def install() -> None:
    if is_installed():
        return
    with _registering() as library:
        while _pending:
            _pending.pop(0)(library)


def divert(detours: Mapping[OpOverload, Detour]) -> None:
    """Send the calls that no server takes through `detours`, enabled or not. These replace all others."""
    with _lock:
        if new := [op for op in detours if op not in _overrides]:
            with _registering() as library:
                for op in new:
                    _override(op, library)
        for op, override in _overrides.items():
            override.set_detour(detours.get(op))


@contextmanager
def _registering() -> Iterator[torch.library.Library]:
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        _libraries.append(dispatch.lasting_library("aten"))
        yield _libraries[-1]


def _remove_all() -> None:
    """Once Python is shutting down, PyTorch aborts if a Python kernel returns a tensor."""
    global active
    active = False
    while _libraries:
        dispatch.remove(_libraries.pop())


after_exit_handlers(_remove_all)


def _stays_float32(first: object) -> bool:
    """Under autocast, the LSTM's server does the casting."""
    is_wide = type(first) is torch.Tensor and first.dtype is torch.float32
    return is_wide and not torch.is_autocast_enabled("cpu")


def _decline(*arguments: Any, **keywords: Any) -> None:
    """The server of an operator that is only diverted."""


def _override(op: OpOverload, library: torch.library.Library) -> _Override:
    if op not in _overrides:
        _overrides[op] = _Override(op, library)
    return _overrides[op]
