"""Where a thread is in a region of `checkpoint(..., use_reentrant=False)`.

PyTorch has no call that says so. But the region works through a hook on saved tensors, which holds its state.
"""

import functools
import inspect
from typing import NamedTuple

import torch

# The innermost pair of hooks on this thread's saved tensors, or None.
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


class Place(NamedTuple):
    region: object  # the same in the forward pass and in each recomputation
    tensors_saved: int  # so far in this pass
    is_recomputed: bool


def current_place() -> Place | None:
    """This thread's place in the innermost checkpointed region, or None if it saves no tensors to one."""
    hooks = saved_tensor_hooks()
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(hooks[0])
    state = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in state:
        frame = state["frame"].cell_contents
        return Place(frame, len(frame.weak_holders), False)
    if "target_frame_ref" in state:
        frame = state["target_frame_ref"].cell_contents()
        return Place(frame, frame.recomp_counter[state["gid"].cell_contents], True)
    return None
