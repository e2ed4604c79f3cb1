"""The mark of the tests that only `make scale` runs."""

import os

import pytest

IS_FULL_SCALE = "HALFWISE_SCALE" in os.environ

at_full_scale = pytest.mark.skipif(not IS_FULL_SCALE, reason="for `make scale`")
