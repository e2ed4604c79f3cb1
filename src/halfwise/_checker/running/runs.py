"""One forward and backward pass of the target. The search for the user's frames stops at this file."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ... import precision
from ..._containers import tensors_in
from ..._formats import FORMATS, HALF_DTYPES
from ..._internals.subclasses import plain
from ..._process import interruptible
from ...precision._names import SETTINGS
from ..findings import Location
from . import memory
from .backward import Keep, gradients
from .calls import is_discrete, is_real
from .detours import Detour, FunctionDetours
from .observer import Absent, Observer
from .sites import Sites
from .state import (
    State,
    WorkingCopy,
    cast_copy,
    copy_nested,
    members,
    optimizers_restored,
    random_state_restored,
    walk,
)

AS_IS = "as-is"
MODES = (*precision.NAMES, AS_IS)
_FULL_PRECISION = {"float32": torch.float32, "float64": torch.float64}


@dataclass(frozen=True)
class Job:
    """The target with one set of inputs."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: State
    caller: Location  # stands for any line that is not the user's
    backward: bool
    loss_fn: Callable[[Any], Tensor] | None
    loss_scale: float
    differentiates_all: bool = False  # every floating-point input, not only those that require a gradient
    keeps_leaves: bool = True  # whether an input that is a leaf stays one, so that autocast caches its cast
    half_default: bool = False  # whether the default dtype is that of half weights and inputs
    detours: frozenset[Detour] = frozenset()
    change: Callable[[], AbstractContextManager[object]] = ExitStack  # around each mode's run

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs), (), members)

    def halves(self) -> list[torch.dtype]:
        """The half dtypes that the weights and inputs have already."""
        dtypes = {tensor.dtype for tensor in (*self.state.tensors(), *self.tensors())}
        return [dtype for dtype in HALF_DTYPES if dtype in dtypes]

    def sites(self) -> Sites:
        return Sites(self.state.paths, self.caller)


@dataclass
class Run:
    outputs: dict[str, Tensor] | None = None
    gradients: dict[str, Any] | None = None  # what was kept of each
    exception: Exception | None = None
    decisions: dict[str, Tensor | int] = field(default_factory=dict)  # the integer and boolean outputs


class UsageError(TypeError):
    """The caller's mistake, and not the target's."""


def input_dtype(mode: str) -> torch.dtype | None:
    """What a run in this mode casts its inputs and weights to, if anything."""
    return None if mode == AS_IS else _FULL_PRECISION.get(mode) or precision.mode(mode).input_dtype


def run(job: Job, mode: str, observer: Observer, keep: Keep | None = None, around_forward: Any = None) -> Run:
    """Run forward and backward. `mode` is a precision mode, `as-is`, `float32` or `float64`.

    `keep` gets each gradient as soon as it is whole, and returns what to hold of it.
    """
    dtype = input_dtype(mode)
    outcome = Run()
    memory.release()
    with ExitStack() as undo:
        undo.enter_context(_environment(job, mode, is_compiled=isinstance(observer, Absent)))
        observer.detours = job.detours
        undo.callback(observer.rewind_generators)
        copies = undo.enter_context(job.state.working_copies(dtype))
        leaves = {name: tensor for name, tensor, _ in copies if tensor.requires_grad and tensor.is_leaf}
        args, kwargs = _inputs(job, dtype, copies, leaves)
        observer.note_inputs(copies)
        try:
            with (
                observer,
                torch.set_grad_enabled(job.backward),
                FunctionDetours(job.detours, job.caller) if job.detours else ExitStack(),
                around_forward or ExitStack(),
                interruptible(),
            ):
                returned = job.function(*args, **kwargs)
                outputs = {
                    name: _comparable(name, each)
                    for name, each in walk(returned, "output")
                    if isinstance(each, Tensor) and each.dtype in FORMATS
                }
                ends = list(outputs.values())
                if job.loss_fn is not None:
                    outputs["loss"] = _checked_loss(job.loss_fn(returned))
                    ends = [outputs["loss"]]
            # A captured tensor that is returned gets its old memory back after the run.
            outcome.outputs = {name: output.detach() for name, output in outputs.items()}
            for name, each in walk(returned, "output"):
                if isinstance(each, float):
                    outcome.outputs[name] = torch.tensor(each, dtype=torch.float64)
                elif is_discrete(each) or isinstance(each, int):
                    outcome.decisions[name] = each
            if job.backward and leaves and any(end.requires_grad for end in ends):
                # Outside a region, autocast's dtype is the device's default again.
                with _without_autocast(torch.float16 if mode.startswith("cuda-") else torch.bfloat16):
                    is_loss = job.loss_fn is not None
                    outcome.gradients = gradients(ends, is_loss, job.loss_scale, leaves, observer, keep)
        except UsageError as error:
            raise TypeError(*error.args) from None
        except Exception as error:
            outcome.exception = error
    return outcome


