import io
import os
import py_compile
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from halfwise._backends.cpu import isa
from halfwise._cli import diagnostics, main
from halfwise._cli.diagnostics import Sample
from tests.fresh import run

PROGRAM = """
import sys, halfwise, neighbour
print(__name__, halfwise.is_enabled(), sys.argv[1:])
sys.exit(3)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    return tmp_path


def test_run_a_script(folder):
    finished = run("-m", "halfwise", "run", folder / "program.py", "--", "-m", "--help", expect=3)
    assert (finished.stdout, finished.stderr) == ("__main__ True ['--', '-m', '--help']\n", "")


PROGRAMS = ("saver.py", "saved.pyc", "-msaver", "-m package", "package")


@pytest.mark.parametrize(("program", "safe_path"), [*((each, "") for each in PROGRAMS), ("saver.py", "1")])
def test_the_program_is_main_as_it_is_under_python(program, safe_path, tmp_path):
    (tmp_path / "package").mkdir()
    for name in ("saver.py", "package/__main__.py"):
        (tmp_path / name).write_text(
            "import atexit, pickle, sys\n"
            "class Checkpoint: pass\n"
            "atexit.register(lambda: print(len(pickle.dumps(Checkpoint())), sys.argv, sys.path[0]))\n"
            "print(__file__, __package__, __spec__ and __spec__.name, type(__builtins__), type(__loader__))\n"
        )
    py_compile.compile(tmp_path / "saver.py", tmp_path / "saved.pyc")
    options = {"cwd": tmp_path, "PYTHONSAFEPATH": safe_path}
    ours, pythons = (run(*start, *program.split(), **options) for start in (["-m", "halfwise", "run"], []))
    assert ours.stdout == pythons.stdout


def test_run_a_module_through_the_installed_command(folder):
    command = [Path(sys.executable).with_name("halfwise"), "run", "-m", "program", "-h"]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (finished.returncode, finished.stdout) == (3, "__main__ True ['-h']\n")


def test_run_a_command_as_pip_installs_it_on_windows(tmp_path):
    command = tmp_path / "trainer.exe"
    command.write_bytes(b"MZ\x90\0\nthe launcher's code\n\0#!python.exe\r\n")
    command.chmod(0o755)
    with zipfile.ZipFile(command, "a") as archive:
        archive.writestr("__main__.py", "import sys, halfwise; print(halfwise.is_enabled(), sys.argv[1:])")
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    assert run("-m", "halfwise", "run", command.name, "-h", PATH=path).stdout == "True ['-h']\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["walk"], "invalid choice"),
        (["run"], "required: SCRIPT"),
        (["run", "absent.py"], "no such file: absent.py"),
        (["run", "sh"], "no such file: sh"),
        (["run", "-m", "absent.child"], "no module named 'absent.child'"),
        (["bench", "--dtype", "int8"], "invalid choice"),
    ],
)
def test_a_wrong_call(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("own_kernels")
def test_info(capsys):
    main(["info"])
    shown = capsys.readouterr().out
    for expected in (isa.current().name, "halfwise, blocked", "halfwise, dots", "halfwise, scaled rows"):
        assert expected in shown


def test_a_terminal_that_has_only_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    main(["info"])
    assert b"M?N?K" in sys.stdout.buffer.getvalue()


def test_bench(capsys, monkeypatch):
    monkeypatch.setattr(diagnostics, "SAMPLES", [Sample("small", 20, 30, 40, True)])
    main(["bench", "--dtype", "float16"])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "small 20×30×40" in line)
    assert row.count("×") == 4
