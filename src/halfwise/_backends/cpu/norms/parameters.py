"""A norm's parameters and statistics, which are half like its input, or else all float32."""

import torch


def statistics_dtype(
    x: torch.Tensor, shape: tuple[int, ...], *parameters: torch.Tensor | None
) -> torch.dtype | None:
    """The parameters' dtype, which the statistics get too. None unless they are valid, and of this shape."""
    dtype = None
    for each in parameters:
        if each is not None:
            dtype = dtype or each.dtype
            if each.dtype is not dtype or each.shape != shape:
                return None
    return dtype or x.dtype if dtype in (None, x.dtype, torch.float32) else None
