"""Handing back a call in which a tensor has become a Python number.

PyTorch wraps a number in a 0-d tensor that does not count in type promotion. That reaches a Python kernel
unwrapped, and Python cannot make another.
"""

from collections.abc import Callable
from typing import Any

import torch

from .dispatch import as_tensor


def with_numbers_as_tensors(
    hand_back: Callable[..., Any], keys: Any, /, *operands: Any, **keywords: Any
) -> Any:
    """Where a plain 0-d tensor would count, it gets the dtype of the computation, for the same bits."""
    if all(isinstance(x, torch.Tensor) for x in operands):
        return hand_back(keys, *operands, **keywords)
    # A meta kernel takes no CPU tensor as its dividend.
    device = "meta" if getattr(operands[1], "is_meta", False) else "cpu"
    tensors = [x if isinstance(x, torch.Tensor) else as_tensor(x).to(device) for x in operands]
    dtype = torch.result_type(*operands)
    if not (dtype.is_floating_point or dtype.is_complex or keywords.get("rounding_mode")):
        dtype = torch.get_default_dtype()
    if torch.result_type(*tensors) is dtype:
        return hand_back(keys, *tensors, **keywords)
    if (
        "rounding_mode" in keywords
        and dtype.itemsize == 2
        and dtype.is_floating_point
        and tensors[0] is operands[0]
    ):
        result = hand_back(
            keys, tensors[0], tensors[1].float(), **keywords
        )  # a divisor is not rounded to half
        return result if "out" in keywords else result.to(dtype)
    cast = (x if x is given else x.to(dtype) for x, given in zip(tensors, operands, strict=True))
    return hand_back(keys, *cast, **keywords)
