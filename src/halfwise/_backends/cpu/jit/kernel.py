"""Kernels: compiled on first use, and launched as numbered tasks on PyTorch's threads."""

import ctypes
import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from ...._process import fork_safe_lock, require_memory, uninterrupted
from ..isa import Isa
from . import cache, compiler, threads
from .control import Record, Variable, either, loop, repeat_while
from .memory import CACHE_LINE, Pointer, stack_array
from .values import F64, I8, I32, I64, POINTER, Value, builder, constant, defining

_ENTRY = "launch"
_HEADER = ("parallel_for", "tasks", "workers", "scratch_bytes", "scratch")

# One kernel compiles at a time, and a fork waits for it: the child would inherit LLVM's locks held.
_compiling = fork_safe_lock()


class Schedule(NamedTuple):
    """`tasks` tasks, on at most `workers` threads, each of which has `scratch_bytes` to itself."""

    tasks: int
    workers: int
    scratch_bytes: int = 0


class Kernel:
    """One variant of a kernel, ready to run."""

    def __init__(self, address: int, fields: dict[str, ir.Type]) -> None:
        # ctypes releases the GIL for the call.
        self._entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(address)
        self._codes = "".join("d" if kind is F64 else "q" for kind in fields.values())

    def launch(self, schedule: Schedule, arguments: Sequence[float]) -> None:
        """Run every task. The caller has checked the arguments, and keeps their memory alive."""
        self.bind(schedule, ())(*arguments)

    def bind(self, schedule: Schedule, last_arguments: Sequence[float]) -> Callable[..., None]:
        """`launch` as a function of the first arguments alone. The rest are packed once, here."""
        tasks, workers, scratch_bytes = schedule
        scratch_bytes += -scratch_bytes % CACHE_LINE
        first = len(self._codes) - len(last_arguments)
        pack = struct.Struct("q" + self._codes[:first]).pack
        header = struct.pack("4q", threads.parallel_for_address(), tasks, workers, scratch_bytes)
        tail, size = struct.pack(self._codes[first:], *last_arguments), workers * scratch_bytes

        def launch(*arguments: float) -> None:
            _owner, scratch, _ = threads.scratch(size)
            self._run(header + pack(scratch, *arguments) + tail)

        return launch

    def _run(self, block: bytes) -> None:
        if self._entry(block):
            raise RuntimeError("halfwise: PyTorch's thread pool could not run a kernel")


class Definition:
    """A kernel's source. Calling it with an instruction set and a variant gives the compiled `Kernel`."""

    def __init__(self, emit: Callable[..., None], fields: dict[str, ir.Type]) -> None:
        self._emit, self._fields = emit, fields
        self._compiled: dict[tuple[Hashable, ...], Kernel] = {}

    def __call__(self, isa: Isa, *variant: Hashable) -> Kernel:
        key = (isa, *variant)
        if key not in self._compiled:
            # Interrupted, llvmlite can keep its own lock, or lose the interrupt in a destructor.
            with _compiling, uninterrupted():
                if key not in self._compiled:
                    self._compiled[key] = self._load(isa, variant)
        return self._compiled[key]

    def _load(self, isa: Isa, variant: tuple[Hashable, ...]) -> Kernel:
        name, identity = self._emit.__name__, repr((self._emit.__module__, isa, variant))
        code = cache.load(name, identity)
        if code is None:
            require_memory(compiler.BYTES_TO_COMPILE, "a kernel's first use")
            code = compiler.compile_module(self.module(isa, *variant), isa)
            cache.save(name, identity, code)
        require_memory(compiler.BYTES_TO_LINK, "a kernel's first use")
        return Kernel(compiler.link(code, _ENTRY, isa), self._fields)

    def module(self, isa: Isa, *variant: Hashable) -> ir.Module:
        module = ir.Module(self._emit.__name__)
        worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64, I64, POINTER]), "worker")
        worker.linkage = "internal"
        worker.attributes.add("noinline")
        with defining(worker):
            begin, end, context = worker.args
            self._emit_worker(begin, end, context, isa, variant)
        entry = ir.Function(module, ir.FunctionType(I32, [POINTER]), _ENTRY)
        with defining(entry):
            _emit_entry(entry.args[0], worker)
        return module

    def _emit_worker(
        self, begin: ir.Value, end: ir.Value, context: ir.Value, isa: Isa, variant: tuple[Hashable, ...]
    ) -> None:
        shared = Pointer(context, I64)
        block = Pointer(shared[0], I64)
        header = _header(block)
        arguments = Record(block + len(_HEADER), self._fields)
        scratch = Pointer(header.scratch, I8) + Value(begin) * header.scratch_bytes
        # Each worker starts on a task of its own and then takes what is left, so a slow core holds none up.
        for first in loop(Value(begin), Value(end)):
            task = Variable(first)
            for _ in repeat_while(functools.partial(_remains, task, header)):
                self._emit(arguments, task.value, scratch, isa, *variant)
                task.value = (shared + 1).fetch_and_increment()
        builder().ret_void()


def _header(block: Pointer) -> Record:
    return Record(block, dict.fromkeys(_HEADER, I64))


def _remains(task: Variable, header: Record) -> Value:
    return task.value < header.tasks


def _emit_entry(block: ir.Value, worker: ir.Function) -> None:
    header = _header(Pointer(block, I64))
    shared = stack_array(I64, 2)  # the address of the arguments, and the next task that nobody has
    shared[0] = Value(builder().ptrtoint(block, I64))
    shared[1] = header.workers
    status = Variable(constant(0, I32))
    for threaded in either((header.workers > 1) & (header.parallel_for != 0)):
        if threaded:
            passed = [I64(0), header.workers.llvm, I64(1), worker, shared.llvm]
            signature = ir.FunctionType(I32, [value.type for value in passed])
            parallel_for = builder().inttoptr(header.parallel_for.llvm, signature.as_pointer())
            status.value = Value(builder().call(parallel_for, passed))
        else:
            builder().call(worker, [I64(0), header.workers.llvm, shared.llvm])
    builder().ret(status.value.llvm)


def kernel(*arguments: Any) -> Callable[[Callable[..., None]], Definition]:
    """Define a kernel by the code of one task: `emit(arguments, task, scratch, isa, *variant)`.

    The decorator takes the `NamedTuple` classes whose fields, each `int` or `float`, are the kernel's
    arguments, in the order that `launch` gets them. A variant is part of the cache key, by its `repr`.
    """
    kinds = {name: kind for group in arguments for name, kind in group.__annotations__.items()}
    fields = {name: F64 if "float" in str(kind) else I64 for name, kind in kinds.items()}
    return lambda emit: Definition(emit, fields)
