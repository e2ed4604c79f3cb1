"""`keep_fp32`: chosen modules of a half-precision model in float32."""

from .handle import Kept, keep_fp32
from .selection import extra_bytes

__all__ = ["Kept", "extra_bytes", "keep_fp32"]
