"""Installations that cannot be written, and ones that change."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

import halfwise as hw
from tests.faults.program import run_program
from tests.fresh import run_python

NOBODY = 65534


def install(folder):
    source = Path(hw.__file__).parent
    shutil.copytree(source, folder / "halfwise", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.mark.skipif(not hasattr(os, "setuid"), reason="needs POSIX users")
def test_a_read_only_installation_and_home_with_numba_switched_off():
    with tempfile.TemporaryDirectory() as name:  # other users cannot enter pytest's folders
        folder = Path(name)
        install(folder)
        files = sorted(folder.rglob("*"))
        for path in (folder, *files):
            path.chmod(0o555)
        finished = run_python(
            f"""
            import os, torch, halfwise as hw
            if os.getuid() == 0:  # whom no permission stops
                os.setuid({NOBODY})
            assert hw.__file__.startswith({name!r}) and not os.access({name!r}, os.W_OK)
            torch.backends.mkldnn.enabled = False
            a, x = torch.ones(40, 40).half(), torch.linspace(-4, 4, 1 << 14).half()
            with hw.enable():
                assert (a @ a).eq(40).all() and torch.equal(x.tanh(), x.double().tanh().half())
            """,
            **dict.fromkeys(("PYTHONPATH", "HOME"), name),
            **dict.fromkeys(("HALFWISE_CACHE_DIR", "XDG_CACHE_HOME"), ""),
            PYTHONDONTWRITEBYTECODE=1,
            NUMBA_DISABLE_JIT=1,
        )
        assert finished.stderr == ""
        assert sorted(folder.rglob("*")) == files


@pytest.mark.parametrize(("changed", "builds"), [("_sizes.py", 2), ("_ops/define.py", 1)])
def test_an_upgrade_while_a_process_runs(tmp_path, changed, builds):
    """The old process compiles only after the upgrade. The new one reuses its code if no kernel changed."""
    install(tmp_path)
    program = """
        with open(os.path.join(os.path.dirname(hw.__file__), {!r}), "a") as source:
            source.write({!r})
        hw.enable()
        jobs.check(["indexed sum"])
        print(torch.compiler.config.cache_key_tag)
    """
    settings = {"PYTHONPATH": tmp_path, "HALFWISE_CACHE_DIR": tmp_path / "cache"}
    programs = (program.format(changed, edit) for edit in ("# new\n", ""))
    old, new = (run_program(tmp_path, text, **settings).stdout for text in programs)
    assert len(list((tmp_path / "cache").iterdir())) == builds
    assert old != new
    assert hw.__version__ in old
