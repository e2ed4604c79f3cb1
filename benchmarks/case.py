"""What a suite is made of. A suite is a module with `tables()`, which yields each `Table`.

One that also runs on a GPU has `gpu_tables(device)`.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

OURS, STOCK, COPY = "halfwise", "stock half", "plain copy"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The share of a device copy's bandwidth that a GPU kernel should reach, if it only moves memory.
GPU_BANDWIDTH_TARGET = 0.85


def backward_of(function, *inputs):
    """The backward pass alone, to run again and again. The inputs become its leaves."""
    leaves = [x.requires_grad_() for x in inputs]
    output = function(*leaves)
    return functools.partial(torch.autograd.grad, output, leaves, torch.randn_like(output), retain_graph=True)


@dataclass
class Case:
    """One row. Its tensors are made as the row is reached, and dropped after it."""

    name: str
    contenders: dict[str, Callable[[], object]]  # one of them is OURS
    flops: float = 0
    seconds: float = 0.3  # to spend on each contender
    warm_up: float = 0.0025  # see `interleaved`
    measured: dict[str, float] | None = None  # seconds that the suite took itself, in place of contenders


@dataclass
class Table:
    title: str
    cases: Iterable[Case]
    # The least that each row's (peer's time / our time) should be, by the peer's name.
    targets: dict[str, float] = field(default_factory=dict)
    # The same for the geometric mean of the rows.
    mean_targets: dict[str, float] = field(default_factory=dict)
    unit: str = ""  # of each row's `measured`, if that is not a time
    more_is_better: bool = False  # then a ratio is ours over the peer's
