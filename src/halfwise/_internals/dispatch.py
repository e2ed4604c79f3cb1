"""Dispatch keys, registering a kernel on one, and passing a call on."""

import ctypes
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .operators import OpOverload


def key_set(*names: str) -> Any:
    """A set of dispatch keys. They are given by name, because the `DispatchKey` enum lacks some."""
    sets = (torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)) for name in names)
    return functools.reduce(operator.or_, sets)


AFTER_AUTOGRAD: Any = torch._C._after_autograd_keyset
AFTER_BACKEND_SELECT: Any = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
# `raw_repr()` of the keys that a BackendSelect kernel gets when every tensor is dense and on the CPU.
DENSE_CPU_KEYS: int = key_set("CPU", "BackendSelect").raw_repr()
# The same for a kernel of `_to_copy` on ADInplaceOrView.
OUTERMOST_CAST_KEYS: int = key_set("CPU", "BackendSelect", "ADInplaceOrView").raw_repr()
# Those of a BackendSelect kernel where some are sparse.
SPARSE_CPU_KEYS = frozenset(
    key_set(sparse, "BackendSelect", *dense).raw_repr()
    for sparse in ("SparseCPU", "SparseCsrCPU")
    for dense in ((), ("CPU",))
)
# Those that an AutogradCPU kernel gets for dense CPU tensors, and those that lead on to no other hook.
PLAIN_AUTOGRAD_KEYS = frozenset(
    key_set("AutogradCPU", "CPU", *lower).raw_repr() for lower in ((), ("BackendSelect",))
)
PAST_BOTH_HOOKS: Any = key_set("AutogradOther", "CPU")
_CPU_KEY_SET = key_set("CPU")

# Below view tracking too: a result that is a view of a temporary could not be changed in place.
below_autograd: Any = torch._C._AutoDispatchBelowADInplaceOrView
without_autocast: Any = torch._C._DisableAutocast


def redispatcher(op: OpOverload) -> Callable[..., Any]:
    """`op.redispatch`, less one Python frame. It releases the GIL while the kernel runs."""
    return op._handle.redispatch_boxed


def hide_from_dynamo(function: Any, with_callees: bool = True) -> None:
    """Keep Dynamo from compiling a function that PyTorch calls back, or anything that it calls.

    Where part of a compiled function runs eagerly, Dynamo compiles every Python frame that starts, and
    would go on into the planner and LLVM's bindings.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    callees = skip if with_callees else frames._FrameAction.DEFAULT
    code = (function.func if isinstance(function, functools.partial) else function).__code__
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, callees))


def lasting_library(namespace: str, kind: str = "IMPL") -> torch.library.Library:
    """A `Library` whose registrations stay until `remove`, as PyTorch's own do.

    A library otherwise removes them in an exit handler, though a later handler may yet call its operators.
    That gives stock results, or crashes.
    """
    library = torch.library.Library(namespace, kind)
    for reference in weakref.getweakrefs(library):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.detach()
    # A global would be cleared at shutdown, and a later destructor's `a + b` could find a fallback missing.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def remove(library: torch.library.Library) -> None:
    library._destroy()


def register_kernel(
    library: torch.library.Library, op: Any, kernel: Callable[..., Any], key: str, with_keyset: bool = False
) -> None:
    hide_from_dynamo(kernel)
    library.impl(op, kernel, key, with_keyset=with_keyset)


def cpu_kernel(op: OpOverload) -> Callable[..., Any]:
    """PyTorch's own kernel for dense CPU tensors, past every override."""
    return functools.partial(redispatcher(op), _CPU_KEY_SET)


def current_kernel(op: OpOverload, key: str) -> Callable[..., Any]:
    """What now runs on a key, even once it is replaced. It takes the keys first, and holds the GIL."""
    return torch.library.get_kernel(op, key).call_boxed


def keys_after(key: str, keys: Any) -> Any:
    """From a kernel on BackendSelect, ADInplaceOrView or AutogradCPU, the keys that reach PyTorch's own."""
    if key == "ADInplaceOrView":
        return keys & torch._C._after_ADInplaceOrView_keyset
    if key == "BackendSelect":
        return keys & AFTER_BACKEND_SELECT
    # PyTorch registers one autograd kernel for every back end, so it is still there under AutogradOther.
    # While tracing, `keys` also holds keys above autograd, which would lead back to the caller.
    return (keys & AFTER_AUTOGRAD).add(torch._C.DispatchKey.AutogradOther)


def keep_traceable(op: OpOverload) -> None:
    """Let Python's dispatcher, which tracing uses, reach a new kernel on AutogradCPU and go on from it."""
    op._dispatch_cache.clear()  # an earlier trace has left its choice of kernels there
    keys = torch._C.DispatchKey
    # For an operator with a decomposition on Autograd, it would find AutogradOther ambiguous.
    if keys.Autograd in op.py_kernels and keys.AutogradOther not in op.py_kernels:
        op.py_impl(keys.AutogradOther)(op.py_kernels[keys.Autograd])


def as_tensor(number: complex) -> torch.Tensor:
    """A 0-d tensor that holds a number exactly. PyTorch unwraps such tensors for a Python kernel."""
    exact = {float: torch.float64, complex: torch.complex128}.get(type(number))
    if isinstance(number, int) and number > torch.iinfo(torch.int64).max:
        exact = torch.uint64
    return torch.tensor(number, dtype=exact, device="cpu")
