"""Run code in any of PyTorch's reduced-precision modes, on any machine."""

from ._mode import Mode, current, mode
from ._names import NAMES

__all__ = ["NAMES", "Mode", "current", "mode"]
