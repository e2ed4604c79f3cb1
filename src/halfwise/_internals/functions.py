"""Finding, in a Python stack, the custom `autograd.Function` that is running its forward pass."""

import inspect
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from torch.autograd.function import BackwardCFunction, Function

from .autograd import forward_ad_is_recording

# Since PyTorch 2.14 it is written in C++, and leaves no frame.
APPLY: CodeType | None = getattr(Function.apply, "__code__", None)


def outermost_call(frames: Sequence[FrameType]) -> tuple[type[Function], int] | None:
    """The function's class, and the place of its caller among `frames`, which are innermost first."""
    if APPLY is None:
        return _by_methods(frames)
    for at in reversed(range(len(frames))):
        if frames[at].f_code is APPLY:
            return frames[at].f_locals["cls"], at + 1
    return None


def _by_methods(frames: Sequence[FrameType]) -> tuple[type[Function], int] | None:
    if forward_ad_is_recording():  # `apply` switches it off
        return None
    places = {id(frame.f_code): at for at, frame in enumerate(frames)}
    # A decorator's code is shared by many classes, so the method that it wraps must be running too.
    running = [
        (places[_code_id(method)], cls)
        for cls in _subclasses(Function)
        for method in (cls.forward, cls.setup_context)
        if _code_id(method) in places and _code_id(inspect.unwrap(method)) in places
    ]
    if not running:
        return None
    at, cls = max(running, key=lambda found: found[0])
    # Classes may share a method, as by inheritance. A context, if the method has one, knows its own class.
    contexts = [value for value in frames[at].f_locals.values() if isinstance(value, BackwardCFunction)]
    return getattr(contexts[0] if contexts else None, "_forward_cls", cls), at + 1


def _code_id(method: Any) -> int:
    return id(getattr(method, "__code__", None))


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)
