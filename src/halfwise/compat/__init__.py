"""Other libraries' signatures over halfwise's operators. None of those libraries is imported."""

from . import apex, fbgemm, torchrec

__all__ = ["apex", "fbgemm", "torchrec"]
