"""The user's line and module for an operator call, in forward and in backward."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from ..._internals import autograd, functions, modules
from ..._internals.tracing import is_compiled_call
from ..findings import Location, Site

_HIDDEN = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_OWN = _HIDDEN[1]
_RUNS = str(Path(__file__).with_name("runs.py"))

_FRAMEWORK, _LIBRARY, _USER = range(3)

Frames = Iterable[tuple[FrameType, int]]  # with their lines, innermost first


@functools.lru_cache(maxsize=4096)
def _owner(file: str, function: str) -> int:
    if file.startswith(_HIDDEN):
        return _FRAMEWORK
    if {"site-packages", "dist-packages"} & set(Path(file).parts):
        # An installed model's own line says more than the line that called the whole model.
        return _USER if function in ("forward", "backward") else _LIBRARY
    return _FRAMEWORK if file.startswith(_STANDARD_LIBRARY) else _USER


def is_users(code: CodeType) -> bool:
    return _owner(code.co_filename, code.co_name) != _FRAMEWORK


def stack() -> Iterator[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != _RUNS:
        yield frame, frame.f_lineno
        frame = frame.f_back


def users_line(frames: Frames) -> Location | None:
    library = None
    for frame, line in frames:
        owner = _owner(frame.f_code.co_filename, frame.f_code.co_name)
        if owner == _USER:
            return Location(f"{frame.f_code.co_filename}:{line}")
        if owner == _LIBRARY and library is None:
            library = Location(f"{frame.f_code.co_filename}:{line}")
    return library


def module_calls() -> list[dict[str, Any]]:
    """The local variables of each module call that is under way, the outermost last."""
    return [frame.f_locals for frame, _ in stack() if frame.f_code is modules.MODULE_CALL]


class Sites:
    """Locates one run's calls. For backward, it remembers which forward call made each autograd node."""

    def __init__(self, paths: Mapping[int, str], caller: Location) -> None:
        self._paths, self._caller = paths, caller
        self._makers: dict[int, Site] = {}
        self._next = autograd.next_node_number()
        self.last = Site("", "", caller)
        self.function: Site | None = None  # the call of the custom function that is running its forward
        self.instruction = (0, 0)  # the same for all the operators of one call from Python
        self.node: Any = None  # the last one that backward has started
        self.functions: dict[Location, Any] = {}  # the class of the custom function that each line calls
        self.compiled: Site | None = None  # the first call inside compiled code

    def of_call(self, op: str, differentiable: bool) -> Site:
        # Without this frame, which would hold itself, and so every caller's tensors, until a collection.
        frames = list(stack())[1:]
        here = self._in_forward(op, frames)
        callers = (frame for frame, _ in frames if not frame.f_code.co_filename.startswith(_OWN))
        self.instruction = next(((id(frame), frame.f_lasti) for frame in callers), (0, 0))
        applied = functions.outermost_call([frame for frame, _ in frames])
        self.function = None
        if applied:
            function, caller = applied
            self.function = self._in_forward(function.__name__, frames[caller:])
            self.functions[self.function.location] = function
        if self.compiled is None and any(is_compiled_call(frame.f_code) for frame, _ in frames):
            self.compiled = here._replace(op="torch.compile")
        # An operator's node is made just before it runs. Those for a write through a view come just after.
        numbers = range(self._next, autograd.next_node_number())
        self._makers.update(dict.fromkeys(numbers, self.last if self.last.op else here))
        if numbers and (differentiable or applied):
            self._makers[numbers[-1]] = self.function or here
        self._next, self.last = numbers.stop, here
        node = autograd.running_node()
        return here if node is None else self._in_backward(op, node, frames)

    def of_exception(self, op: str, frames: list[tuple[FrameType, int]]) -> Site:
        """Locate an exception that no operator raised. In backward, `op` defaults to the forward call's."""
        if self.node is None:
            return self._in_forward(op, frames)
        return self._in_backward(op or self._maker_of(self.node).op, self.node, frames)

    def _maker_of(self, node: Any) -> Site:
        return self._makers.get(autograd.node_number(node), self.last)

    def _in_forward(self, op: str, frames: Frames) -> Site:
        return Site(op, self._module(frames), users_line(frames) or self._caller)

    def _in_backward(self, op: str, node: Any, frames: Frames) -> Site:
        maker = self._maker_of(node)
        return Site(op, maker.module, maker.location, "backward", node.name(), users_line(frames))

    def _module(self, frames: Frames) -> str:
        for frame, _ in frames:
            if frame.f_code is modules.MODULE_CALL:
                path = self._paths.get(id(frame.f_locals["self"]))
                if path is not None:
                    return path
        return ""
