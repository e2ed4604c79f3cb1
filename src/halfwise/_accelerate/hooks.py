"""The kernels that halfwise puts in PyTorch's dispatcher. Each picks a function by the call's dtype.

A hook stays until exit, since removing one while another thread is inside it crashes the process. Most sit on
the BackendSelect key, below autograd and autocast. There they see backward passes, `inference_mode` and
compiled code, and can hand a call back without holding the GIL. A few replace a back end's own kernel, where
BackendSelect is taken or would cost too many calls.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._backends.cpu.lines import walk
from .._containers import tensors_in
from .._internals import autograd, dispatch, operators
from .._internals.checkpoint import saved_tensor_hooks
from .._internals.numbers import with_numbers_as_tensors
from .._internals.operators import OpOverload
from .._internals.subclasses import are_plain, are_plain_or_lists, call_plainly, plain
from .._process import after_exit_handlers
from .override import Function
from .recomputation import as_in_forward

BELOW_AUTOGRAD, ABOVE_AUTOGRAD = "BackendSelect", "AutogradCPU"
# Where `vmap` breaks some operators up, before either of those.
IN_VMAP = "FuncTorchBatched"
# Just below autograd. The calls that PyTorch's own kernels make skip it, and so pay for no hook there.
# Those on tensors that were made in inference mode skip it too.
OUTERMOST = "ADInplaceOrView"

# The switch.
active = False


class _Thread(threading.local):
    is_serving = False


_thread = _Thread()


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """Serve this thread's calls, whatever the switch says. A compiled graph has the same sums either way."""
    before, _thread.is_serving = _thread.is_serving, True
    try:
        yield
    finally:
        _thread.is_serving = before


def is_serving() -> bool:
    return _thread.is_serving


@dataclass(frozen=True, slots=True)
class Handler:
    function: Function | None
    keys: int | None = dispatch.DENSE_CPU_KEYS  # of the calls that it takes, or None for any
    switched: bool = True  # whether it takes them only under `enable()`
    sparse: Function | None = None  # for calls with a sparse tensor
    # As in `Override`.
    large_only: bool = False
    unrecorded: Function | None = None


_handlers: dict[tuple[OpOverload, str], dict[torch.dtype, Handler]] = {}
_libraries: list[torch.library.Library] = []
_lock = threading.RLock()


@contextlib.contextmanager
def setting_handlers() -> Iterator[None]:
    """The block in which to call `set_handler`."""
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        _libraries[:] = _libraries or [dispatch.lasting_library("aten")]
        yield


def set_handler(
    op: OpOverload, key: str, dtypes: Iterable[torch.dtype], handler: Handler, promotes: bool = False
) -> None:
    """Send an operator's calls in these dtypes to `handler`, in place of any earlier one."""
    if (op, key) not in _handlers:
        handlers: dict[torch.dtype, Handler] = {}
        dispatch.register_kernel(_libraries[0], op, _hook(op, key, handlers, promotes), key, with_keyset=True)
        if key == ABOVE_AUTOGRAD:
            dispatch.keep_traceable(op)
        _handlers[op, key] = handlers
    _handlers[op, key].update(dict.fromkeys(dtypes, handler))


def remove_handler(op: OpOverload, key: str, dtype: torch.dtype) -> None:
    _handlers.get((op, key), {}).pop(dtype, None)


def is_on(asker: Hashable) -> bool:
    """Whether a half call is to be served now."""
    if torch.compiler.is_dynamo_compiling():
        return active
    return _thread.is_serving or (as_in_forward(asker, active) if saved_tensor_hooks() else active)


