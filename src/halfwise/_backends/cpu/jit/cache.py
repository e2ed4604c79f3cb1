"""Machine code on disk. A cache that is missing, damaged or read-only costs time and nothing else."""

import contextlib
import functools
import hashlib
import os
import secrets
from pathlib import Path

import llvmlite
from llvmlite import binding

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path | None:
    if chosen := os.environ.get("HALFWISE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "halfwise"
    except RuntimeError:  # a user with no home
        return None


@functools.cache
def source_digest() -> str | None:
    """Of the whole package, since any file may hold a helper or a constant that a kernel uses.

    None if nothing would tell old code from new: the installation is frozen or zipped, or is being replaced.
    """
    try:
        sources = [source.read_bytes() for source in sorted(Path(__file__).parents[3].rglob("*.py"))]
    except OSError:
        return None
    return hashlib.sha256(b"\0".join(sources)).hexdigest() if sources else None


# Taken as the sources are imported, and not later, when an upgrade may have replaced them.
source_digest()


def _path(name: str, variant: str) -> Path | None:
    root, sources = directory(), source_digest()
    if root is None or sources is None:
        return None
    identity = repr((variant, sources, llvmlite.__version__, binding.get_process_triple()))
    return root / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.bin"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def load(name: str, variant: str) -> bytes | None:
    if (path := _path(name, variant)) is None:
        return None
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(path, code) else None


def save(name: str, variant: str, code: bytes) -> None:
    if (path := _path(name, variant)) is None:
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Renamed into place, so that another process sees the whole file or none.
        # `tempfile` would hang on Windows, where it tries 2³¹ names in a folder that it may not write to.
        draft = path.with_name(f".{secrets.token_hex(16)}")
        try:
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
