"""`halfwise run`: a program with halfwise enabled, in it and in the Python processes that it starts.

Those, such as torchrun's workers, inherit two variables: HALFWISE_RUN says what to do, and PYTHONPATH leads
to `startup/sitecustomize.py`.
"""

import argparse
import builtins
import importlib.util
import os
import pkgutil
import shutil
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .._accelerate import enable

_VARIABLE = "HALFWISE_RUN"
_STARTUP = str(Path(__file__).absolute().with_name("startup"))


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = "%(prog)s [-h] [--report] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument(
        "--report", action="store_true", help="at exit, list the half-precision calls, and who computed them"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", metavar="SCRIPT", help="all that follows it goes to the program")
    # Split by hand, since argparse would take a `--` or an `-h` that is the program's.
    ours = next((i + 1 for i, word in enumerate(arguments) if _names_program(word)), len(arguments))
    if ours and arguments[ours - 1].startswith("-m") and _names_program(arguments[ours - 1]):
        arguments, ours = [*arguments[: ours - 1], "-m", arguments[ours - 1][2:], *arguments[ours:]], ours + 1
    options = parser.parse_args(arguments[:ours])
    program, path = options.program, os.path.abspath(options.program)
    if not options.is_module and not os.path.exists(path) and (command := _find_command(program)):
        program = path = command
    sys.argv = [program, *arguments[ours:]]
    _start(options.report)
    if options.is_module:
        _put_first_on_path(os.getcwd())
        if (spec := _find_module(program)) is None:
            parser.exit(2, f"halfwise run: no module named {program!r} that can be run\n")
        sys.argv[0] = spec.origin
    elif finder := pkgutil.get_importer(path):  # a folder or a zip file
        _put_first_on_path(path, even_if_safe=True)
        if (spec := finder.find_spec("__main__")) is None:
            parser.exit(2, f"halfwise run: {program} has no __main__.py\n")
    elif os.path.exists(path):
        _put_first_on_path(str(Path(path).resolve().parent))
        if path.endswith(".pyc"):
            loader: Any = SourcelessFileLoader("__main__", path)
            code = loader.get_code("__main__")
        else:
            loader = SourceFileLoader("__main__", path)
            code = loader.source_to_code(loader.get_data(path), path)
        _run_as_main(code, __file__=path, __loader__=loader)
        return
    else:
        parser.exit(2, f"halfwise run: no such file: {program} (for a module, use -m)\n")
    code = spec.loader.get_code(spec.name)
    _run_as_main(code, __file__=spec.origin, __loader__=spec.loader, __spec__=spec, __package__=spec.parent)


def _names_program(word: str) -> bool:
    """Whether this argument is the program's name. As with Python, it may follow `-m` without a space."""
    return not word.startswith("-") or (word.startswith("-m") and word != "-m")


def _put_first_on_path(entry: str, even_if_safe: bool = False) -> None:
    """Replace the command's own folder on `sys.path`. Under `-P` or `-I`, Python has put none there."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = entry
    elif even_if_safe:
        sys.path.insert(0, entry)


def _run_as_main(code: CodeType, **attributes: Any) -> None:
    """Run as `__main__`, which stays, unlike with `runpy`: an exit handler may yet pickle its classes."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(attributes, __builtins__=builtins)
    exec(code, vars(module))


def _find_command(name: str) -> str | None:
    """A Python script on PATH, such as `torchrun`. On Windows that is an .exe which ends in a zip file."""
    if (path := shutil.which(name)) is None:
        return None
    with open(path, "rb") as file:
        head = file.read(1024).splitlines()[:2]  # for a long path, pip names Python on the second line
    is_script = head and head[0].startswith(b"#!") and any(b"python" in line for line in head)
    return os.path.abspath(path) if is_script or pkgutil.get_importer(path) else None


def _find_module(name: str) -> Any:
    try:
        spec = None if name.startswith(".") else importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # its package exists, and lacks something that it imports
    if spec is not None and spec.submodule_search_locations is not None:
        return _find_module(f"{name}.__main__")
    return spec if spec is not None and spec.has_location else None


def _start(with_report: bool) -> None:
    _enable(with_report, is_child=False)
    if with_report or not os.environ.get(_VARIABLE):
        os.environ[_VARIABLE] = "report" if with_report else "enable"
    path = os.environ.get("PYTHONPATH", "")
    if path.split(os.pathsep)[0] != _STARTUP:
        os.environ["PYTHONPATH"] = _STARTUP + os.pathsep + path if path else _STARTUP


def start_in_child() -> None:
    if wanted := os.environ.get(_VARIABLE):
        _enable(wanted == "report", is_child=True)


def _enable(with_report: bool, is_child: bool) -> None:
    if with_report:
        from . import report  # a run without one rests on none of its private PyTorch names

        report.start(is_child)
    enable()
