"""Vector gathers. For a generic x86 CPU, LLVM would turn its own `llvm.masked.gather` into scalar loads."""

from llvmlite import ir

from ..isa import Isa
from .memory import Pointer
from .values import F64, I1, I8, I32, Value, bits_in, call_llvm, constant, shuffle, type_of

# By CPU and loaded type: the intrinsic, and its number of lanes.
_INTRINSICS = {
    "x86-64-v3": {I32: ("avx2.gather.d.d.256", 8), F64: ("avx2.gather.d.pd.256", 4)},
    "x86-64-v4": {I32: ("avx512.mask.gather.dpi.512", 16), F64: ("avx512.mask.gather.dpd.512", 8)},
}


def can_gather(isa: Isa) -> bool:
    return isa.llvm_cpu in _INTRINSICS and isa.lanes >= _INTRINSICS[isa.llvm_cpu][I32][1]


def gather(table: Pointer, indices: Value, loaded: ir.Type, isa: Isa) -> Value:
    """An I32 or F64 from the address of `table[i]`, for each of `isa.lanes` I32 indices.

    A load that is wider than the table's elements reaches into the next, so such a table needs padding.
    """
    name, lanes = _INTRINSICS[isa.llvm_cpu][loaded]
    scale = bits_in(table.element) // 8
    if name.startswith("avx512"):
        controls = [constant(1, I1, lanes).llvm, I32(scale)]
    else:
        controls = [constant(-1, I32, 8).reinterpret(loaded).llvm, I8(scale)]

    def piece(first: int) -> Value:
        operands = [constant(0, loaded, lanes).llvm, table.llvm, indices.part(first, lanes).llvm, *controls]
        return Value(call_llvm(f"llvm.x86.{name}", type_of(loaded, lanes), operands))

    pieces = [piece(first) for first in range(0, isa.lanes, lanes)]
    while len(pieces) > 1:
        lanes *= 2
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [shuffle(low, range(lanes), high) for low, high in pairs]
    return pieces[0]
