"""A small language for writing SIMD kernels in Python.

A kernel is a Python function that runs once, at compile time, and emits LLVM IR as it goes. Arithmetic on
a `Value`, `loop` and `when` happen in the machine code. Python's own `for`, `if` and lists happen while it
is generated, which is how one definition unrolls to any register tile and vector width.
"""

# ruff: noqa: F401
from .control import (
    Record,
    Variable,
    call_address,
    clear,
    either,
    loop,
    repeat_while,
    subroutine,
    switch,
    vectors,
    when,
)
from .kernel import Kernel, Launch, Schedule, Scratch, kernel
from .memory import CACHE_LINE, Matrix, Pointer, fence, keep_loads_apart, stack_array
from .storage import STORAGE_TYPES, as_factor, narrow_bfloat16_pairs, widen_bfloat16_pairs
from .values import (
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    NO,
    YES,
    Number,
    Value,
    constant,
    first_lanes,
    fma,
    intrinsic,
    lane_numbers,
    maximum,
    minimum,
    select,
    shuffle,
    vector_of,
)
