"""Addresses in generated code. Only `stream` needs them aligned."""

from __future__ import annotations

from typing import NamedTuple

import torch
from llvmlite import ir

from .storage import STORAGE_TYPES, StorageType
from .values import (
    I32,
    I64,
    POINTER,
    Number,
    Value,
    as_value,
    bits_in,
    builder,
    call_llvm,
    constant,
    lane_numbers,
    minimum,
    type_of,
    type_suffix,
    vector_of,
)

CACHE_LINE = 64


class Pointer:
    """The address of an element. As in C, adding to it counts elements.

    With a dtype as its `kind`, it points into a tensor: loads are widened to float32, and stores narrowed.
    """

    def __init__(self, address: Value | ir.Value, kind: ir.Type | torch.dtype | StorageType) -> None:
        self.llvm = builder().inttoptr(address.llvm, POINTER) if isinstance(address, Value) else address
        self.kind = kind
        stored = STORAGE_TYPES[kind] if isinstance(kind, torch.dtype) else kind
        stored = stored if isinstance(stored, StorageType) else StorageType(kind, _same, _same)
        self.element, self.widen, self.narrow = stored

    @property
    def bits(self) -> Pointer:
        """A pointer to the same elements that neither widens nor narrows."""
        return self.to(self.element)

    @property
    def per_line(self) -> int:
        """Elements in a cache line."""
        return 8 * CACHE_LINE // bits_in(self.element)

    def __add__(self, elements: Number) -> Pointer:
        moved = builder().gep(self.llvm, [as_value(elements).llvm], source_etype=self.element)
        return Pointer(moved, self.kind)

    def __getitem__(self, index: Number) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Number, value: Value) -> None:
        (self + index).store(value)

    def to(self, kind: ir.Type | torch.dtype | StorageType) -> Pointer:
        return Pointer(self.llvm, kind)

    def load(self, lanes: int | None = None, count: Value | None = None) -> Value:
        """One element, or a vector. With `count`, only that many lanes are read and the rest are zero."""
        loaded = type_of(self.element, lanes)
        if lanes is None or count is None:
            return self.widen(Value(builder().load(self.llvm, typ=loaded, align=1)))
        name = f"llvm.masked.load.{type_suffix(self.element, lanes)}.p0"
        zeros = constant(0, self.element, lanes)
        return self.widen(
            Value(call_llvm(name, loaded, [self.llvm, I32(1), _first(count, lanes), zeros.llvm]))
        )

    def store(self, value: Value, count: Value | None = None) -> None:
        """Write a value or a vector. With `count`, only that many lanes are written."""
        value = self.narrow(value)
        if value.lanes is None or count is None:
            builder().store(value.llvm, self.llvm, align=1)
        else:
            name = f"llvm.masked.store.{type_suffix(value.element, value.lanes)}.p0"
            call_llvm(name, ir.VoidType(), [value.llvm, self.llvm, I32(1), _first(count, value.lanes)])

    def stream(self, value: Value) -> None:
        """Store whole cache lines, which must be aligned, past the caches. A task then ends with `fence`."""
        store = builder().store(value.llvm, self.llvm, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))

    def load_strided(self, stride: Number, lanes: int, count: Value) -> Value:
        """`count` elements, `stride` apart. Further lanes repeat the last of them."""
        return self.widen(vector_of([self.bits[minimum(count - 1, lane) * stride] for lane in range(lanes)]))

    def store_strided(self, value: Value, stride: Value, count: Value) -> None:
        """The first `count` lanes, `stride` apart."""
        value = self.narrow(value)
        for lane in range(value.lanes or 0):
            with builder().if_then((count > lane).llvm):
                self.bits[stride * lane] = value[lane]

    def prefetch(self, level: int = 1) -> None:
        """Ask for this line in the L1 or L2 cache. It reads nothing, so any address is safe."""
        call_llvm("llvm.prefetch.p0", ir.VoidType(), [self.llvm, I32(0), I32(4 - level), I32(1)])

    def fetch_and_increment(self) -> Value:
        return Value(builder().atomic_rmw("add", self.llvm, I64(1), "monotonic"))


class Matrix(NamedTuple):
    """Contiguous rows that lie `stride` apart."""

    first: Pointer
    stride: Number

    def at(self, row: Number, column: Number = 0) -> Pointer:
        return self.first + (self.stride * row + column)

    def corner(self, row: Number, column: Number = 0) -> Matrix:
        """The part from there on."""
        return Matrix(self.at(row, column), self.stride)


def _same(value: Value) -> Value:
    return value


def _first(count: Value, lanes: int) -> ir.Value:
    return (lane_numbers(lanes) < minimum(count, lanes).to(I32)).llvm


def fence() -> None:
    builder().fence("seq_cst")


def keep_loads_apart() -> None:
    """Emits no instruction, but LLVM moves no load across it. Loads made early can cost registers."""
    builder().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def stack_array(element: ir.Type, length: int) -> Pointer:
    with builder().goto_entry_block():
        slot = builder().alloca(element, size=length)
    slot.type = POINTER  # llvmlite would otherwise refuse to store a vector through it
    return Pointer(slot, element)
