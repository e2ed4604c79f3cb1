"""A file is replaced whole, or not at all."""

import os

import pytest

from halfwise._process import write_atomically


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    write_atomically(path := tmp_path / "file", b"old")
    path.chmod(0o600)
    mode = path.stat().st_mode
    write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode) == (b"new", mode)


def test_a_failure_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("no space left")

    write_atomically(path := tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space left"):
        write_atomically(path, b"new")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
