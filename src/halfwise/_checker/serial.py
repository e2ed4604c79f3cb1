"""Sums that are kept in half, judged alike on every machine.

Such a kernel keeps one partial sum for each thread, so many cores hide a stall that a smaller machine, or
a larger batch, will meet.
"""

import torch
from torch import Tensor

from .._formats import HALF_DTYPES
from .step import Step, pick

# A half sum of fewer terms than this stays within an operator's bound.
_TERMS = 128


def redo_in_one_thread(step: Step, results: dict[int, Tensor]) -> None:
    """If a long sum is not correctly rounded, overwrite the results with those of a single thread."""
    call, threads = step.call, torch.get_num_threads()
    if threads == 1 or call.written or call.facts.custom or call.facts.product:
        return
    terms = max((tensor.numel() for tensor in call.reals), default=0)
    sums = {at: each for at, each in results.items() if each.numel() * _TERMS <= terms}
    if not any(_is_misrounded(step, at, each) for at, each in sums.items()):
        return
    torch.set_num_threads(1)
    try:
        alone = call.results(call.op(*call.args, **call.kwargs))
    finally:
        torch.set_num_threads(threads)
    for at, each in sums.items():
        each.copy_(alone[at])


def _is_misrounded(step: Step, position: int, actual: Tensor) -> bool:
    if actual.dtype not in HALF_DTYPES or (local := pick(step.local, position, actual)) is None:
        return False
    # Another order of a float32 sum changes only the odd rounding.
    return 4 * int((actual != local.to(actual.dtype)).sum()) > actual.numel()
