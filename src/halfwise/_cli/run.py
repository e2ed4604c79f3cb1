"""`halfwise run`."""

import argparse
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from .._accelerate import enable


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = "%(prog)s [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", metavar="SCRIPT", help="all that follows it goes to the program")
    # Split by hand, since argparse would take a `--` or an `-h` that is the program's.
    ours = next((i + 1 for i, word in enumerate(arguments) if not word.startswith("-")), len(arguments))
    options = parser.parse_args(arguments[:ours])
    program = options.program
    sys.argv = [program, *arguments[ours:]]
    if options.is_module:
        sys.path[0] = os.getcwd()
        enable()
        if not _module_exists(program):
            parser.exit(2, f"halfwise run: no module named {program!r}\n")
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not Path(program).exists():
            parser.exit(2, f"halfwise run: no such file: {program} (for a module, use -m)\n")
        sys.path[0] = str(Path(program).resolve().parent)
        enable()
        runpy.run_path(program, run_name="__main__")


def _module_exists(name: str) -> bool:
    try:
        return not name.startswith(".") and importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return False
        raise  # its package exists, and lacks something that it imports
