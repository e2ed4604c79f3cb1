"""Every kernel's assembly for a CPU that need not be this one, and the loops in it."""

import collections
import ctypes
import dataclasses
import importlib
import pkgutil
import re
from typing import NamedTuple
from unittest import mock

import torch
from llvmlite import binding

import halfwise as hw
from halfwise._backends import cpu
from halfwise._backends.cpu import isa as isas
from halfwise._backends.cpu.jit import compiler
from halfwise._backends.cpu.jit.kernel import Code, Kernel
from halfwise._backends.cpu.lines import cross_entropy
from halfwise._backends.cpu.lines.reductions import sums
from tests.faults import jobs


def _definitions():
    for found in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
        members = vars(importlib.import_module(found.name)).values()
        yield from (member for member in members if isinstance(member, Kernel))


KERNELS = {definition._emit.__name__: definition for definition in _definitions()}


def _fusible(x):
    return (x.floor() - x.sum(1, keepdim=True)).sqrt().long() + x.exp()


def variants(row, dtype):
    """By kernel, the buffers and variants that the jobs ask for on this row. None is compiled or run."""
    asked = collections.defaultdict(dict)

    def record(kernel, isa, buffers, variant):
        asked[kernel._emit.__name__][buffers, variant] = None
        return Code(
            ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(lambda block: 0),
            "d" * len(kernel._fields(*variant)),
        )

    # Plans and kernels are cached by the row's identity, so no real call meets these.
    stand_in = dataclasses.replace(row)
    with (
        mock.patch.object(isas, "current", return_value=stand_in),
        mock.patch.object(Kernel, "_load", record),
        # Nothing runs, so what a kernel should have summed must not decide what is asked for next.
        mock.patch.object(cross_entropy, "sums", lambda terms, shape, out: sums(terms, shape, out).zero_()),
        hw.enable(),
    ):
        for name in jobs.JOBS:
            jobs.run(name, dtype)
        torch.compile(_fusible, backend="halfwise", dynamic=False)(torch.ones(3, 5, dtype=dtype))
    return {name: list(found) for name, found in asked.items()}


def assembly(name, row, buffers, variant):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = compiler.target_machine(row, f"{'aarch64' if row is isas.NEON else 'x86_64'}-unknown-linux-gnu")
    machine.set_asm_verbosity(True)  # LLVM then marks loops and spills in comments
    return machine.emit_assembly(compiler.optimise(KERNELS[name].module(row, buffers, variant), machine))


class Loop(NamedTuple):
    products: int  # instructions that match the pattern
    spills: int  # of vectors


def inner_loops(text, product):
    bodies, inner = collections.defaultdict(str), []
    for block in re.split(r"\n(?=\.LBB\d+_\d+:|(?:#|//) %bb\.\d+:|\.Lfunc_end)", text):
        if "Inner Loop Header" in block:
            inner.append(re.match(r"\.L(\w+)", block)[1])
            bodies[inner[-1]] += block
        elif header := re.search(r"in Loop: Header=(\w+)", block):
            bodies[header[1]] += block
    spill = r"(?:16|32|64)-byte (?:Folded )?Spill"
    return [Loop(*(len(re.findall(each, bodies[name])) for each in (product, spill))) for name in inner]


def outside_symbols(text):
    """What the code calls but does not hold."""
    called = re.findall(
        r"^\s+(?:callq\s+|bl\s+|movabsq\s+\$|movz\s+x\d+, #:abs_g0_nc:)([A-Za-z_][\w.]*)", text, re.M
    )
    return {name for name in called if f"\n{name}:" not in text}
