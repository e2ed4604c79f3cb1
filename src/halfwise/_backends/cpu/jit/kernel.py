"""Kernels: compiled on first use, and launched as numbered tasks on PyTorch's threads."""

import ctypes
import functools
import itertools
import struct
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

from llvmlite import ir

from ...._process import fork_safe_lock, require_memory, uninterrupted
from ..isa import Isa
from . import cache, compiler, threads
from .control import Record, Variable, call_address, either, loop, repeat_while, when
from .memory import CACHE_LINE, Pointer, stack_array
from .values import F32, F64, I8, I32, I64, POINTER, Number, Value, builder, constant, defining

_ENTRY = "launch"
# A launch's block of 8-byte words holds these, then each buffer's offset, then the kernel's arguments.
_HEADER = ("parallel_for", "tasks", "workers", "scratch_bytes", "scratch")
SCRATCH_WORD = _HEADER.index("scratch")
POOL_FAILED = "halfwise: PyTorch's thread pool could not run a kernel"

# One kernel compiles at a time, and a fork waits for it: the child would inherit LLVM's locks held.
_compiling = fork_safe_lock()

# In generated code, a float32 `Pointer` to each of a schedule's buffers, by its name.
# Its `shared` has the first thread's, which all may use.
Scratch = SimpleNamespace
Emit = Callable[..., None]


class Schedule(NamedTuple):
    """`tasks` tasks on at most `workers` threads. Each thread has buffers of its own, of so many floats."""

    tasks: int
    workers: int
    scratch: Mapping[str, int] = MappingProxyType({})


class Code(NamedTuple):
    """One variant of a kernel, as a C function of a launch's block."""

    entry: Any  # takes bytes, and returns 0 on success
    formats: str  # of the arguments, for `struct`


@dataclass(eq=False)
class Launch:
    """A kernel with its schedule and its last arguments. An `array` among them is passed by its address."""

    code: Code
    schedule: Schedule
    arguments: Sequence[Any]

    def __post_init__(self) -> None:
        (tasks, workers, buffers), formats = self.schedule, self.code.formats
        *offsets, scratch_bytes = _offsets(buffers.values())
        numbers = [each.buffer_info()[0] if isinstance(each, array) else each for each in self.arguments]
        first = len(formats) - len(numbers)
        head = struct.pack("4q", threads.parallel_for_address(), tasks, workers, scratch_bytes)
        middle, tail = array("q", offsets).tobytes(), struct.pack(formats[first:], *numbers)
        pack = struct.Struct(f"{len(head)}sq{len(middle)}s{formats[:first]}{len(tail)}s").pack
        # One tuple: between two products the weights have flushed the cache, and each lookup is a miss.
        self._packed = self.code.entry, pack, head, middle, tail, workers * scratch_bytes

    def run(self, *arguments: float) -> None:
        """Run every task. The caller has checked the addresses, and keeps their memory alive."""
        entry, pack, head, middle, tail, needed = self._packed
        _owner, scratch, size = threads.kept.scratch
        if size < needed:
            _owner, scratch, size = threads.new_scratch(needed)
        if entry(pack(head, scratch, middle, *arguments, tail)):
            raise RuntimeError(POOL_FAILED)

    def block(self, *arguments: float) -> "Block":
        """What `run` would call and pass, for machine code that makes the call itself."""
        entry, pack, head, middle, tail, needed = self._packed
        words = array("q", pack(head, 0, middle, *arguments, tail))
        start = ctypes.cast(entry, ctypes.c_void_p).value or 0
        return Block(start, words, len(_HEADER) + len(self.schedule.scratch), needed)


class Block(NamedTuple):
    entry: int
    words: "array[int]"  # the one at SCRATCH_WORD is still to be filled in
    first_argument: int  # its place among the words
    scratch_bytes: int


def _offsets(floats: Any) -> list[int]:
    """In bytes, where each buffer starts, on a cache line, and where the last one ends."""
    return list(itertools.accumulate((4 * size + -4 * size % CACHE_LINE for size in floats), initial=0))