def _hook(op: OpOverload, key: str, handlers: dict[torch.dtype, Handler], promotes: bool) -> Function:
    """Make the kernel for `op` on `key`.

    Every call of `op` pays for it, on any device, so a call that no handler takes runs no other Python.
    """
    is_last, is_upper = key not in (BELOW_AUTOGRAD, OUTERMOST, ABOVE_AUTOGRAD), key == ABOVE_AUTOGRAD
    hand_back = dispatch.current_kernel(op, key) if is_last else dispatch.redispatcher(op)
    # By a call's keys: making a key set costs as much as the rest of this.
    onward: dict[int, Any] = {}
    types = operators.input_types(op)
    if promotes and types[:2] == ["Tensor"] * 2:
        hand_back = functools.partial(with_numbers_as_tensors, hand_back)
    usual = () if promotes else (torch.Tensor, torch.nn.Parameter)
    is_factory, takes_lists = "Tensor" not in "".join(types), not {"Tensor[]", "Tensor?[]"}.isdisjoint(types)
    dtype_of = _promoted_dtype if promotes else _requested_dtype if is_factory else _first_dtype
    if key == OUTERMOST:
        usual, dtype_of = (), _narrower_dtype
        hand_back = functools.partial(_hand_back_cast, op, hand_back)
    need_no_alias = are_plain if takes_lists else are_plain_or_lists

    def hook(keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
        first, bits = arguments[0], keys.raw_repr()
        is_usual = type(first) in usual
        handler = handlers.get(first.dtype if is_usual else dtype_of(arguments, keywords))
        if handler is not None:
            is_small = handler.large_only and is_usual and first.numel() < walk.MIN_ELEMENTS
            if not is_upper:
                if handler.keys == bits or handler.keys is None:
                    function = None if is_small else handler.function
                else:
                    function = handler.sparse if bits in dispatch.SPARSE_CPU_KEYS else None
            elif bits not in dispatch.PLAIN_AUTOGRAD_KEYS or autograd.is_recording():
                function = handler.function
            elif is_small:
                return hand_back(dispatch.PAST_BOTH_HOOKS, *arguments, **keywords)
            else:
                function = handler.unrecorded or handler.function
            if function and ((active and not saved_tensor_hooks()) or not handler.switched or is_on(hook)):
                if need_no_alias(map(type, (*arguments, *keywords.values()) if keywords else arguments)):
                    result = function(*arguments, **keywords)
                else:
                    result = call_plainly(function, arguments, keywords)
                if result is not None:
                    return result
        if bits not in onward:
            onward[bits] = keys if is_last else dispatch.keys_after(key, keys)
        return hand_back(onward[bits], *arguments, **keywords)

    return hook


def _promoted_dtype(arguments: Sequence[Any], keywords: Any) -> Any:
    return torch.result_type(*map(plain, arguments[:2]))


def _hand_back_cast(op: OpOverload, redispatch: Function, keys: Any, x: Any, /, **keywords: Any) -> Any:
    """`x * 2` casts its 2, which reaches Python as a number. Only a new call takes one for a tensor."""
    if isinstance(x, torch.Tensor):
        return redispatch(keys, x, **keywords)
    with dispatch.below_autograd():
        return op(x, **keywords)


def _narrower_dtype(arguments: Sequence[Any], keywords: Any) -> Any:
    """Of a cast, its 8-bit side if it has one. Its source may be a Python number."""
    target = keywords.get("dtype")
    if target is None or target.itemsize == 1 or not isinstance(arguments[0], torch.Tensor):
        return target
    return plain(arguments[0]).dtype


def _first_dtype(arguments: Sequence[Any], keywords: Any) -> Any:
    """That of the first tensor, which may follow a number or be in a list."""
    found = tensors_in(plain(list(arguments[:2])))
    return found[0].dtype if found else None


def _requested_dtype(arguments: Any, keywords: dict[str, Any]) -> Any:
    """That of a factory's result."""
    return (
        plain(keywords["out"]).dtype
        if "out" in keywords
        else keywords.get("dtype") or torch.get_default_dtype()
    )


def _remove_all() -> None:
    """Remove the hooks. Once Python is shutting down, PyTorch aborts if one returns a tensor."""
    global active
    active = False
    while _libraries:
        dispatch.remove(_libraries.pop())


after_exit_handlers(_remove_all)
