"""float16 and bfloat16 in PyTorch, fast and right on any machine."""

import importlib
from typing import TYPE_CHECKING, Any

from . import special
from ._accelerate import disable, enable, is_enabled
from ._keep_fp32 import keep_fp32
from ._ops.layer import linear
from ._ops.matmul import matmul
from ._ops.mlp import mlp
from ._ops.regroup import regroup
from ._ops.tabulate import tabulate

if TYPE_CHECKING:
    from . import amp, compat, nn, optim, precision, testing  # noqa: F401
    from ._checker import CheckError, Finding, Report, Thresholds, check

__version__ = "0.2.0"

__all__ = [
    "CheckError",
    "Finding",
    "Report",
    "Thresholds",
    "check",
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

_SUBMODULES = ("amp", "compat", "nn", "optim", "precision", "testing")
_CHECKER_NAMES = ("CheckError", "Finding", "Report", "Thresholds", "check")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _CHECKER_NAMES:
        return getattr(importlib.import_module(f"{__name__}._checker"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list({*globals(), *_SUBMODULES, *_CHECKER_NAMES})
