"""Elementwise functions that are defined in float64, and looked up in tables for half inputs.

Operators find a function's definition by its name. `values` and `scaled_derivatives` choose the back end.
"""

import contextlib
import os
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
import torch

from .._formats import FORMATS, HALF_DTYPES, round_once
from .._internals.tensors import empty_on_cpu
from . import triton
from .cpu import lookup as cpu
from .operands import check_storages
from .reference import lookup as reference
from .strides import elementwise_strides, is_dense
from .tables import in_fresh_thread, lend, upload

# From a float64 vector to one of the same length.
Formula = Callable[[torch.Tensor], torch.Tensor]

PATTERNS = 1 << 16

_CPU = torch.device("cpu")

# A formula makes many passes. At this length its temporaries stay in the L2 cache.
_CHUNK = PATTERNS

# Every 61st input is evaluated a second time, at another position. A prime, to meet all kinds of pattern.
_REPEAT_STRIDE = 61

# Weak, so that a function and its tables go when its last user does.
_by_name: "weakref.WeakValueDictionary[str, Definition]" = weakref.WeakValueDictionary()

# A traced graph holds only the name, and its backward pass may run after the function was dropped.
_recently_traced: "deque[Definition]" = deque(maxlen=32)


class Definition:
    """A function and its first derivatives, in order, as formulas that run on any device."""

    def __init__(self, name: str, *formulas: Formula) -> None:
        self.name, self.formulas = name, formulas
        self._tables: dict[tuple[int, torch.dtype, torch.device], torch.Tensor] = {}
        self._building = threading.RLock()
        _by_name[name] = self

    def evaluate(self, x: torch.Tensor, order: int) -> torch.Tensor:
        """The derivative of that order (0 is the function) at a float64 vector."""
        if order >= len(self.formulas):
            raise NotImplementedError(
                f"halfwise: {self.name} has derivatives up to order {len(self.formulas) - 1}, not {order}"
            )
        formula = self.formulas[order]
        if not x.is_cpu or len(x) <= _CHUNK:
            return formula(x)
        return torch.cat([formula(chunk) for chunk in x.split(_CHUNK)])

    def table(self, order: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """By bit pattern: the function's values in `dtype`, or a derivative in float64.

        In float32 a derivative could overflow or vanish where its product with a bfloat16 gradient does not.
        """
        key = (order, dtype, device)
        if key not in self._tables:
            with self._building:
                if key not in self._tables:
                    self._tables[key] = self._build(order, dtype, device)
        return self._tables[key]

    def _build(self, order: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device == _CPU:
            return in_fresh_thread(lambda: self._fill(order, dtype))
        table = self.table(order, dtype, _CPU)
        return upload(table if order == 0 or _has_float64(device) else table.float(), device)

    def _fill(self, order: int, dtype: torch.dtype) -> torch.Tensor:
        every_value = torch.arange(PATTERNS, device=_CPU).to(torch.int16).view(dtype).double()
        exact = self._evaluate_for_table(every_value, order)
        return (exact if order else round_once(exact, dtype)).clone(memory_format=torch.contiguous_format)

    def _evaluate_for_table(self, x: torch.Tensor, order: int) -> torch.Tensor:
        return self.evaluate(x, order)


class UserDefinition(Definition):
    """A user's function: its results are checked, and the derivatives that it lacks come from autograd."""

    def __init__(self, *formulas: Formula) -> None:
        self.label: str = getattr(formulas[0], "__name__", type(formulas[0]).__name__)
        # Never reused, so that a graph saved by one process cannot find another's function.
        super().__init__(f"{self.label}-{uuid.uuid4().hex}", *formulas)

    def evaluate(self, x: torch.Tensor, order: int) -> torch.Tensor:
        on_cpu, is_long = x.cpu(), len(x) > PATTERNS
        return in_fresh_thread(lambda: self._derivative(on_cpu, order), parallel=is_long).to(x.device)

    def _evaluate_for_table(self, x: torch.Tensor, order: int) -> torch.Tensor:
        results = self._derivative(torch.cat([x, x[::_REPEAT_STRIDE]]), order)
        table, repeats = results[: len(x)], results[len(x) :]
        if order == 0:
            # The inputs include NaN, which a reduction spreads to every result.
            if table.isnan().all():
                raise ValueError(f"tabulate: {self.label} gives NaN for every input. Is it elementwise?")
            # A vectorised loop and its scalar remainder may differ, but only slightly or at a few inputs.
            agree = torch.isclose(table[::_REPEAT_STRIDE], repeats, rtol=2.0**-11, atol=0, equal_nan=True)
            if agree.double().mean() < 0.9:
                raise ValueError(
                    f"tabulate: {self.label} gives different results for equal inputs. "
                    "It must be elementwise, and not random."
                )
        return table

    def _derivative(self, x: torch.Tensor, order: int) -> torch.Tensor:
        given = min(order, len(self.formulas) - 1)
        x = x.detach().clone()  # the formula may work in place
        if given < order:
            return self._by_autograd(x.requires_grad_(), given, order)
        result = self._call(given, x)
        if result.requires_grad:
            raise ValueError(
                f"tabulate: {self._describe(given)} depends on a tensor that requires grad, but a table "
                "would neither follow its changes nor give it a gradient. Detach that tensor."
            )
        return result

    def _by_autograd(self, x: torch.Tensor, given: int, order: int) -> torch.Tensor:
        problem = f"tabulate: autograd cannot differentiate {self._describe(given)}"
        remedy = "Write it with differentiable PyTorch operators" + (
            "." if given else ", or pass derivative=."
        )
        try:
            result = self._call(given, x.clone())
        except RuntimeError as error:
            raise RuntimeError(f"{problem} ({error}). {remedy}") from error
        if not result.requires_grad:
            raise RuntimeError(f"{problem}: its result is not connected to its input. {remedy}")
        # Anomaly detection is process-wide, and would stop at the NaN that every table holds.
        checks_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        with torch.autograd.set_detect_anomaly(True, False) if checks_nan else contextlib.nullcontext():
            for reached in range(given + 1, order + 1):
                if not result.requires_grad:  # the derivative before this one is a constant
                    return torch.zeros_like(result)
                (result,) = torch.autograd.grad(
                    result, x, torch.ones_like(result), create_graph=reached < order, materialize_grads=True
                )
        return result.detach()

    def _call(self, order: int, x: torch.Tensor) -> torch.Tensor:
        shape = x.shape
        result: object = self.formulas[order](x)
        if isinstance(result, np.ndarray):
            result = torch.from_numpy(result.copy())
        if not isinstance(result, torch.Tensor):
            raise TypeError(
                f"tabulate: {self._describe(order)} must return a tensor, not {type(result).__name__}"
            )
        if result.dtype is not torch.float64:
            raise TypeError(
                f"tabulate: {self._describe(order)} must return float64, so that its result is rounded "
                f"once, but it returned {result.dtype}"
            )
        if result.shape != shape:
            raise ValueError(
                f"tabulate: {self._describe(order)} must be elementwise, but it turned shape {list(shape)} "
                f"into {list(result.shape)}"
            )
        return result.cpu()

    def _describe(self, order: int) -> str:
        return f"the derivative of {self.label}" if order else self.label


def _has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def find(name: str) -> Definition:
    definition = _by_name.get(name)
    if definition is None:
        raise LookupError(
            f"halfwise: there is no tabulated function {name!r} in this process. Compiled and exported code "
            "refers to one by name, so keep what hw.tabulate returned for as long as that code runs."
        )
    return definition


def keep_for_traced_code(definition: Definition) -> None:
    if definition not in _recently_traced.copy():
        _recently_traced.append(definition)


def _release_locks() -> None:
    """Give a forked child new locks. The thread that was building a table does not exist there."""
    for definition in list(_by_name.values()):
        definition._building = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_locks)


def check_input(x: torch.Tensor, name: str, argument: str = "the input") -> None:
    if x.dtype not in FORMATS:
        raise NotImplementedError(
            f"{name}: {argument} must be float16, bfloat16, float32 or float64, but it is {x.dtype}"
        )
    if x.layout is not torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else x.layout
        raise NotImplementedError(f"{name}: {argument} must be a dense tensor, but it is {kind}")


def check_gradient(grad: torch.Tensor, x: torch.Tensor, name: str, order: int) -> None:
    check_input(x, name)
    check_input(grad, name, "the gradient")
    if order < 1:
        raise ValueError(f"{name}: the order of a derivative must be at least 1, but it is {order}")
    if grad.shape != x.shape or grad.device != x.device:
        raise ValueError(
            f"{name}: the gradient has shape {list(grad.shape)} on {grad.device}, but the input has shape "
            f"{list(x.shape)} on {x.device}"
        )


def values(x: torch.Tensor, name: str) -> torch.Tensor:
    check_input(x, name)
    definition, out = find(name), _result_of(x)
    if x.numel() == 0:
        return out
    if x.is_cpu or x.is_cuda:
        check_storages(x)
    if x.dtype not in HALF_DTYPES:
        return _into(out, _in_float64(definition, x, 0))
    return _lookup_for(x).values(lend(definition.table(0, x.dtype, x.device)), x, out)


def scaled_derivatives(
    grad: torch.Tensor, x: torch.Tensor, name: str, order: int, strides: Sequence[int] | None = None
) -> torch.Tensor:
    """`grad` times a derivative at `x`, in the dtype of `x` and with these strides. `grad` may be wider."""
    check_gradient(grad, x, name, order)
    if strides and x.numel() and not (len(strides) == x.dim() and is_dense(x.shape, tuple(strides))):
        raise ValueError(
            f"{name}: the strides {strides} are not those of a dense tensor of shape {list(x.shape)}"
        )
    definition, out = find(name), _result_of(x, strides)
    if x.numel() == 0:
        return out
    if x.is_cpu or x.is_cuda:
        check_storages(x, grad)
    if x.dtype not in HALF_DTYPES:
        slopes = _in_float64(definition, x, order)
        return _into(out, slopes * grad.to(slopes.device))
    backend = _lookup_for(x) if grad.dtype is x.dtype else reference
    return backend.scaled_derivatives(lend(definition.table(order, x.dtype, x.device)), grad, x, out)


def _result_of(x: torch.Tensor, strides: Sequence[int] | None = None) -> torch.Tensor:
    """A new tensor, by default laid out as PyTorch lays out `f(x)`."""
    layout = tuple(x.shape), tuple(strides or elementwise_strides(x.shape, x.stride()))
    return empty_on_cpu(*layout, x.dtype) if x.is_cpu else x.new_empty_strided(*layout)


def _lookup_for(x: torch.Tensor) -> ModuleType:
    if triton.serves(x):
        from .triton import lookup

        return lookup
    return cpu if x.is_cpu else reference


def _in_float64(definition: Definition, x: torch.Tensor, order: int) -> torch.Tensor:
    wide = (x if _has_float64(x.device) else x.cpu()).double()
    return definition.evaluate(wide.reshape(-1), order).reshape(x.shape)


def _into(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return out.copy_(result if result.device == out.device else result.to(out.dtype))
