"""Replacing a file whole, or not at all."""

import os
import secrets
import shutil
import stat
from pathlib import Path


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    try:
        if _is_special(path):
            Path(path).write_text(text, encoding="utf-8")
        else:
            _replace(Path(os.path.realpath(path)), text)  # a link stays a link
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _is_special(path: str | os.PathLike[str]) -> bool:
    """Whether this is a pipe or a device, which cannot be replaced. A loop of links raises."""
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return False


def _replace(target: Path, text: str) -> None:
    draft = target.with_name(f".halfwise-{secrets.token_hex(8)}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
