"""A wheel, and a git URL, each installed as a user would. `make installs` runs these, which take minutes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not os.environ.get("HALFWISE_INSTALLS"), reason="run by `make installs`")

PROGRAM = """
import torch
import halfwise as hw

def factory():
    return torch.nn.Linear(64, 8), (torch.randn(4, 64),)

if __name__ == "__main__":
    assert hw.is_enabled() and "site-packages" in hw.__file__
    layers = torch.nn.Conv1d(4, 4, 3), torch.nn.LayerNorm(62), torch.nn.Linear(62, 8), hw.nn.MLP([8, 8])
    model, x = torch.nn.Sequential(*layers).half(), torch.randn(32, 4, 64).half()
    output = hw.special.i0(model(x))
    torch.testing.assert_close(torch.compile(model, backend="halfwise")(x), model(x), rtol=0, atol=0.01)
    output.sum().backward()
    torch.testing.assert_close(output.double(), torch.i0(model.double()(x.double())), rtol=0.02, atol=0)
"""


def call(*command, **options):
    finished = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout + finished.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_and_every_command_run_without_a_compiler(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"  # what is committed
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, requirement)
        [requirement] = tmp_path.glob("halfwise-*-py3-none-any.whl")
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    programs, no_compiler = tmp_path / "venv" / "bin", {"CC": "false", "CXX": "false"}
    install = ("install", "--constraint", ROOT / "constraints.txt", requirement)
    call(programs / "pip", *install, env=os.environ | no_compiler, cwd=tmp_path)

    (tmp_path / "program.py").write_text(PROGRAM)
    options = {"cwd": tmp_path, "env": {"PATH": str(programs), "HOME": str(tmp_path), **no_compiler}}
    assert "addmm" in call("halfwise", "run", "--report", "program.py", **options)
    assert "float16" in call("halfwise", "info", **options)
    assert "×" in call("halfwise", "bench", "--dtype", "float16", **options)
    call("halfwise", "check", "program.py:factory", "--json", "a.json", "--html", "a.html", **options)
    assert (tmp_path / "a.json").stat().st_size
    assert "<html" in (tmp_path / "a.html").read_text()
