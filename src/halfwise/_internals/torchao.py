"""The insides of torchao's quantized weights. torchao itself is never imported."""

import sys
from typing import Any

import torch

from .._formats import BYTE_DTYPES

_CLASSES = ("Int8Tensor", "Float8Tensor")


def is_weight_only(weight: Any) -> bool:
    """Whether its layer multiplies by `weight.qdata`, with `weight.scale` for the tensor or for each row."""
    if (
        type(weight).__name__ not in _CLASSES
        or weight.qdata.dtype not in BYTE_DTYPES
        or weight.qdata.dim() != 2
    ):
        return False
    changes_input = weight.act_quant_kwargs is not None or getattr(weight, "act_pre_scale", None) is not None
    return not changes_input and weight.scale.shape in ((), (1, 1), (len(weight.qdata), 1))


def handler_tables() -> list[dict[Any, Any]]:
    """Each class's `__torch_function__` handlers that include `linear`, once the program has imported it."""
    classes = [getattr(sys.modules.get("torchao.quantization"), name, None) for name in _CLASSES]
    tables = [getattr(cls, "_TORCH_FN_TABLE", {}).get(cls, {}) for cls in classes]
    return [table for table in tables if torch.nn.functional.linear in table]
