"""Every kernel, built for each row's real CPU: its inner loops are FMAs, and their sums stay in registers.

`make test` takes each kernel's first variant in float16, and `make scale` all that the jobs reach.
"""

import dataclasses
import functools

import pytest
import torch
from llvmlite import binding

from halfwise._backends.cpu import isa as isas
from halfwise._backends.cpu.gemm.arguments import Order, Variant
from halfwise._backends.cpu.gemm.pack import RUN
from tests.jit.assembly import KERNELS, assembly, inner_loops, outside_symbols, variants
from tests.scale.full import IS_FULL_SCALE

pytestmark = pytest.mark.usefixtures("own_kernels")

PRODUCT = {
    isas.AVX512: r"vfn?m(?:add|sub)\d+ps.*zmm",
    isas.AVX2: r"vfn?m(?:add|sub)\d+ps.*ymm",
    isas.NEON: r"fml[as]\s.*\.4s",
    isas.BASELINE: r"\smulps",
}
WITHOUT_SUMS = {"look_up_values", "scale_by_derivatives", "regroup_runs", "run_chain"}
WITHOUT_SUMS |= {"reduce_lines", "find_extreme", "softmax_gradient"}
WITHOUT_SUMS |= {"normalise_rows", "normalise_channels", "add_to_both", "update_weights", "convert"}
KNOWN_SPILLS = {(isas.NEON, 20, "softmax_lines"), (isas.NEON, 20, "log_softmax_gradient")}
DTYPES = [torch.float16, torch.bfloat16][: 1 + IS_FULL_SCALE]

variants_for = functools.cache(variants)


def blocked_product(row, dtype, a_order):
    variant = Variant(dtype, dtype, dtype, a_order, Order.ACROSS_DEPTH)
    return assembly("blocked", row, ("packed_b", "packed_a", "sums"), [variant])


def row_name(row):
    return row.name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("row", [isas.AVX512, isas.NEON, isas.BASELINE], ids=row_name)
def test_every_kernel(row, name, dtype):
    assert name in variants_for(row, dtype), "no job in tests/faults/jobs.py reaches this kernel"
    for variant in variants_for(row, dtype)[name][: None if IS_FULL_SCALE else 1]:
        text = assembly(name, row, *variant)
        assert outside_symbols(text) <= {"memset", "memcpy"}, "it calls a helper that the process may lack"
        loops = inner_loops(text, PRODUCT[row])
        assert name in WITHOUT_SUMS or any(loop.products for loop in loops)
        if row is isas.BASELINE:
            assert "\n\tv" not in text, "it has an instruction of AVX, F16C or FMA"
        elif any(loop.spills for loop in loops):
            assert (row, binding.llvm_version_info[0], name) in KNOWN_SPILLS, "an inner loop spills"
            pytest.xfail("LLVM 20 spills in the loop of the exponential")


@pytest.mark.parametrize("a_order", [Order.ALONG_DEPTH, Order.ACROSS_DEPTH], ids=lambda order: order.name)
@pytest.mark.parametrize("row", isas.ISAS, ids=row_name)
def test_the_register_tile(row, a_order):
    text = blocked_product(row, torch.bfloat16, a_order)
    assert max(inner_loops(text, PRODUCT[row])) == (RUN * row.tile_rows * row.tile_vectors, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_tiles_that_use_every_register_of_avx2_do_not_spill(dtype):
    variant = Variant(dtype, dtype, dtype, Order.ALONG_DEPTH, Order.ALONG_DEPTH)
    texts = [assembly("dots", isas.AVX2, ("widened", "sums"), (variant, 8, (4, 3)))]
    texts += [assembly("streamed", isas.AVX2, ("widened", "sums"), (variant, rows)) for rows in (16, 24, 32)]
    for text in texts:
        loops = [loop for loop in inner_loops(text, PRODUCT[isas.AVX2]) if loop.products]
        assert loops
        assert not any(loop.spills for loop in loops)


def test_spills_and_helpers_are_found():
    crowded = dataclasses.replace(isas.BASELINE, tile_rows=9, converts_float16=True)
    text = blocked_product(crowded, torch.float16, Order.ALONG_DEPTH)
    assert max(inner_loops(text, PRODUCT[isas.BASELINE])).spills
    assert "__extendhfsf2" in outside_symbols(text)
