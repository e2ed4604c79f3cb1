"""Compiling once, and surviving whatever happens to the files."""

import dataclasses
import gc
import os
import signal
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from llvmlite.binding import ffi

from halfwise._backends.cpu import isa as isas
from halfwise._backends.cpu.jit import I64, Pointer, Schedule, cache, compiler, kernel, threads
from tests.fresh import run_python
from tests.spies import calls_to


class Arguments(NamedTuple):
    target: int


def write_multiples(job, task, scratch, isa, factor):
    Pointer(job.target, I64)[task] = task * factor


def multiples(factor, isa=isas.BASELINE):
    """Each call defines the kernel anew, as a new process would."""
    result = torch.zeros(50, dtype=torch.int64)
    kernel(Arguments)(write_multiples).bind(Schedule(50, 3), (), isa, factor).run(result.data_ptr())
    assert result.tolist() == [factor * i for i in range(50)]


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFWISE_CACHE_DIR", str(tmp_path))
    return calls_to(monkeypatch, compiler, "compile_module")


def test_the_key_covers_variant_instruction_set_and_sources(compilations, monkeypatch):
    multiples(2)
    multiples(2)
    assert len(compilations) == 1
    multiples(3)
    multiples(2, dataclasses.replace(isas.BASELINE, lanes=8))
    monkeypatch.setattr(cache, "_sources", "after an upgrade")
    multiples(2)
    assert len(compilations) == 4


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:200], lambda b: b[:100] + b"\xcc" * 50 + b[150:]]
)
def test_a_damaged_file_is_replaced(compilations, tmp_path, damage):
    multiples(2)
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(damage(stored.read_bytes()))
    multiples(2)
    multiples(2)
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written(compilations, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HALFWISE_CACHE_DIR", str(tmp_path / "file" / "below"))
    multiples(2)
    multiples(2)
    assert len(compilations) == 2


def test_a_folder_that_windows_refuses_is_tried_once(compilations, tmp_path, monkeypatch):
    """There `os.access` calls the folder writable, so `tempfile` takes each refusal for a name in use."""
    refused = []

    def refuse(path, *arguments):
        refused.append(Path(path))
        raise PermissionError(path)

    windows = {"name": "nt", "mkdir": refuse, "open": refuse}
    monkeypatch.setattr(tempfile, "_os", SimpleNamespace(**vars(os) | windows))
    monkeypatch.setattr(tempfile, "TMP_MAX", 100)
    monkeypatch.setattr(Path, "open", refuse)
    cache.save("kernel", "variant", b"code")
    assert [path.parent for path in refused] == [tmp_path]


def test_a_build_without_the_thread_pool(monkeypatch):
    monkeypatch.setattr(threads, "parallel_for_address", lambda: 0)
    multiples(5)


def test_pytorchs_thread_pool_is_found():
    assert threads.parallel_for_address()


def test_a_first_call_compiles_one_kernel_and_the_next_process_none(tmp_path):
    program = """
        import torch, halfwise as hw
        from halfwise._backends.cpu import isa
        from halfwise._backends.cpu.jit import compiler
        torch.backends.mkldnn.enabled = False
        {}
        assert hw.matmul(*torch.ones(2, 40, 40).half()).eq(40).all()
        print(isa.current().name)
    """
    settings = {"HALFWISE_CACHE_DIR": tmp_path, "ATEN_CPU_CAPABILITY": "default"}
    assert run_python(program.format(""), **settings).stdout.strip() == (
        "neon" if isas.is_arm() else "baseline"
    )
    run_python(program.format("compiler.compile_module = None"), **settings)
    assert len(list(tmp_path.iterdir())) == 1


def test_cpus_that_share_a_cache_load_only_their_own_code(compilations):
    """Two rows may differ in nothing but the CPU that their code is built for."""
    cpus = ("generic" if isas.is_arm() else "x86-64", "")
    for cpu in cpus * 2:
        multiples(2, dataclasses.replace(isas.BASELINE, llvm_cpu=cpu))
    assert len(compilations) == 2


def test_another_kernels_file_or_a_folder_in_its_place(compilations, tmp_path):
    multiples(2)
    (first,) = tmp_path.iterdir()
    multiples(3)
    (second,) = set(tmp_path.iterdir()) - {first}
    first.replace(second)
    first.mkdir()
    multiples(2)
    multiples(3)
    assert len(compilations) == 4
    assert set(tmp_path.iterdir()) == {first, second}  # no draft is left


def test_an_installation_that_is_being_replaced_caches_nothing(compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "glob", lambda *_: [tmp_path / "just removed.py"])
    monkeypatch.setattr(cache, "_sources", cache.source_digest(*cache.KERNEL_SOURCES))
    multiples(2)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_inside_llvm_leaves_it_usable_by_other_threads(compilations):
    presses = [signal.SIGINT]
    callbacks = (lambda: presses and signal.raise_signal(presses.pop())), (lambda: None)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.collect()
    ffi.register_lock_callback(*callbacks)
    try:
        with pytest.raises(KeyboardInterrupt):
            multiples(2)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        ffi.unregister_lock_callback(*callbacks)
        signal.signal(signal.SIGINT, handler)
    finished = []
    other = threading.Thread(target=lambda: finished.append(multiples(3)), daemon=True)
    other.start()
    other.join(600)  # only so that a deadlock ends
    assert finished


def test_a_tilde_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HALFWISE_CACHE_DIR", "~/kernels")
    assert cache.directory() == tmp_path / "kernels"


def test_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("HALFWISE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "halfwise"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert Path.home() in cache.directory().parents


def test_a_user_with_no_home_has_no_cache(monkeypatch):
    """Machine code must not come from a folder called `~` in the working directory."""
    pwd = pytest.importorskip("pwd")
    for name in ("HALFWISE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert cache.directory() is None
    multiples(2)


def test_only_other_builds_unused_files_are_removed(compilations, tmp_path, monkeypatch):
    def as_build(sources, action, *arguments):
        monkeypatch.setattr(cache, "_sources", sources)
        cache._remove_stale.cache_clear()  # as in a new process
        return action(*arguments)

    for sources, name in (("old", "unused"), ("old", "used"), ("new", "own")):
        as_build(sources, cache.save, name, "variant", b"code")
    (tmp_path / "notes.txt").write_text("the user's")
    (tmp_path / f"weights-{'0' * 32}.bin").write_bytes(bytes(100))
    (tmp_path / f"folder-{'0' * 32}.bin").mkdir()
    for path in tmp_path.iterdir():
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    assert as_build("old", cache.load, "used", "variant") == b"code"
    as_build("new", cache.save, "added", "variant", b"code")
    left = {path.name.partition("-")[0] for path in tmp_path.iterdir()}
    assert left == {"used", "own", "added", "notes.txt", "weights", "folder"}
