"""Decorators and assertions for tests of reduced precision.

The three `..._on_and_off` decorators have the signatures of PyTorch's private helpers. They run a test first
at full precision, and then at reduced precision. The reduced run happens on every machine, and a failure
names its mode.

- They work on pytest functions and on `unittest.TestCase` methods. Decorating a class, a generator or a
  coroutine function raises `TypeError`.
- If the test has a `self`, then `self.precision` holds the decorator's tolerance during a reduced run.
- Fixtures and `setUp` run once for all the runs.
- Stacked decorators give one `ieee` run, and then each decorator's reduced runs.
- `self.subTest` gains the parameter `precision_mode`.
"""

from ._decorators import (
    bf32_is_not_fp32,
    bf32_off,
    bf32_on,
    bf32_on_and_off,
    reduced_f32_on_and_off,
    tf32_on_and_off,
)
from ._ulps import assert_within_ulps

__all__ = [
    "assert_within_ulps",
    "bf32_is_not_fp32",
    "bf32_off",
    "bf32_on",
    "bf32_on_and_off",
    "reduced_f32_on_and_off",
    "tf32_on_and_off",
]
