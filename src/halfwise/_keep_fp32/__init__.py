"""`keep_fp32`: chosen modules of a half-precision model in float32."""

from .handle import Kept, extra_bytes, keep_fp32

__all__ = ["Kept", "extra_bytes", "keep_fp32"]
