"""The storage types: every half bit pattern and rounding boundary, and products that mix types."""

from typing import NamedTuple

import pytest
import torch

from halfwise._backends.cpu import isa as isas
from halfwise._backends.cpu.gemm import Form, Route, route
from halfwise._backends.cpu.gemm.arguments import Variant
from halfwise._backends.cpu.gemm.launch import bind
from halfwise._backends.cpu.gemm.shapes import Layout, describe
from halfwise._backends.cpu.jit import F32, I8, I32, STORAGE_TYPES, Pointer, Schedule, kernel, loop
from halfwise._backends.cpu.jit.storage import StorageType
from halfwise._formats import BYTE_DTYPES, FLOAT8_DTYPES
from tests.guarded import guard_scratch, guarded
from tests.oracle import assert_same_bits
from tests.tensors import every_value, laid_out


class Arguments(NamedTuple):
    source: int
    target: int
    count: int


@kernel(Arguments)
def convert(job, task, scratch, isa, source, target):
    for i in loop(0, job.count, isa.lanes):
        (Pointer(job.target, target) + i).store((Pointer(job.source, source) + i).load(isa.lanes))


def converted(values, dtype, isa):
    result = torch.empty_like(values, dtype=dtype)
    convert.bind(Schedule(1, 1), (), isa, values.dtype, dtype).run(
        values.data_ptr(), result.data_ptr(), len(values)
    )
    return result


def test_widening(isa, dtype):
    assert_same_bits(converted(every_value(dtype), torch.float32, isa), every_value(dtype).float())


def test_narrowing(isa, dtype):
    """A float32 rounds by its top 20 bits and whether any other is set. This has every such case."""
    tops = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
    floats = torch.cat([tops, tops | 1, tops | 0xFFF]).view(torch.float32)
    assert_same_bits(converted(floats, dtype, isa), floats.to(dtype))


@pytest.mark.parametrize("stored", BYTE_DTYPES, ids=str)
@pytest.mark.parametrize("flushing", [False, True])
def test_every_byte_widens_exactly(isa, stored, flushing):
    values = torch.arange(256, dtype=torch.uint8).view(stored)
    torch.set_flush_denormal(flushing)
    try:
        widened = converted(values, torch.float32, isa)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(widened, values.float())


@pytest.mark.parametrize("stored", FLOAT8_DTYPES, ids=str)
def test_narrowing_to_float8(isa, stored):
    tops = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    floats = torch.cat([tops, tops | 1, tops | 0xFFFF]).view(torch.float32)
    assert torch.equal(converted(floats, stored, isa).view(torch.uint8), floats.to(stored).view(torch.uint8))


@pytest.mark.parametrize("stored", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("chosen", "rows", "layout"),
    [(Route.DOTS, 3, "T"), (Route.SCALED_ROWS, 3, "N"), (Route.BLOCKED, 29, "T"), (Route.BLOCKED, 29, "N")],
)
def test_a_row_of_the_table_is_all_that_a_product_needs(stored, chosen, rows, layout, monkeypatch):
    """Each operand has a type of its own, and bytes are not even in the table until this adds them."""
    monkeypatch.setitem(STORAGE_TYPES, torch.uint8, StorageType(I8, lambda bits: bits.to(I32).to(F32), None))
    guard_scratch(monkeypatch, "end")
    a = guarded(torch.randint(-4, 5, (rows, 533)).half(), "end")
    b = guarded(laid_out(torch.randint(256, (533, 77)).to(stored), layout), "end")
    out = guarded(torch.empty(rows, 77), "end")
    _, geometry = describe(Form.MM, *(Layout(None, x.shape, x.stride()) for x in (a, b)), None, None)
    variant = Variant(a.dtype, b.dtype, out.dtype, route.a_order(geometry), route.b_order(geometry))
    bind(chosen, geometry, variant, isas.current(), 2).run(
        a.data_ptr(), b.data_ptr(), out.data_ptr(), 0, 0, 0, 1, 0
    )
    assert torch.equal(out.double(), a.double() @ b.double())
