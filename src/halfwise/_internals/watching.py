"""A dispatch key on which every operator can be watched, without changing the path that a call takes.

A dispatch mode would turn off `torch.compile` and the fast paths of composite operators, and the profiler has
room for one user. PyTorch keeps this key for an extension, and has no kernels on it. No tensor carries it, so
only a thread that includes it is watched.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .dispatch import as_tensor, key_set, redispatcher
from .operators import OpOverload, is_view, operator, takes_numbers

KEY = "DeferredInit"

_C: Any = torch._C
_KEY = _C._dispatch_key_parse(KEY)
_BELOW = _C._dispatch_keyset_full_after(_KEY)
# These answer a call by making others, which pass the watch again. Those of a dispatch mode do not.
_REWRITING_BITS: int = key_set("AutocastCPU", "FuncTorchDynamicLayerBackMode", "Batched", "Fake").raw_repr()
_OWN_KERNELS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
# They touch no element, though their schemas do not say so.
_FREE = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "unsafe_split",
    "_local_scalar_dense",
    "resize_",
    "set_",
    "is_",
    "_has_same_storage_numel",
)

unwatched: Callable[[], Any] = functools.partial(_C._ExcludeDispatchKeyGuard, key_set(KEY))
# Reading a tensor's dtype would otherwise call the program's `__torch_function__`.
unseen_by_torch_function: Callable[[], Any] = _C.DisableTorchFunction


def key_is_free() -> bool:
    return not _C._dispatch_has_backend_fallback(_KEY)


def watch_this_thread(watched: bool) -> None:
    """Switch the key for this thread, and for the backward passes that it starts."""
    _C._dispatch_tls_set_dispatch_key_included(_KEY, watched)


def working_operators(namespaces: tuple[str, ...]) -> Iterator[OpOverload]:
    """The operators that compute on the CPU: not views, nor composites, whose parts are dispatched too."""
    for qualified in _C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace not in namespaces or name.startswith(_FREE):
            continue
        computes = any(_C._dispatch_has_kernel_for_dispatch_key(qualified, key) for key in _OWN_KERNELS)
        if computes and not is_view(op := operator(namespace, name)):
            yield op


def will_be_rewritten(op: OpOverload, keys: Any) -> bool:
    """Whether the watch will see other calls in place of this one. `keys` lacks those that `op` skips."""
    return bool(keys.raw_repr() & _REWRITING_BITS) and not takes_numbers(op)


def continuation(op: OpOverload) -> Callable[..., Any]:
    """From a kernel on the key, the rest of the call. It takes the kernel's key set and arguments."""
    redispatch = redispatcher(op)
    places = [i for i, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]
    wraps_numbers = takes_numbers(op)

    def go_on(keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # The 1 of `x + 1` is a tensor that reaches Python as a number. Only a new call wraps it again.
        numbers = [i for i in places if i < len(arguments) and isinstance(arguments[i], _NUMBERS)]
        if not numbers:
            return redispatch(keys & _BELOW, *arguments, **keywords)
        with unseen_by_torch_function(), unwatched():
            if not wraps_numbers:  # such a tensor has escaped, as a constant of a TorchScript trace does
                arguments = tuple(as_tensor(x) if i in numbers else x for i, x in enumerate(arguments))
            return op(*arguments, **keywords)

    return go_on
