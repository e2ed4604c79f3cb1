"""Optimizers that do not lose small updates to bfloat16 and float16 weights.

`AdamW`, `Adam` and `SGD` are subclasses of PyTorch's optimizers. For a half parameter, a step computes in
float32, and rounds the weight and its state stochastically: up or down at random, with no bias. Parameters of
other dtypes get PyTorch's own step. So do all parameters if `differentiable=True`.

On a CPU, a step is one pass, with no temporary tensor. Other devices use plain PyTorch operators, on a
million elements at a time.

## State and checkpoints

The state is bfloat16, even for float16 weights, because it needs float32's range. Adam's state takes 4 bytes
a parameter, or 6 with `amsgrad`.

A saved state has PyTorch's layout, with a `seed` added to each group. `SGD` also adds a `step` for each
parameter. State saved by `torch.optim` loads too.

## Repeatable runs

The random bits depend only on `seed`, the step, the parameter's position in the optimizer, and the element.
PyTorch's generator is not used. So:

- A run repeats exactly, with any number of threads.
- DDP's replicas stay identical, if they have the same `seed`.
- Resuming from `state_dict()` gives the same bits as not stopping.

## PyTorch's optimizers under `enable()`

Under `halfwise.enable()`, `torch.optim.AdamW`, `Adam` and `SGD` take the same step for half CPU parameters.
Their state keeps PyTorch's layout and dtypes, which has two effects:

- float16 state cannot hold the square of a small gradient. The weights stay finite, but Adam's steps have the
  wrong size. One warning tells you to use `halfwise.optim`.
- `SGD` does not save a count of its steps, so a resumed run draws other random bits.

Any other optimizer gets one warning if a step leaves over three quarters of a sample of its half weights
unchanged. That is tested at steps 4, 16, 64 and so on.
"""

from ._average import lerp_
from ._optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "lerp_"]
