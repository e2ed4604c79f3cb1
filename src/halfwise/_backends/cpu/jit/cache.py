"""Machine code on disk. A cache that is missing, damaged or read-only costs time and nothing else.

A file is `<kernel>-<build><variant>.bin`, and holds a checksum and the code. The build is a digest of all
that generates code, so installations with different kernels can share a folder.
"""

import contextlib
import functools
import hashlib
import os
import re
import time
from pathlib import Path

import llvmlite
import platformdirs
import torch
from llvmlite import binding

from ...._process import write_atomically

# All that can shape machine code. A test fails if a kernel takes a function or a constant from elsewhere.
KERNEL_SOURCES = (
    "_backends/cpu/**/*.py",
    "_backends/activation_facts.py",
    "_backends/update_rules.py",
    "_formats.py",
    "_sizes.py",
)

_FILE_NAME = re.compile(r"\w+-(?P<build>[0-9a-f]{16})[0-9a-f]{16}\.bin")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_STALE_SECONDS = 30 * 24 * 3600


def directory() -> Path | None:
    """The cache's folder, or None for a user who has no home and has chosen none."""
    if chosen := os.environ.get("HALFWISE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    if root := os.environ.get("XDG_CACHE_HOME"):  # platformdirs ignores it on Windows
        return Path(root, "halfwise")
    try:
        return platformdirs.user_cache_path("halfwise", appauthor=False).expanduser()
    except RuntimeError:
        return None


def source_digest(*patterns: str) -> str | None:
    """A digest of the package's files that match. Take it at import, before an upgrade can replace them.

    None if nothing would tell old code from new: the installation is frozen or zipped, or is being replaced.
    """
    package = Path(__file__).parents[3]
    try:
        sources = [file.read_bytes() for pattern in patterns for file in sorted(package.glob(pattern))]
    except OSError:
        return None
    return hashlib.sha256(b"\0".join(sources)).hexdigest() if sources else None


_sources = source_digest(*KERNEL_SOURCES)


def load(name: str, variant: str) -> bytes | None:
    """The code that `save` stored for this kernel, or None. Loading marks the file as in use."""
    code = None
    with contextlib.suppress(OSError):
        if (path := _path(name, variant)) and (code := _read(path)):
            os.utime(path)
    return code


def save(name: str, variant: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        if path := _path(name, variant):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _remove_stale(path.parent)
            write_atomically(path, _checksum(path, code) + code)


@functools.cache  # once in a process
def _remove_stale(folder: Path) -> None:
    """Delete other builds' files that nothing has loaded for a month. At worst, one is compiled again.

    The folder may hold the user's own files. One is ours only if both its name and its checksum say so.
    """
    build, cutoff = _build(), time.time() - _STALE_SECONDS
    for path in folder.iterdir():
        if (name := _FILE_NAME.fullmatch(path.name)) and name["build"] != build:
            with contextlib.suppress(OSError):  # another process may be doing the same
                if path.is_file() and path.stat().st_mtime < cutoff and _read(path):
                    path.unlink()


def _build() -> str:
    # Kernels round to float8 as this release of PyTorch does.
    return _digest(repr((_sources, llvmlite.__version__, torch.__version__, binding.get_process_triple())))


def _path(name: str, variant: str) -> Path | None:
    folder = directory()
    return folder / f"{name}-{_build()}{_digest(variant)}.bin" if folder and _sources else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _checksum(path: Path, code: bytes) -> bytes:
    """It covers the file's name, so that no kernel runs another's code."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """The code in a file, if its checksum holds."""
    stored = path.read_bytes()
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(path, code) else None
