"""Replacements for parts of apex, FBGEMM and TorchRec, with the same signatures.

They run on halfwise's operators, and import none of those libraries.
"""

from . import apex, fbgemm, torchrec

__all__ = ["apex", "fbgemm", "torchrec"]
