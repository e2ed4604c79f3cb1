"""`custom_fwd` and `custom_bwd`: decorators for the two methods of an `autograd.Function`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .._internals.autograd import tensors_marked_dirty
from ._policy import Policy, cast_call, check_policy, supports_autocast
from ._state import enabled_devices, record_state, recorded_state, run_in_state, run_without_autocast

P = ParamSpec("P")
R = TypeVar("R")

_USE_CLASS_DECORATOR = "decorate the class with @halfwise.amp.autocast_function instead"


@overload
def custom_fwd(
    fwd: Callable[P, R], *, device_type: str | None = None, cast_inputs: Policy | None = None
) -> Callable[P, R]: ...
@overload
def custom_fwd(
    fwd: None = None, *, device_type: str | None = None, cast_inputs: Policy | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def custom_fwd(
    fwd: Callable[..., Any] | None = None,
    *,
    device_type: str | None = None,
    cast_inputs: Policy | None = None,
) -> Callable[..., Any]:
    """Decorate a `Function`'s `forward(ctx, ...)` to cast its inputs and record its autocast state.

    This replaces `torch.amp.custom_fwd`, and takes the same arguments. Use it together with halfwise's
    `custom_bwd`: the pair shares no state with PyTorch's decorators. It can also decorate a module's method
    or a plain function.

    Args:
        fwd: The method, when the decorator has no parentheses.
        device_type: The one device type whose autocast to follow. By default, it follows all of them.
        cast_inputs: `"active"`, `"promote"`, a dtype, or `None` to cast nothing. See `halfwise.amp`.

    Raises:
        TypeError: `fwd` is a class or is not callable, or `cast_inputs` has a wrong type.
        ValueError: `cast_inputs` is an unknown string, or `device_type` is not a string. A device type that
            has no autocast raises when the method is called.

    **Limits.** Use `autocast_function` in these cases:

    - The `setup_context` style raises `TypeError`, because its `forward` has no `ctx` to keep the state on.
    - `create_graph=True` raises `RuntimeError` if an input that requires grad was cast. Autograd cannot see a
      cast made inside `forward`, so second derivatives would lose terms.
    - Forward-mode tangents are not cast.
    """
    only = _device_type_name("custom_fwd", device_type)
    check_policy("custom_fwd", cast_inputs, optional=True)
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    label = _label("custom_fwd", fwd)
    method_name = getattr(fwd, "__name__", None)
    if method_name == "setup_context" and cast_inputs is not None:
        raise TypeError(f"{label}: setup_context runs too late to cast the inputs; {_USE_CLASS_DECORATOR}")
    first_parameter = _first_parameter(fwd)
    is_method = first_parameter in ("self", "cls")
    needs_context = method_name == "forward" and not is_method

    @functools.wraps(fwd)
    def forward(*args: Any, **kwargs: Any) -> Any:
        _check_device_type(label, only)
        # Like PyTorch's, this also decorates a module's method or a plain function, which has no context.
        position = _context_position(args, first_parameter)
        if position is None and needs_context:
            raise TypeError(
                f"{label}: there is no ctx argument to keep the autocast state on; "
                f"for the setup_context style, {_USE_CLASS_DECORATOR}"
            )
        ctx = None if position is None else args[position]

        def run(*args: Any, **kwargs: Any) -> Any:
            if ctx is not None:
                record_state(ctx)
            return fwd(*args, **kwargs)

        if cast_inputs is None or not (device_types := enabled_devices(only)):
            return run(*args, **kwargs)

        start = int(is_method) if position is None else position + 1
        inputs = args[start:]
        cast_args, cast_kwargs = cast_call(cast_inputs, inputs, kwargs, only)
        output = run_without_autocast(device_types, lambda: run(*args[:start], *cast_args, **cast_kwargs))
        # Compiled graphs have no second derivatives, and no hooks on their contexts.
        if not torch.compiler.is_compiling() and isinstance(ctx, torch.autograd.graph.Node):
            _guard_hidden_casts(label, ctx, [*inputs, *kwargs.values()], [*cast_args, *cast_kwargs.values()])
        return output

    return forward


@overload
def custom_bwd(bwd: Callable[P, R], *, device_type: str | None = None) -> Callable[P, R]: ...
@overload
def custom_bwd(
    bwd: None = None, *, device_type: str | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def custom_bwd(
    bwd: Callable[..., Any] | None = None, *, device_type: str | None = None
) -> Callable[..., Any]:
    """Decorate a `Function`'s `backward` so that it runs in the autocast state in which `forward` ran.

    This replaces `torch.amp.custom_bwd`, and takes the same arguments. The state is whether autocast is on,
    its dtype, and its cache setting.

    Args:
        bwd: The method, when the decorator has no parentheses.
        device_type: The one device type whose state to restore. By default, it restores all of them.

    Raises:
        TypeError: `bwd` is a class or is not callable.
        ValueError: `device_type` is not a string. A device type that has no autocast raises in backward.
        RuntimeError: In backward, if `forward` was not decorated with halfwise's `custom_fwd`, and so
            recorded no state.
    """
    only = _device_type_name("custom_bwd", device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    label = _label("custom_bwd", bwd)
    first_parameter = _first_parameter(bwd)

    @functools.wraps(bwd)
    def backward(*args: Any, **kwargs: Any) -> Any:
        _check_device_type(label, only)
        position = _context_position(args, first_parameter)
        state = None if position is None else recorded_state(args[position])
        if state is None:
            raise RuntimeError(
                f"{label}: forward recorded no autocast state; decorate it with "
                f"@halfwise.amp.custom_fwd, or {_USE_CLASS_DECORATOR}"
            )
        return run_in_state(state, lambda: bwd(*args, **kwargs), only)

    return backward


def _guard_hidden_casts(label: str, ctx: Any, originals: list[Any], casts: list[Any]) -> None:
    """Raise wherever autograd's not knowing of a cast would give a wrong result."""
    hidden = [
        (original, cast)
        for original, cast in zip(originals, casts, strict=True)
        if isinstance(original, Tensor) and cast is not original
    ]
    dirty = tensors_marked_dirty(ctx)
    for original, cast in hidden:
        if any(cast is tensor for tensor in dirty):
            raise RuntimeError(
                f"{label}: forward modified an input in place, but that input was a {cast.dtype} copy "
                f"of the caller's {original.dtype} tensor; cast it before the call, or use cast_inputs=None"
            )

    # Only dtypes go into the hook: holding the originals would keep their memory until backward.
    dtypes = [(original.dtype, cast.dtype) for original, cast in hidden if original.requires_grad]
    if not dtypes:
        return

    def refuse_create_graph(gradients: tuple[Tensor | None, ...]) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{label}: an input was cast from {dtypes[0][0]} to {dtypes[0][1]} out of autograd's view, "
                f"so create_graph=True would give wrong second derivatives; {_USE_CLASS_DECORATOR}"
            )

    # A hook and not a check in `custom_bwd`, which a function is free to leave out.
    ctx.register_prehook(refuse_create_graph)


