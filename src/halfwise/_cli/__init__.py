"""The `halfwise` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from .. import __version__

_COMMANDS = {
    "run": "run a Python program with halfwise enabled",
    "check": "find where a function or model breaks in half precision",
    "info": "show this CPU's features, and which kernel serves what",
    "bench": "time half-precision products on this machine",
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Each command is a module with a `main`, imported only if it is the one asked for."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="halfwise", description="Fast and right half precision in PyTorch.")
    parser.add_argument("--version", action="version", version=f"halfwise {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(given[:1]).command
    own_parser = argparse.ArgumentParser(
        prog=f"halfwise {name}", description=_COMMANDS[name], allow_abbrev=False
    )
    importlib.import_module(f"{__name__}.{name}").main(own_parser, given[1:])
