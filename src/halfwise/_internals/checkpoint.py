"""Which regions of `checkpoint(..., use_reentrant=False)` a thread is in.

PyTorch has no call that says so. But a region works through a hook on saved tensors, which holds its state.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

_autograd: Any = torch._C._autograd
# The innermost pair of hooks on this thread's saved tensors, or None.
saved_tensor_hooks: Callable[[], Any] = functools.partial(_autograd._top_saved_tensors_default_hooks, True)


class Place(NamedTuple):
    region: object  # the same in the forward pass and in each recomputation
    run: object  # another for each of those
    tensors_saved: int  # so far in this run
    is_recomputed: bool


def places() -> Iterator[Place]:
    """In each region, from the innermost."""
    for pack, _ in _all_hooks():
        if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
            continue
        hook = inspect.unwrap(pack)
        state = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
        if "frame" in state:
            frame = state["frame"].cell_contents
            yield Place(frame, pack, len(frame.weak_holders), False)
        elif "target_frame_ref" in state:
            frame = state["target_frame_ref"].cell_contents()
            yield Place(frame, pack, frame.recomp_counter[state["gid"].cell_contents], True)


def _all_hooks() -> list[Any]:
    """The stack of hooks, from the top. Only the top can be read, so the rest are uncovered for a moment."""
    if not _autograd._saved_tensors_hooks_is_enabled():  # as in compiled code, where none can be put back
        return [top] if (top := saved_tensor_hooks()) else []
    popped = []
    try:
        while hooks := saved_tensor_hooks():
            _autograd._pop_saved_tensors_default_hooks()
            popped.append(hooks)
    finally:
        for hooks in reversed(popped):
            _autograd._push_saved_tensors_default_hooks(*hooks)
    return popped
