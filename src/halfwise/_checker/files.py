"""Writing a report where the user has asked: to a file, whole or not at all, or to a pipe or a device."""

import os
import stat
from pathlib import Path

from .._process import write_atomically


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    try:
        if _is_special(path):
            Path(path).write_text(text, encoding="utf-8")
        else:
            write_atomically(Path(os.path.realpath(path)), text.encode())  # a link stays a link
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _is_special(path: str | os.PathLike[str]) -> bool:
    """Whether this is a pipe or a device, which cannot be replaced. A loop of links raises."""
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return False