def _comparable(name: str, output: Tensor) -> Tensor:
    """The output as a plain dense tensor. Raise if it cannot be one, since skipping it would hide faults."""
    if output.is_nested:
        output = torch.cat([part.flatten() for part in output.unbind()])
    output = plain(output if output.layout is torch.strided else output.to_dense())
    if not is_real(output := output.resolve_neg()):
        kind = "a meta tensor" if output.is_meta else f"a {type(output).__name__}"
        raise UsageError(f"check: {name} is {kind}, whose values cannot be compared")
    return output


def _checked_loss(loss: Any) -> Tensor:
    loss = plain(loss)
    if not is_real(loss) or loss.numel() != 1:
        got = f"{loss.dtype} of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        raise UsageError(
            f"check: loss_fn must return a floating-point tensor of one element, but returned {got}"
        )
    return loss


@contextmanager
def _environment(job: Job, mode: str, is_compiled: bool) -> Iterator[None]:
    """Enter the mode, and suspend the caller's settings. Leaving it restores flags and default dtype."""
    with ExitStack() as undo:
        undo.enter_context(random_state_restored())
        undo.enter_context(optimizers_restored())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(precision.mode("ieee"))
        undo.enter_context(_without_autocast(torch.get_autocast_dtype("cpu")))
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")  # the hook is ours
        if mode != "float32":  # the target's warnings are shown once
            warnings.simplefilter("ignore")
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("default" if is_compiled else "force_eager"))
        if mode in SETTINGS:
            # Hardware keeps small products exact, which would hide what larger inputs will meet.
            undo.enter_context(precision.mode(mode, emulate=True if SETTINGS[mode].products else None))
        # `.half()` leaves the default dtype alone, and a real autocast block caches its weights' casts.
        default = _FULL_PRECISION.get(mode, torch.float32)
        if job.half_default and mode not in _FULL_PRECISION:
            default = input_dtype(mode) or next(iter(job.halves()), default)
        torch.set_default_dtype(default)
        torch.set_autocast_cache_enabled(True)
        if mode not in _FULL_PRECISION:
            undo.enter_context(job.change())
        yield


@contextmanager
def _without_autocast(default: torch.dtype) -> Iterator[None]:
    """It opens no block of autocast's, or the end of the target's own would not clear the weight cache."""
    with ExitStack() as undo:
        undo.callback(torch.clear_autocast_cache)
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        undo.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        for device in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype("cpu", default)
        torch.clear_autocast_cache()
        yield


def _inputs(
    job: Job, dtype: torch.dtype | None, copies: list[WorkingCopy], leaves: dict[str, Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    already_copied = {id(tensor) for _, tensor, _ in copies}

    def convert(path: str, given: Tensor) -> Tensor:
        if id(given) in already_copied:
            return given
        name = path.replace("[0]", "args", 1) if path.startswith("[0]") else path.replace("[1]", "kwargs", 1)
        tensor = cast_copy(given, dtype)
        if job.keeps_leaves and given.requires_grad and given.is_leaf:
            leaves[name] = tensor.requires_grad_()
        elif job.backward and (given.requires_grad or (job.differentiates_all and is_real(plain(given)))):
            leaves[name] = tensor.requires_grad_()
            tensor = tensor.clone()  # a leaf could not be changed in place
        copies.append((name, tensor, given))
        return tensor

    return copy_nested((job.args, job.kwargs), convert)
