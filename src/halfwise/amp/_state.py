"""Record the autocast state of a forward pass, and return to it in the backward pass."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from .._internals.autocast import BUILT_IN_DEVICE_TYPES, all_device_types

T = TypeVar("T")

# Plain tuples, because Dynamo must carry the state from forward to backward as a constant.
DeviceState: TypeAlias = tuple[str, bool, torch.dtype]  # device type, enabled, dtype
State: TypeAlias = tuple[tuple[DeviceState, ...], bool]  # devices, cache enabled


def record_state(ctx: Any) -> None:
    """Keep the present state of every device type on `ctx`, which belongs to one call."""
    devices = [
        (name, torch.is_autocast_enabled(name), torch.get_autocast_dtype(name)) for name in all_device_types()
    ]
    ctx._halfwise_autocast = (tuple(devices), torch.is_autocast_cache_enabled())


def recorded_state(ctx: Any) -> State | None:
    return getattr(ctx, "_halfwise_autocast", None)


def enabled_devices(only: str | None = None) -> list[str]:
    names = all_device_types() if only is None else (only,)
    return [name for name in names if torch.is_autocast_enabled(name)]


def run_without_autocast(device_types: list[str], body: Callable[[], T]) -> T:
    """Run `body` with autocast off on `device_types`, where it is now on."""
    if torch.compiler.is_compiling():
        return _run_traced(
            [(name, False, torch.get_autocast_dtype(name)) for name in device_types], None, body
        )
    try:
        for name in device_types:
            torch.set_autocast_enabled(name, False)
        return body()
    finally:
        for name in device_types:
            torch.set_autocast_enabled(name, True)


def run_in_state(state: State, body: Callable[[], T], only: str | None = None) -> T:
    """Run `body` in a recorded state, on every device type or on `only`."""
    recorded, cache_enabled = state
    devices = [device for device in recorded if only is None or device[0] == only]
    if torch.compiler.is_compiling():
        # The graph may run under any state, so it sets devices that happen to match now, too.
        # `torch.autocast` refuses an out-of-tree backend that is not installed, even to switch it off.
        devices = [device for device in devices if device[1] or device[0] in BUILT_IN_DEVICE_TYPES]
        # A graph cannot clear the cache (see below), so it bypasses it.
        return _run_traced(devices, False, body)

    # `torch.autocast` would cost ten times as much, and checks hardware that forward has already used.
    outer = [
        (name, torch.is_autocast_enabled(name), torch.get_autocast_dtype(name)) for name, _, _ in devices
    ]
    outer_cache_enabled = torch.is_autocast_cache_enabled()
    # Cached weights are looked up by tensor and not by dtype. Inside a region of the other dtype, the
    # body would get that region's copies, and leave its own behind.
    uses_cache = cache_enabled and any(enabled for _, enabled, _ in devices)
    try:
        _switch(outer, devices, cache_enabled, clear_cache=uses_cache)
        return body()
    finally:
        _switch(devices, outer, outer_cache_enabled, clear_cache=uses_cache)


def _switch(
    old: list[DeviceState], new: list[DeviceState], cache_enabled: bool, *, clear_cache: bool
) -> None:
    for before, after in zip(old, new, strict=True):
        if before != after:
            name, enabled, dtype = after
            torch.set_autocast_enabled(name, enabled)
            torch.set_autocast_dtype(name, dtype)
    torch.set_autocast_cache_enabled(cache_enabled)
    if clear_cache:
        torch.clear_autocast_cache()


def _run_traced(devices: list[DeviceState], cache_enabled: bool | None, body: Callable[[], T]) -> T:
    """Compile and export see a change of state only through `torch.autocast`."""
    if not devices:
        return body()
    name, enabled, dtype = devices[0]
    with torch.autocast(name, dtype, enabled, cache_enabled):
        return _run_traced(devices[1:], cache_enabled, body)
