"""A user's program, in a process of its own, with halfwise's kernels serving every call."""

import textwrap
from pathlib import Path

from tests.fresh import run

ROOT = Path(__file__).parents[2]

_START = f"""
import os, sys
sys.path.append({str(ROOT)!r})
import torch
torch.backends.mkldnn.enabled = False
import halfwise as hw
from tests.faults import jobs
"""


def run_program(folder, code, **options):
    script = folder / "program.py"
    script.write_text(_START + textwrap.dedent(code))
    return run(script, **options)
