"""Random samples that are drawn in float32, and must stay inside their support once they are rounded."""

from typing import Any

import torch
from torch import Tensor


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
    # What rounding lost goes to the largest share. Where that cannot grow, it goes to the next.
    for place in shares.topk(2).indices.split(1, -1):
        total = shares.sum(-1, keepdim=True)
        lost = (1 - total).where(total.to(dtype) != 1, 0)
        shares = shares.scatter(
            -1, place, (shares.gather(-1, place) + lost).clamp(least, most).to(dtype).float()
        )
    return shares
