"""Random samples that are drawn in float32, and must stay inside their support once they are rounded."""

from typing import Any

import torch
from torch import Tensor

from .._internals.interception import is_watched
from .._internals.tensors import is_plain_cpu


def positive(op: Any, dtype: torch.dtype, *arguments: Any, **keywords: Any) -> Tensor:
    limits = torch.finfo(dtype)
    return op(*arguments, **keywords).clamp(limits.tiny, limits.max)


def on_the_simplex(op: Any, dtype: torch.dtype, *arguments: Any, **keywords: Any) -> Tensor:
    """Shares strictly between 0 and 1, whose sum rounds to 1."""
    limits = torch.finfo(dtype)
    least, most = limits.tiny * limits.eps, 1 - limits.eps / 2
    shares = op(*arguments, **keywords)
    if shares.shape[-1] < 2:
        return shares
    shares = shares.clamp(least, most).to(dtype).float()
    # What rounding lost goes to the largest share that can take it. Two steps do, as only one can be near 1.
    for _ in range(2):
        total = shares.sum(-1, keepdim=True)
        lost = (1 - total).where(total.to(dtype) != 1, 0)
        if is_plain_cpu(lost) and not is_watched() and not lost.any():
            break
        share, place = (shares * ((shares < most) | (lost < 0))).max(-1, keepdim=True)
        shares = shares.scatter(-1, place, (share + lost).clamp(least, most).to(dtype).float())
    return shares
