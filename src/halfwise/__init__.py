"""float16 and bfloat16 in PyTorch, fast and right on any machine."""

import importlib
from types import ModuleType

from . import special
from ._accelerate import disable, enable, is_enabled
from ._keep_fp32 import keep_fp32
from ._ops.layer import linear
from ._ops.matmul import matmul
from ._ops.mlp import mlp
from ._ops.regroup import regroup
from ._ops.tabulate import tabulate

__version__ = "0.1.0"

__all__ = [
    "disable",
    "enable",
    "is_enabled",
    "keep_fp32",
    "linear",
    "matmul",
    "mlp",
    "regroup",
    "special",
    "tabulate",
]

_SUBMODULES = ("amp", "compat", "nn", "precision", "testing")


def __getattr__(name: str) -> ModuleType:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
