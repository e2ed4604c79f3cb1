"""The `halfwise` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from .. import __version__

# Each command's module, its function there, and its summary.
_COMMANDS = {
    "run": ("run", "main", "run a Python program with halfwise enabled"),
    "check": ("check", "main", "find where a function or model breaks in half precision"),
    "info": ("diagnostics", "info", "show this CPU's features, and which kernel serves what"),
    "bench": ("diagnostics", "bench", "time half-precision products on this machine"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. Only its own module is imported."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="halfwise", description="Fast and right half precision in PyTorch.")
    parser.add_argument("--version", action="version", version=f"halfwise {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (*_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(given[:1]).command
    module, function, summary = _COMMANDS[name]
    own_parser = argparse.ArgumentParser(prog=f"halfwise {name}", description=summary, allow_abbrev=False)
    getattr(importlib.import_module(f"{__name__}.{module}"), function)(own_parser, given[1:])
