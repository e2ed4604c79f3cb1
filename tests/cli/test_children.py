"""Processes that a program under `halfwise run` starts."""

import os
import subprocess
import sys
from pathlib import Path

from halfwise._cli import startup
from tests.fresh import run

SPAWNING = """
import importlib.util, multiprocessing, subprocess, sys

def work(calls):
    importlib.util.find_spec("torch")  # looking is not importing
    import halfwise, torch
    for _ in range(calls):
        torch.ones(2, dtype=torch.float16).cumsum(0)
    print(halfwise.is_enabled(), flush=True)

if __name__ == "__main__":
    work(3)
    for calls, method in ((5, "spawn"), (7, "fork")):
        child = multiprocessing.get_context(method).Process(target=work, args=(calls,))
        child.start()
        child.join()
    code = "import sys, sitecustomize as s; print('torch' in sys.modules, s.OWNER, '_cli' in str(sys.path))"
    subprocess.run([sys.executable, "-c", code], check=True)
    sys.exit(5)
"""


def test_children_are_enabled_and_report_their_own_calls(tmp_path):
    (tmp_path / "program.py").write_text(SPAWNING)
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'user'")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    finished = run("-m", "halfwise", "run", "--report", tmp_path / "program.py", PYTHONPATH=path, expect=5)
    assert finished.stdout.splitlines() == ["True"] * 3 + ["False user False"]
    assert [line.split()[2] for line in finished.stderr.splitlines() if "  cumsum " in line] == [
        "5",
        "7",
        "3",
    ]
    assert finished.stderr.count("halfwise report, process") == 2


def test_a_python_that_lacks_halfwise_says_so_and_runs(tmp_path):
    (tmp_path / "torch.py").touch()
    environment = {"PYTHONPATH": str(Path(startup.__file__).parent), "HALFWISE_RUN": "enable"}
    command = [sys.executable, "-S", "-c", "import sitecustomize, torch; print('ran')"]
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (finished.returncode, finished.stdout) == (0, "ran\n")
    assert "runs without halfwise: No module named 'halfwise'" in finished.stderr
