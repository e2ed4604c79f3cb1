"""Modules. They hold parameters and plans, and leave the work to halfwise's operators."""

from ._mlp import MLP
from ._regroup import Regroup
from ._scaled_linear import ScaledLinear, unwrap_quantized

__all__ = ["MLP", "Regroup", "ScaledLinear", "unwrap_quantized"]
