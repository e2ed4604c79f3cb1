"""What `cast_inputs` means: which tensors are cast, and to which dtype."""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from .._backends.operands import check_memory
from .._containers import enter, items_of, rebuild, tensors_in
from .._internals.autocast import BUILT_IN_DEVICE_TYPES, all_device_types

Policy: TypeAlias = torch.dtype | Literal["active", "promote"]


def check_policy(caller: str, cast_inputs: object, *, optional: bool) -> None:
    if isinstance(cast_inputs, torch.dtype) or (optional and cast_inputs is None):
        return
    if isinstance(cast_inputs, str) and cast_inputs in ("active", "promote"):
        return
    choices = f'{"None, " if optional else ""}"active", "promote" or a torch.dtype'
    error = ValueError if isinstance(cast_inputs, str) else TypeError
    raise error(f"{caller}: cast_inputs must be {choices}, but got {cast_inputs!r}")


def supports_autocast(device_type: str) -> bool:
    return device_type in BUILT_IN_DEVICE_TYPES or device_type in all_device_types()


def _governing_device(tensor: Tensor, only: str | None = None) -> str | None:
    """The device type whose autocast is on and applies to `tensor`, if there is one.

    As in PyTorch, autocast applies to floating tensors other than float64.
    """
    dtype = tensor.dtype
    if not dtype.is_floating_point or dtype == torch.float64:
        return None
    # Building a `torch.device` would be most of this function's cost.
    device_type = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    if only is not None and device_type != only:
        return None
    return device_type if supports_autocast(device_type) and torch.is_autocast_enabled(device_type) else None


def promoted_dtype(tensors: Iterable[Tensor], only: str | None = None) -> torch.dtype:
    """The dtype that the governed tensors share, or float32, which holds any two exactly."""
    dtypes = [tensor.dtype for tensor in tensors if _governing_device(tensor, only) is not None]
    return dtypes[0] if dtypes and all(dtype == dtypes[0] for dtype in dtypes) else torch.float32


def _new_dtype(tensor: Tensor, target: torch.dtype | None, only: str | None = None) -> torch.dtype | None:
    """The dtype to cast `tensor` to, or None to leave it. No `target` means its device's active dtype."""
    device_type = _governing_device(tensor, only)
    if device_type is None:
        return None
    dtype = torch.get_autocast_dtype(device_type) if target is None else target
    return None if dtype == tensor.dtype else dtype


def cast_tensor(tensor: Tensor, target: torch.dtype | None, only: str | None = None) -> Tensor:
    dtype = _new_dtype(tensor, target, only)
    if dtype is None:
        return tensor
    check_memory(tensor)
    return tensor.to(dtype=dtype)


def cast_call(
    policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any], only: str | None = None
) -> tuple[list[Any], dict[str, Any]]:
    """A Python call's arguments, cast by a policy under the autocast state in force."""
    target = policy if isinstance(policy, torch.dtype) else None
    if isinstance(policy, str) and policy == "promote":
        target = promoted_dtype(tensors_in([args, kwargs]), only)
    cast_args = [_cast_nested(value, target, only) for value in args]
    return cast_args, {name: _cast_nested(value, target, only) for name, value in kwargs.items()}


def _cast_nested(value: Any, target: torch.dtype | None, only: str | None, enclosing: Any = ()) -> Any:
    """`value` with its tensors cast, in containers of the same types; the very same object if none is."""
    if isinstance(value, Tensor):
        return cast_tensor(value, target, only)
    if all(_new_dtype(tensor, target, only) is None for tensor in tensors_in(value, enclosing)):
        return value
    enclosing = enter(value, enclosing)
    return rebuild(value, [_cast_nested(item, target, only, enclosing) for item in items_of(value)])
