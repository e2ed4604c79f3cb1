"""`autocast_function`: autocast for a whole `autograd.Function` class.

Casts are in view of autograd only if they happen before `Function.apply`. Overriding `apply` would
do that in eager mode, but Dynamo never runs a `Function`'s own `apply`, so compiled code would
silently skip the casts. The decorator therefore builds two classes: a subclass of the user's that
carries the state from forward to backward, and a facade that is no `Function`, whose `apply` casts.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.autograd import Function

from ._policy import Policy, cast_call, check_policy
from ._state import enabled_devices, record_state, recorded_state, run_in_state, run_without_autocast

F = TypeVar("F", bound=type[Function])


@overload
def autocast_function(cls: F, /, *, cast_inputs: Policy | None = None) -> F: ...
@overload
def autocast_function(policy: Policy | None, /) -> Callable[[F], F]: ...
@overload
def autocast_function(*, cast_inputs: Policy | None = None) -> Callable[[F], F]: ...
def autocast_function(first: Any = None, /, *, cast_inputs: Policy | None = None) -> Any:
    """Decorate an `autograd.Function` class so that it follows autocast, in forward and in backward.

    Each call records the autocast state in which its forward ran: on or off, the dtype, and the cache
    setting. Backward runs in that state wherever it is called, even inside a region of the other dtype.
    Autograd sees the casts, so higher derivatives are right, and forward-mode tangents are cast too.

    The class may use either style, `forward(ctx, ...)` or `setup_context`. Both work under checkpointing,
    `torch.compile(fullgraph=True)` and `torch.export`. PyTorch allows `torch.func` only for the
    `setup_context` style.

    Args:
        first: The class, when the decorator has no parentheses. It may also be `cast_inputs`, given by
            position.
        cast_inputs: `"active"`, `"promote"`, a dtype, or `None` to cast nothing. See `halfwise.amp`.

    Returns:
        A class with the original's name, `apply`, methods and constants.

    Raises:
        TypeError: The class is not a `Function` or is already decorated, or `cast_inputs` has a wrong type.
        ValueError: `cast_inputs` is an unknown string.

    **Inheriting.** The result is not a subclass of `Function`. That is because `torch.compile` skips a
    `Function`'s own `apply`, and would skip the casts with it. The original class is the result's
    `__wrapped__`. To inherit from the class or patch its methods, use the original, and decorate what you
    make. Inside the class, call a base's method as `Base.forward(...)`, since `super(Name, Name)` does not
    find it.
    """
    if isinstance(first, (str, torch.dtype)) and cast_inputs is None:
        first, cast_inputs = None, cast(Policy, first)
    check_policy("autocast_function", cast_inputs, optional=True)

    def decorate(cls: Any) -> type:
        if isinstance(cls, type) and issubclass(cls, _Facade):
            raise TypeError(f"autocast_function: {cls.__name__} is already decorated")
        if not (isinstance(cls, type) and issubclass(cls, Function)):
            raise TypeError(
                f"autocast_function decorates a subclass of torch.autograd.Function, but got {cls!r}"
            )
        return _facade(cls, _casting_apply(_with_state(cls), cast_inputs))

    return decorate if first is None else decorate(first)


class _FacadeType(type):
    def __setattr__(cls, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # A class method reads its settings from the real class, and not through the decorated name.
        if not (name.startswith("__") or hasattr(Function, name)):
            setattr(vars(cls)["__wrapped__"], name, value)


class _Facade(metaclass=_FacadeType):
    """What a decorated class becomes."""

    def __init_subclass__(cls) -> None:
        # A subclass would inherit an `apply` that ignores its methods.
        for base in cls.__bases__:
            if base is not _Facade and issubclass(base, _Facade):
                raise TypeError(
                    f"{cls.__name__} cannot inherit from {base.__name__}, which autocast_function has "
                    f"decorated; inherit from {base.__name__}.__wrapped__ and decorate {cls.__name__}"
                )


def _facade(cls: type[Function], apply: Callable[..., Any]) -> type:
    # Code in the class reaches its own helpers and constants through the decorated name.
    members = {
        name: member
        for base in reversed(cls.__mro__)
        if base not in Function.__mro__
        for name, member in vars(base).items()
        if not name.startswith("__")
    }
    # Pickle finds `apply` by these names.
    apply.__module__, apply.__qualname__ = cls.__module__, f"{cls.__qualname__}.apply"
    members.update(_identity(cls), apply=staticmethod(apply), __wrapped__=cls)
    return _FacadeType(cls.__name__, (_Facade,), members)


def _identity(cls: type) -> dict[str, Any]:
    return {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}


def _overrides(cls: type[Function], name: str) -> bool:
    return inspect.getattr_static(cls, name) is not inspect.getattr_static(Function, name)


def _with_state(cls: type[Function]) -> type[Function]:
    """A subclass whose backward runs in the autocast state of its forward."""
    members = _identity(cls)
    # `setup_context` runs straight after `forward`, in the same state.
    name = "setup_context" if _overrides(cls, "setup_context") else "forward"
    members[name] = staticmethod(_recording(getattr(cls, name)))
    for name in ("backward", "vjp"):
        if _overrides(cls, name):
            members[name] = staticmethod(_restoring(getattr(cls, name)))
    return cast(type[Function], type(cls.__name__, (cls,), members))


def _recording(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def recording(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        record_state(ctx)
        return method(ctx, *args, **kwargs)

    return recording


def _restoring(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def restoring(ctx: Any, *gradients: Any) -> Any:
        state = recorded_state(ctx)
        assert state is not None
        return run_in_state(state, lambda: method(ctx, *gradients))

    return restoring


def _casting_apply(function: type[Function], policy: Policy | None) -> Callable[..., Any]:
    class_name = function.__name__
    by_position = _positional_binder(function)

    def apply(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = by_position(args, kwargs)
        if policy is None or not (device_types := enabled_devices()):
            return function.apply(*args, **kwargs)
        cast_args, cast_kwargs = cast_call(policy, args, kwargs)
        output = run_without_autocast(device_types, lambda: function.apply(*cast_args, **cast_kwargs))
        if not torch.compiler.is_compiling():
            _refuse_lost_writes(class_name, args, cast_args, output)
        return output

    return apply


Call = tuple[tuple[Any, ...], dict[str, Any]]


def _positional_binder(function: type[Function]) -> Callable[[tuple[Any, ...], dict[str, Any]], Call]:
    """A function that moves a call's keywords to their positions.

    Autograd tracks only positional arguments, and cannot read their names through a wrapper.
    """
    has_setup_context = _overrides(function, "setup_context")
    positional_kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [
        p for p in inspect.signature(function.forward).parameters.values() if p.kind in positional_kinds
    ]
    if _overrides(function, "apply"):
        parameters = []  # Its own `apply` need not have forward's signature.
    elif not has_setup_context:
        parameters = parameters[1:]
    names = tuple(p.name for p in parameters)
    defaults = {p.name: p.default for p in parameters if p.default is not inspect.Parameter.empty}

    def by_position(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        # `setup_context` is given the defaults too. Eager mode would add them, but Dynamo would not.
        if len(args) >= len(names) or not (kwargs or has_setup_context):
            return args, kwargs
        rest = dict(kwargs)
        for name in names[len(args) :]:
            if name in rest:
                args = (*args, rest.pop(name))
            elif name in defaults and (rest or has_setup_context):
                args = (*args, defaults[name])
            else:
                break
        return args, rest

    return by_position


def _refuse_lost_writes(class_name: str, originals: tuple[Any, ...], casts: list[Any], output: Any) -> None:
    # Autograd returns an input itself, and not a view of it, only if it was marked dirty.
    for result in output if isinstance(output, tuple) else (output,):
        for position, (original, copy) in enumerate(zip(originals, casts, strict=True)):
            if result is copy and copy is not original and isinstance(copy, Tensor):
                raise RuntimeError(
                    f"{class_name}: forward modified argument {position} in place, but that was a "
                    f"{copy.dtype} copy of the caller's {original.dtype} tensor; cast it before the call, "
                    "or use cast_inputs=None"
                )