class Kernel:
    """A kernel's source, and its compiled variants. `fields` gives a variant's arguments."""

    def __init__(
        self, emit: Emit, fields: Callable[..., dict[str, ir.Type]], then: Emit | None = None
    ) -> None:
        self._emit, self._fields, self._then = emit, fields, then
        self._compiled: dict[tuple[Hashable, ...], Code] = {}

    def bind(self, schedule: Schedule, arguments: Sequence[Any], isa: Isa, *variant: Hashable) -> Launch:
        """A launch of a variant, which is compiled if need be, with these last arguments."""
        key = (isa, tuple(schedule.scratch), variant)
        if key not in self._compiled:
            # Interrupted, llvmlite can keep its own lock, or lose the interrupt in a destructor.
            with _compiling, uninterrupted():
                if key not in self._compiled:
                    self._compiled[key] = self._load(*key)
        return Launch(self._compiled[key], schedule, arguments)

    def _load(self, isa: Isa, buffers: tuple[str, ...], variant: tuple[Hashable, ...]) -> Code:
        name, identity = self._emit.__name__, repr((self._emit.__module__, isa, buffers, variant))
        code = cache.load(name, identity)
        if code is None:
            require_memory(compiler.BYTES_TO_COMPILE, "a kernel's first use")
            code = compiler.compile_module(self.module(isa, buffers, variant), isa)
            cache.save(name, identity, code)
        require_memory(compiler.BYTES_TO_LINK, "a kernel's first use")
        # ctypes releases the GIL for the call.
        entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(compiler.link(code, _ENTRY, isa))
        return Code(entry, "".join("d" if kind is F64 else "q" for kind in self._fields(*variant).values()))

    def module(self, isa: Isa, buffers: Sequence[str], variant: Sequence[Hashable]) -> ir.Module:
        module = ir.Module(self._emit.__name__)
        vars(module).update(isa=isa, subroutines={})
        worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64, I64, POINTER]), "worker")
        worker.linkage = "internal"
        worker.attributes.add("noinline")
        with defining(worker):
            self._emit_worker(worker, isa, buffers, variant)
        entry = ir.Function(module, ir.FunctionType(I32, [POINTER]), _ENTRY)
        with defining(entry):
            status = _emit_entry(entry.args[0], worker)
            if self._then:
                with when(status == 0):
                    self._then(*self._inputs(Pointer(entry.args[0], I64), 0, buffers, variant), isa, *variant)
            builder().ret(status.llvm)
        return module

    def _inputs(
        self, block: Pointer, worker: Number, buffers: Sequence[str], variant: Sequence[Hashable]
    ) -> tuple[Record, Scratch]:
        header, offsets = _header(block), block + len(_HEADER)

        def buffers_of(worker: Number) -> dict[str, Pointer]:
            own = Pointer(header.scratch, I8) + header.scratch_bytes * worker
            return {name: (own + offsets[i]).to(F32) for i, name in enumerate(buffers)}

        scratch = Scratch(**buffers_of(worker), shared=Scratch(**buffers_of(0)))
        return Record(offsets + len(buffers), self._fields(*variant)), scratch

    def _emit_worker(
        self, worker: ir.Function, isa: Isa, buffers: Sequence[str], variant: Sequence[Hashable]
    ) -> None:
        begin, end, shared = Value(worker.args[0]), Value(worker.args[1]), Pointer(worker.args[2], I64)
        block = Pointer(shared[0], I64)
        header, (arguments, scratch) = _header(block), self._inputs(block, begin, buffers, variant)
        # Each worker starts on a task of its own and then takes what is left, so a slow core holds none up.
        for first in loop(begin, end):
            task = Variable(first)
            for _ in repeat_while(functools.partial(_remains, task, header)):
                self._emit(arguments, task.value, scratch, isa, *variant)
                task.value = (shared + 1).fetch_and_increment()
        builder().ret_void()


def _header(block: Pointer) -> Record:
    return Record(block, dict.fromkeys(_HEADER, I64))


def _remains(task: Variable, header: Record) -> Value:
    return task.value < header.tasks


def _emit_entry(block: ir.Value, worker: ir.Function) -> Value:
    header = _header(Pointer(block, I64))
    shared = stack_array(I64, 2)  # the address of the arguments, and the next task that nobody has
    shared[0] = Value(builder().ptrtoint(block, I64))
    shared[1] = header.workers
    status = Variable(constant(0, I32))
    for threaded in either((header.workers > 1) & (header.parallel_for != 0)):
        if threaded:
            passed = [I64(0), header.workers.llvm, I64(1), worker, shared.llvm]
            status.value = call_address(header.parallel_for, *passed)
        else:
            builder().call(worker, [I64(0), header.workers.llvm, shared.llvm])
    return status.value


def kernel(*arguments: Any, then: Emit | None = None) -> Callable[[Emit], Kernel]:
    """Define a kernel by the code of one task: `emit(arguments, task, scratch, isa, *variant)`.

    The decorator takes the `NamedTuple` classes whose fields, each `int` or `float`, are the kernel's
    arguments, in the order that a launch gets them. A variant is part of the cache key, by its `repr`.
    `then(arguments, scratch, isa, *variant)` runs once, after all the tasks.
    """
    kinds = {name: kind for group in arguments for name, kind in group.__annotations__.items()}
    fields = {name: F64 if "float" in str(kind) else I64 for name, kind in kinds.items()}
    return lambda emit: Kernel(emit, lambda *variant: fields, then)
