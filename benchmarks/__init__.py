"""The benchmark: `python -m benchmarks --help`."""

import os

# OpenBLAS's idle threads would spin for 2²⁸ cycles, on cores that the next contender needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "24")
