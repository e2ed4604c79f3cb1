"""Make your own autograd functions and operators follow `torch.autocast`, on every device type.

| you have | use |
|---|---|
| a `torch.autograd.Function` | `autocast_function`, on the class |
| a `torch.library` operator | `register_autocast` |
| code written for `torch.amp.custom_fwd` and `custom_bwd` | `custom_fwd` and `custom_bwd` |

## What `cast_inputs` casts

All three take `cast_inputs`, which says what to cast the inputs to under autocast:

- `"active"` is the autocast region's dtype.
- `"promote"` is the dtype that the inputs share, or float32 if they differ.
- A `torch.dtype` is that dtype.

With any of these, the body runs with autocast off. A function may also have `None`, which casts nothing and
leaves the caller's autocast on.

Only floating tensors other than float64 are cast, and only on a device whose autocast is on. These casts do
not use autocast's weight cache, so a weight is cast at each call.

A function's tensors are also cast inside lists, tuples, namedtuples, sets, deques, mappings and dataclasses.
A container is copied only if something in it is cast. The copy has the same type, except that a mapping that
is neither a `dict` nor a `UserDict` becomes a `dict`. Modules, iterators and other objects are passed on
untouched.

## Limits

- A function cannot modify an input in place (`ctx.mark_dirty`) if that input is cast, because the write would
  go to a copy. Eager code raises `RuntimeError`. Compiled code does not check.
- Call the backward of a compiled function outside autocast. If forward ran outside any autocast region and
  backward is called inside one, PyTorch leaves that region on for the backward graph. With
  `backend="aot_eager"`, that casts every product in the graph again.
"""

from ._function import autocast_function
from ._methods import custom_bwd, custom_fwd
from ._operators import register_autocast

__all__ = ["autocast_function", "custom_bwd", "custom_fwd", "register_autocast"]
