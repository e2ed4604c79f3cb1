"""Loops, branches, variables and calls in generated code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ParamSpec

from llvmlite import ir

from .memory import Pointer, stack_array
from .values import I32, I64, Number, Value, as_value, builder, constant, defining

Parameters = ParamSpec("Parameters")


class Variable:
    """A value that changes across the turns of a loop or the arms of a branch."""

    def __init__(self, initial: Number) -> None:
        first = as_value(initial)
        self._slot = stack_array(first.llvm.type, 1)
        self.value = first

    @property
    def value(self) -> Value:
        return self._slot.load()

    @value.setter
    def value(self, new: Value) -> None:
        self._slot.store(new)


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in repeat_while(...)` emits its body once, as a while loop."""
    test, body, after = (builder().append_basic_block(name) for name in ("test", "body", "after"))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().llvm, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
    """`for i in loop(...)` emits its body once, as a loop over `range(...)`. The step is positive."""
    index = Variable(start)
    for _ in repeat_while(lambda: index.value < stop):
        current = index.value
        yield current
        index.value = current + step


def vectors(count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """`for i, present in vectors(...)` emits its body twice: as a loop over whole vectors, where `present`
    is None, and for a last, partial one, where it is the number of elements.
    """
    whole = count & -lanes
    for index in loop(0, whole, lanes):
        yield index, None
    with when(whole < count):
        yield whole, count - whole


def clear(start: Pointer, count: Number, lanes: int) -> None:
    """Zero `count` elements, and whatever else their last vector covers."""
    for index in loop(0, count, lanes):
        (start.bits + index).store(constant(0, start.element, lanes))


def when(condition: Value) -> AbstractContextManager[Any]:
    """`with when(...)` emits its body as an if statement."""
    return builder().if_then(condition.llvm)


def either(condition: Value) -> Iterator[bool]:
    """`for holds in either(...)` emits its body twice, as the two arms of an if statement."""
    with builder().if_else(condition.llvm) as arms:
        for holds, arm in zip((True, False), arms, strict=True):
            with arm:
                yield holds


def switch(value: Value, cases: Iterable[int]) -> Iterator[int]:
    """`for case in switch(...)` emits its body once for each case. Any other value runs none of them."""
    after = builder().append_basic_block("after")
    jump = builder().switch(value.llvm, after)
    for case in cases:
        block = builder().append_basic_block("case")
        jump.add_case(I64(case), block)
        builder().position_at_end(block)
        yield case
        builder().branch(after)
    builder().position_at_end(after)


def call_address(address: Value, *arguments: ir.Value) -> Value:
    """Call the C function there, which returns a 32-bit status."""
    signature = ir.FunctionType(I32, [argument.type for argument in arguments])
    return Value(builder().call(builder().inttoptr(address.llvm, signature.as_pointer()), arguments))


class Record:
    """Named 8-byte fields in memory that does not change while the kernel runs."""

    def __init__(self, start: Pointer, fields: dict[str, ir.Type]) -> None:
        self._start, self._fields = start, fields

    def __getattr__(self, name: str) -> Value:
        if name not in self._fields:
            raise AttributeError(f"the kernel has no argument {name!r}")
        field = (self._start + list(self._fields).index(name)).to(self._fields[name]).load()
        field.llvm.set_metadata("invariant.load", builder().module.add_metadata([]))
        return field


def _map_run_time(change: Callable[[Any], Any], argument: Any) -> Any:
    """`argument` with `change` applied to each value, pointer and record in it. Tuples are looked into."""
    if isinstance(argument, tuple):
        items = [_map_run_time(change, item) for item in argument]
        return type(argument)(*items) if hasattr(argument, "_fields") else tuple(items)
    return change(argument) if isinstance(argument, Value | Pointer | Record) else argument


def _rebound(argument: Value | Pointer | Record, parameter: ir.Value) -> object:
    if isinstance(argument, Record):
        return Record(Pointer(parameter, I64), argument._fields)
    return Pointer(parameter, argument.kind) if isinstance(argument, Pointer) else Value(parameter)


def subroutine(emit: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Emit a function of its own, which has all the registers to itself, and call that.

    Values, pointers and records are passed at run time, also from inside a `NamedTuple`. Each set of other
    arguments and of pointers' kinds makes one function.
    """

    @functools.wraps(emit)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> None:
        named = tuple(inspect.signature(emit).bind(*arguments, **keywords).arguments.items())
        passed: list[ir.Value] = []

        def pass_on(argument: Value | Pointer | Record) -> object:
            passed.append(argument._start.llvm if isinstance(argument, Record) else argument.llvm)
            return (Pointer, argument.kind) if isinstance(argument, Pointer) else type(argument)

        key, module = (emit, _map_run_time(pass_on, named)), builder().module
        if key not in module.subroutines:
            signature = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
            function = ir.Function(module, signature, f"{emit.__name__}.{len(module.subroutines)}")
            module.subroutines[key], function.linkage = function, "internal"
            function.attributes.add("noinline")
            parameters = iter(function.args)
            with defining(function):
                inner = dict(_map_run_time(lambda argument: _rebound(argument, next(parameters)), named))
                emit(**inner)  # type: ignore[call-arg]
                builder().ret_void()
        builder().call(module.subroutines[key], passed)

    return call
