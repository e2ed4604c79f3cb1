"""Autocast for `torch.library` operators."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compile_cache
from .._containers import tensors_in
from .._internals.autocast import DISPATCH_KEYS, skip_autocast_keys
from .._internals.dispatch import lasting_library, register_kernel
from .._internals.operators import (
    CustomOpDef,
    OpOverload,
    OpOverloadPacket,
    has_kernel,
    overload_of,
    tensor_arguments,
)
from ._policy import Policy, cast_tensor, check_policy, promoted_dtype


class _Rule(NamedTuple):
    op: OpOverload
    promote: bool
    dtype: torch.dtype | None
    positions: tuple[int, ...]
    keywords: tuple[str, ...]


# By operator name. Kernels look their rule up on each call and are never unregistered, because
# removing a kernel while another thread is inside it crashes the process.
_rules: dict[str, _Rule] = {}


def register_autocast(
    op: OpOverload | OpOverloadPacket | CustomOpDef | str, cast_inputs: Policy = "active"
) -> None:
    """Make a `torch.library` operator follow autocast, on every device type.

    Under autocast, the operator's inputs are cast, and it then runs with autocast off. That covers `Tensor`,
    `Tensor?`, `Tensor[]` and `Tensor?[]` arguments, including keyword-only ones. An argument that the
    operator mutates is never cast, so the write reaches the caller's tensor.

    This governs forward only. A formula given to `register_autograd` sees the cast inputs. Like PyTorch's own
    formulas, it runs in the autocast state of whoever calls `backward`.

    Calling this again for an operator replaces its `cast_inputs`. Code that is already compiled keeps the old
    one.

    Args:
        op: The result of `torch.library.custom_op`, an operator under `torch.ops`, or a name such as
            `"mylib::scale"` or `"mylib::scale.overload"`. If there are several overloads, name one.
        cast_inputs: `"active"`, `"promote"` or a dtype. See `halfwise.amp`.

    Raises:
        TypeError: `op` is not an operator or a name, or `cast_inputs` has a wrong type.
        ValueError: The operator is unknown, needs an overload's name, takes no tensors, or has an autocast
            kernel from elsewhere. Or `cast_inputs` is an unknown string.
    """
    check_policy("register_autocast", cast_inputs, optional=False)
    overload = _resolve(op)
    name = overload.name()
    arguments = tensor_arguments(overload)
    if not arguments:
        raise ValueError(f"register_autocast: {name} takes no tensors, so autocast never sees its calls")
    is_new = name not in _rules
    if is_new and (taken := [key for key in DISPATCH_KEYS if has_kernel(overload, key)]):
        raise ValueError(f"register_autocast: {name} already has an autocast kernel for {', '.join(taken)}")

    # A write into a cast copy would never reach the caller's tensor.
    read_only = [argument for argument in arguments if not argument.mutated]
    _rules[name] = _Rule(
        overload,
        promote=cast_inputs == "promote",
        dtype=cast_inputs if isinstance(cast_inputs, torch.dtype) else None,
        positions=tuple(argument.position for argument in read_only if not argument.keyword_only),
        keywords=tuple(argument.name for argument in read_only if argument.keyword_only),
    )
    if not (is_new and overload.namespace == "halfwise"):  # those change only with the release
        _compile_cache.depend_on(name, lambda: cast_inputs)
    if is_new:
        library = lasting_library(overload.namespace)
        kernel = _autocast_kernel(name)
        for key in DISPATCH_KEYS:
            register_kernel(library, overload, kernel, key)


def _autocast_kernel(name: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        op, promote, dtype, positions, keywords = rule = _rules[name]
        if promote:
            dtype = promoted_dtype(_tensors_to_cast(rule, args, kwargs))
        # The dispatcher leaves out keywords, and trailing arguments, that have their default value.
        cast_args = list(args)
        for position in positions:
            if position < len(args):
                cast_args[position] = cast_argument(args[position], dtype)
        for keyword in keywords:
            if keyword in kwargs:
                kwargs[keyword] = cast_argument(kwargs[keyword], dtype)
        with skip_autocast_keys():
            return op(*cast_args, **kwargs)

    return kernel


def cast_argument(value: Any, target: torch.dtype | None) -> Any:
    """An operator's argument as autocast would pass it on. No `target` means the active dtype."""
    if isinstance(value, Tensor):
        return cast_tensor(value, target)
    if isinstance(value, list):
        return [cast_argument(item, target) for item in value]
    return value


def _tensors_to_cast(rule: _Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    positional = [args[position] for position in rule.positions if position < len(args)]
    return tensors_in([*positional, *(kwargs.get(keyword) for keyword in rule.keywords)])


def _resolve(op: object) -> OpOverload:
    if isinstance(op, str):
        op = _look_up(op)
    if isinstance(op, OpOverload):
        return op
    if isinstance(op, CustomOpDef):
        return overload_of(op)
    if isinstance(op, OpOverloadPacket):
        overloads = op.overloads()
        if len(overloads) != 1:
            raise ValueError(f"register_autocast: {op} has the overloads {overloads}; pass one of them")
        return getattr(op, overloads[0])
    raise TypeError(
        "register_autocast: op must be a torch.library operator or its qualified name, but got "
        f"{op!r}; for an autograd.Function, use halfwise.amp.autocast_function"
    )


def _look_up(qualified_name: str) -> OpOverload | OpOverloadPacket:
    namespace, _, rest = qualified_name.partition("::")
    name, _, overload = rest.partition(".")
    if not namespace or not name:
        raise ValueError(
            f"register_autocast: expected a name like 'mylib::scale', but got {qualified_name!r}"
        )
    try:
        packet = getattr(getattr(torch.ops, namespace), name)
        return getattr(packet, overload) if overload else getattr(packet, "default", packet)
    except AttributeError:
        raise ValueError(f"register_autocast: no operator named {qualified_name!r} is defined") from None