def _context_position(args: tuple[Any, ...], first_parameter: str | None) -> int | None:
    # By name too, because `vmap` and unit tests pass stand-ins for the context.
    if args and (first_parameter == "ctx" or isinstance(args[0], FunctionCtx)):
        return 0
    if len(args) > 1 and first_parameter == "cls" and isinstance(args[1], FunctionCtx):
        return 1
    return None


def _first_parameter(function: Callable[..., Any]) -> str | None:
    try:
        return next(iter(inspect.signature(function).parameters), None)
    except ValueError:  # Built-in functions may have no signature.
        return None


def _label(caller: str, function: object) -> str:
    if isinstance(function, type):
        raise TypeError(
            f"{caller} decorates a method, but {function.__name__} is a class; {_USE_CLASS_DECORATOR}"
        )
    if not callable(function):
        raise TypeError(f"{caller} decorates a method, but got {function!r}; pass options by keyword")
    return f"{caller} on {getattr(function, '__qualname__', function)}"


def _device_type_name(caller: str, device_type: object) -> str | None:
    if device_type is None:
        return None
    if not isinstance(device_type, str):
        # ValueError, as in PyTorch.
        raise ValueError(f"{caller}: device_type must be a string such as 'cuda', but got {device_type!r}")
    return device_type.partition(":")[0]


def _check_device_type(label: str, device_type: str | None) -> None:
    # On each call, because an out-of-tree backend may be imported after the function is defined.
    if device_type is not None and not supports_autocast(device_type):
        raise ValueError(f"{label}: there is no autocast for device_type {device_type!r}")
