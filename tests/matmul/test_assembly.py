"""Each row of the table, built for its real CPU: the inner loop is FMAs, and its sums stay in registers."""

import re

import pytest
from llvmlite import binding

from halfwise._backends.cpu import isa as isas
from halfwise._backends.cpu.gemm.arguments import Order, Variant
from halfwise._backends.cpu.gemm.blocked import blocked
from halfwise._backends.cpu.gemm.pack import RUN
from halfwise._backends.cpu.jit import compiler

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def assembly(row, triple, dtype):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = compiler.target_machine(row, triple)
    module = blocked.module(row, Variant(dtype, Order.ALONG_DEPTH, Order.ALONG_DEPTH))
    return machine.emit_assembly(compiler.optimise(module, machine))


@pytest.mark.parametrize(
    ("row", "triple", "multiply", "spill"),
    [
        (isas.AVX512, X86, r"vfmadd.*zmm", r"mm\d.*\(%rsp\)|\(%rsp\).*mm\d"),
        (isas.AVX2, X86, r"vfmadd.*ymm", r"mm\d.*\(%rsp\)|\(%rsp\).*mm\d"),
        (isas.NEON, ARM, r"fmla\s.*\.4s", r"\b[qds]\d+, \[sp"),
        (isas.BASELINE, X86, r"mulps", r"mm\d.*\(%rsp\)|\(%rsp\).*mm\d"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_inner_loop(row, triple, multiply, spill, dtype):
    text = assembly(row, triple, dtype)
    tiles = "".join(re.findall(r"^multiply_tiles.*?^\.Lfunc_end", text, re.DOTALL | re.MULTILINE))
    inner = max(re.split(r"\n\.LBB", tiles), key=lambda block: len(re.findall(multiply, block)))
    assert len(re.findall(multiply, inner)) == RUN * row.tile_rows * row.tile_vectors
    assert not re.search(spill, inner)
    assert not re.search(r"hfsf2|sfhf2|h2f|f2h|fmaf", text), "it calls a helper that the process may lack"
