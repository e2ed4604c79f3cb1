"""Modules. They hold parameters and plans, and leave the work to halfwise's operators."""

from ._mlp import MLP
from ._regroup import Regroup

__all__ = ["MLP", "Regroup"]
