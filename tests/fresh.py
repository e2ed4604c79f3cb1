"""Running code in a new process."""

import os
import subprocess
import sys
import textwrap


def run(*arguments, expect=0, cwd=None, **environment):
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
    )
    assert finished.returncode == expect, finished.stdout + finished.stderr
    return finished


def run_python(code, **options):
    return run("-c", textwrap.dedent(code), **options)
