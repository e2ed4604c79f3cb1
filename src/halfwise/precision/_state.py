"""The state that modes change. Flags and the default dtype are the process's; autocast is a thread's."""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._internals import autocast, flags
from .._internals.flags import Flags
from .._internals.onednn import is_enabled as is_onednn_enabled
from .._process import fork_safe_lock
from . import _cuda_autocast, _products
from ._names import Settings

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Snapshot(NamedTuple):
    flags: Flags
    default_dtype: torch.dtype
    autocast: dict[str, tuple[bool, torch.dtype]]  # of this thread, by device type

    @classmethod
    def take(cls) -> "Snapshot":
        autocast = {
            device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in _AUTOCAST_DEVICES
        }
        with _lock:
            return cls(flags.read_flags(), torch.get_default_dtype(), autocast)

    def restore(self) -> None:
        with _lock:
            flags.write_flags(self.flags)
        torch.set_default_dtype(self.default_dtype)
        for device, (enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def settings_in_effect() -> dict[str, Any]:
    """What a `Snapshot` holds, as far as it bears on results, by the names under which users know it."""
    with _lock:
        values = {**flags.flags_in_effect(), "torch.get_default_dtype()": torch.get_default_dtype()}
    for device in _AUTOCAST_DEVICES:
        values[f"torch.is_autocast_enabled({device!r})"] = torch.is_autocast_enabled(device)
        values[f"torch.get_autocast_dtype({device!r})"] = torch.get_autocast_dtype(device)
    return values


@dataclass(eq=False)
class _Block:
    settings: Settings
    emulated: bool
    flags_before: Flags = field(init=False)
    dtype_before: torch.dtype = field(init=False)

    def apply(self) -> None:
        self.flags_before, self.dtype_before = flags.read_flags(), torch.get_default_dtype()
        if self.settings.products:
            flags.request(self.settings.products)
        if self.settings.default_dtype:
            torch.set_default_dtype(self.settings.default_dtype)

    def undo(self) -> None:
        flags.write_flags(self.flags_before)
        torch.set_default_dtype(self.dtype_before)


# The open blocks of all threads, oldest first.
_blocks: list[_Block] = []
_lock = fork_safe_lock()


def hardware_honours(precision: str) -> bool:
    return is_onednn_enabled() and _onednn_honours(precision)


@functools.cache
def _onednn_honours(precision: str) -> bool:
    with _lock:
        _products.emulate(False)
        try:
            return _products.flags_take_effect(precision)
        finally:
            _update_emulation()


def _update_emulation() -> None:
    deciding = [block for block in _blocks if block.settings.products]
    _products.emulate(bool(deciding) and deciding[-1].emulated)


@contextmanager
def process_in(settings: Settings, emulated: bool) -> Iterator[None]:
    block = _Block(settings, emulated)
    with _lock:
        block.apply()
        _blocks.append(block)
    try:
        with _lock:
            _update_emulation()
        yield
    finally:
        if not sys.is_finalizing():  # when an unfinished generator is closed, and PyTorch's setters fail
            _leave(block)


def _leave(block: _Block) -> None:
    with _lock:
        position = _blocks.index(block)
        _blocks.pop(position).undo()
        # Blocks of other threads may outlive this one, and must not bring its settings back at their end.
        for later in _blocks[position:]:
            later.apply()
        _update_emulation()


@contextmanager
def thread_in_autocast(dtype: torch.dtype, cuda_rules: bool) -> Iterator[None]:
    with ExitStack() as undo:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        for device in ("cpu", *([accelerator.type] if accelerator else [])):
            # A mode may span optimizer steps, after which cached copies of the weights would be stale.
            undo.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        if cuda_rules:
            with _lock:
                _cuda_autocast.install()
            # Transformer layers, for one, choose their path by asking about CUDA, whatever the device.
            undo.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
            undo.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
            torch.set_autocast_enabled("cuda", True)
            torch.set_autocast_dtype("cuda", dtype)
        was_emulating = autocast.use_spare_autocast_key(cuda_rules)
        undo.callback(autocast.use_spare_autocast_key, was_emulating)
        if was_emulating and not cuda_rules and not torch.cuda.is_available():
            undo.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
            torch.set_autocast_enabled("cuda", False)
        yield
