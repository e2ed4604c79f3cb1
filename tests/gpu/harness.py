"""Triton with no GPU: its interpreter, and its compiler, each behind the real launch code.

`TRITON_INTERPRET` would bind the whole process, and with it the compiler's tests and any real GPU.
"""

import contextlib
import functools
import types
from pathlib import Path
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from halfwise._backends import triton as backend
from halfwise._backends.cpu import mlp_inference

SOURCES = Path(backend.__file__).parent
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

_interpreted = functools.cache(interpreter.InterpretedFunction)
# The interpreter takes over the modules that a function's globals name. `tl.sum` is written with `tl.core`.
_USES_THE_LANGUAGE = types.SimpleNamespace(__globals__={"core": tl.core})


class Memory:
    """Watches one launch. Programs run in turn here, but at once on a GPU, where sharing would be a race."""

    def __init__(self):
        self.reads, self.writes = [], []

    def watching(self, access, log, mask_position):
        def watched(pointers, *arguments):
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            addresses = pointers.data[np.broadcast_to(arguments[mask_position].data, pointers.data.shape) > 0]
            assert not (addresses % size).any(), "a misaligned access"
            log.append(addresses)
            return access(pointers, *arguments)

        return watched

    def assert_no_race(self):
        written = np.concatenate([np.empty(0, np.uint64), *self.writes])
        distinct = np.sort(written)
        assert (distinct[1:] != distinct[:-1]).all(), "an address is written twice"
        if self.reads and distinct.size:
            read = np.concatenate(self.reads)
            nearest = distinct[np.searchsorted(distinct, read).clip(max=distinct.size - 1)]
            assert (nearest != read).all(), "an address is both read and written"


def _load_with_garbage(pointers, mask, other, *options):
    """A lane that is masked off is undefined on a GPU. The interpreter would make it zero."""
    builder = interpreter.interpreter_builder
    if other is None:
        kind = pointers.get_element_ty()
        garbage = np.empty(pointers.data.shape, interpreter._get_np_dtype(kind))
        garbage.reshape(-1).view(np.uint8)[:] = 0xFF
        other = interpreter.TensorHandle(garbage, kind)
    return type(builder).create_masked_load(builder, pointers, mask, other, *options)


def _exp_as_on_a_gpu(x):
    """By a power of two, whose rounded exponent costs accuracy in proportion to x."""
    return interpreter.TensorHandle(np.exp2(x.data * np.float32(np.log2(np.e))), x.dtype.scalar)


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6 takes `int` of an array of one element, which NumPy 2.4 refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@contextlib.contextmanager
def interpreting():
    """CPU tensors are routed as a GPU's would be, and the launches run in the interpreter."""
    builder = interpreter.interpreter_builder

    def run(kernel, *arguments, **options):
        memory = Memory()
        load = memory.watching(_load_with_garbage, memory.reads, 0)
        store = memory.watching(builder.create_masked_store, memory.writes, 1)
        scope = interpreter._patch_lang(_USES_THE_LANGUAGE)
        try:
            with (
                mock.patch.multiple(
                    builder, create_masked_load=load, create_masked_store=store, create_exp=_exp_as_on_a_gpu
                ),
                np.errstate(all="ignore"),
            ):
                _interpreted(kernel.fn).run(*arguments, **options)
        finally:
            scope.restore()
        memory.assert_no_race()

    def call(function, *arguments, **keywords):
        return _interpreted(function.fn).rewrite()(*arguments, **keywords)

    with (
        mock.patch.multiple(JITFunction, run=run, __call__=call),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
        _cpu_routed_as_gpu(),
    ):
        yield


@contextlib.contextmanager
def compiling(target):
    """Launches go as far as on a GPU, through Triton's own choice of variant, and stop short of running."""
    compiled, run = [], JITFunction.run
    driver = types.SimpleNamespace(
        get_current_device=lambda: target,  # the key of Triton's own cache of variants
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
    )

    def compile_only(kernel, *arguments, warmup, **options):
        compiled.append(run(kernel, *arguments, warmup=True, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        # Profilers set this hook, and for it Triton writes each variant's constants as JSON.
        mock.patch.object(triton.knobs.runtime, "jit_post_compile_hook"),
        _cpu_routed_as_gpu(),
    ):
        yield compiled


@contextlib.contextmanager
def _cpu_routed_as_gpu():
    with (
        mock.patch.multiple(backend, serves=lambda tensor: backend.is_switched_on()),
        mock.patch.multiple(mlp_inference, infer=lambda *arguments: None),  # no GPU tensor takes it
    ):
        yield


@contextlib.contextmanager
def counting_launches():
    names, run = [], JITFunction.run

    def counted(kernel, *arguments, **options):
        names.append(kernel.fn.__name__)
        return run(kernel, *arguments, **options)

    with mock.patch.object(JITFunction, "run", counted):
        yield names
