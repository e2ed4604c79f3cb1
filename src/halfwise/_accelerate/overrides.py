"""Taking over ATen operators. Overrides are registered once and then switched by a flag.

They are never removed: destroying one while another thread is inside it crashes the process. They sit on
the BackendSelect key, below autograd and autocast, so they see backward passes, `inference_mode` and
compiled code, and can hand a call back without holding the GIL.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._internals import dispatch
from .._internals.dispatch import OpOverload

# Takes the operator's arguments, all dense CPU tensors. Returns the result, or None to leave it to PyTorch.
Server = Callable[..., Any]

active = False

_pending: list[Callable[[torch.library.Library], None]] = []
_libraries: list[torch.library.Library] = []


def at_first_enable(register: Callable[[torch.library.Library], None]) -> None:
    """Put off a registration, so that importing halfwise changes nothing in PyTorch."""
    _pending.append(register)


def take_over(op: OpOverload, serve: Server) -> None:
    at_first_enable(lambda library: library.impl(op, _kernel(op, serve), "BackendSelect", with_keyset=True))


def install() -> None:
    if not _pending:
        return
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        while _pending:
            _pending.pop(0)(library)


def _kernel(op: OpOverload, serve: Server) -> Callable[..., Any]:
    redispatch, dense_cpu = dispatch.redispatcher(op), dispatch.DENSE_CPU_KEYS

    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        if active and keys.raw_repr() == dense_cpu:
            result = serve(*arguments, **keywords)
            if result is not None:
                return result
        return redispatch(keys & dispatch.AFTER_BACKEND_SELECT, *arguments, **keywords)

    return kernel
