"""Modules for halfwise's operators: a fused MLP, a regrouping of embeddings, and an 8-bit linear layer."""

from ._mlp import MLP
from ._regroup import Regroup
from ._scaled_linear import ScaledLinear, unwrap_quantized

__all__ = ["MLP", "Regroup", "ScaledLinear", "unwrap_quantized"]
