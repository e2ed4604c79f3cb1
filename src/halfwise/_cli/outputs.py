"""Where `halfwise check` writes its reports, and what it may replace there."""

import contextlib
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from .._checker import Report
from .._checker.files import write_whole
from .._checker.output import json_format, page
from .factory import UsageError


class _Kind(NamedTuple):
    name: str
    render: Callable[[Report], str]
    is_in: Callable[[BinaryIO], bool]


_JSON = _Kind("JSON", Report.to_json, json_format.is_report)
_HTML = _Kind("HTML", Report.to_html, page.is_document)


class Outputs:
    """The standard output and the report files. Make it before the user's code runs."""

    def __init__(self, json: str | None, html: str | None) -> None:
        named = {kind: name for kind, name in ((_JSON, json), (_HTML, html)) if name is not None}
        # Absolute, since the user's code may change the working directory.
        self._files = {kind: Path(name).absolute() for kind, name in named.items() if not _is_stdout(name)}
        self._piped = [kind for kind in named if kind not in self._files]
        if len(self._piped) > 1 or len(set(map(os.path.realpath, self._files.values()))) < len(self._files):
            raise UsageError("--json and --html name the same file; give each its own")
        for kind, path in self._files.items():
            with _writing(path):
                _validate(path, kind)
        self._stdout = _reserve_stdout()

    def deliver(self, report: Report) -> None:
        try:  # the files first, since a pipe may close early
            for kind, path in self._files.items():
                text = kind.render(report)
                with _writing(path):
                    _validate(path, kind)  # again, since the user's code may have put a file there
                    write_whole(path, text)
        finally:
            _show(f"{report}\n", sys.stderr if self._piped else self._stdout, "backslashreplace")
            for kind in self._piped:
                _show(kind.render(report), self._stdout, "xmlcharrefreplace")


def _is_stdout(name: str) -> bool:
    """Whether this is `-`, or another name of the standard output, such as `/dev/stdout`."""
    return name == "-" or (os.path.exists(name) and os.path.samestat(os.stat(name), os.fstat(1)))


def _validate(path: Path, kind: _Kind) -> None:
    """Raise unless a report can be written here without destroying anything but an earlier one."""
    if path.is_fifo() or path.is_char_device():
        return
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise UsageError(f"{path} is a folder; give the report a file name")
    with contextlib.suppress(FileNotFoundError):
        if not _is_replaceable(target, kind):
            raise UsageError(
                f"the report would overwrite {path}, which is not an earlier {kind.name} report; "
                "choose another name, or remove the file"
            )
    if not target.parent.is_dir():
        raise UsageError(f"there is no folder {target.parent} for {target.name}; make it first")
    if not os.access(target.parent, os.W_OK):
        raise UsageError(f"{target.parent} is not writable; put the report elsewhere")


def _is_replaceable(target: Path, kind: _Kind) -> bool:
    if not stat.S_ISREG(target.stat().st_mode):
        return False
    with target.open("rb") as file:
        return not file.peek(1) or kind.is_in(file)


@contextlib.contextmanager
def _writing(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}") from None


def _reserve_stdout() -> TextIO:
    """Return the only stream that still reaches the standard output, and point descriptor 1 at the errors.

    Child processes and C code write to the descriptor. It is never put back, since threads, exit handlers
    and C's buffers write after the report.
    """
    stream = sys.stdout
    with contextlib.suppress(io.UnsupportedOperation):  # a stream in memory, which they cannot reach
        stream = os.fdopen(os.dup(stream.fileno()), "w", encoding=stream.encoding, closefd=False)
        os.dup2(2, 1)
    return stream


def _show(text: str, stream: TextIO, errors: str) -> None:
    encoding = stream.encoding or "utf-8"
    with _writing("the report"):
        try:
            stream.write(text.encode(encoding, errors).decode(encoding))
            stream.flush()
        except BrokenPipeError:  # as under `| head`; Python would fail again on flushing at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
