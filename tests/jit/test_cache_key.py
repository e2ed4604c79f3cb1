"""The sources that key the kernel cache are all that can shape machine code."""

import ast
import dis
import sys
from pathlib import Path

import pytest
import torch

from halfwise._backends.cpu import isa as isas
from halfwise._backends.cpu.jit import cache
from tests.jit.assembly import KERNELS, variants
from tests.test_layers import PACKAGE, imported, modules

KEYED = {path for pattern in cache.KERNEL_SOURCES for path in PACKAGE.glob(pattern)}

# These only check, plan and launch. What they decide reaches a kernel as an argument, or in its variant.
HOST_ONLY = tuple(
    f"halfwise.{name}."
    for name in ("_internals", "_process", "_regroup_plan", "_backends.operands", "_backends.strides")
)


def unkeyed_imports(path):
    """What a file takes from the package's other sources: the full name, by the name that it has there."""
    files, found = modules(), {}
    for node in ast.walk(ast.parse(path.read_text())):
        for alias, name in zip(getattr(node, "names", ()), imported(path, [node]), strict=False):
            home = files.get(name) or files.get(name.rpartition(".")[0])
            if home and home not in KEYED:
                found[alias.asname or alias.name] = name
    return found


def test_every_pattern_finds_a_file():
    assert all(any(PACKAGE.glob(pattern)) for pattern in cache.KERNEL_SOURCES)


def test_keyed_sources_import_only_each_other_and_host_code():
    names = {name for path in KEYED for name in unkeyed_imports(path).values()}
    assert names
    assert not {name for name in names if not f"{name}.".startswith(HOST_ONLY)}


@pytest.mark.usefixtures("own_kernels")
def test_emitting_a_kernel_runs_and_reads_no_host_code():
    asked, ran = variants(isas.BASELINE, torch.float16), set()
    sys.setprofile(lambda frame, event, _: ran.add(frame.f_code) if event == "call" else None)
    try:
        for name, found in asked.items():  # test_assembly.py sees that this is every kernel
            KERNELS[name].module(isas.BASELINE, *found[0])
    finally:
        sys.setprofile(None)
    used = {}
    for code in ran:
        if PACKAGE in (path := Path(code.co_filename)).parents:
            names = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
            used.setdefault(path, set()).update(names)
    assert used
    assert used.keys() <= KEYED
    assert not {name for path, names in used.items() for name in names & unkeyed_imports(path).keys()}
