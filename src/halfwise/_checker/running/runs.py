"""One forward and backward pass of the target. The search for the user's frames stops at this file."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ... import precision
from ..._containers import tensors_in
from ..._formats import FORMATS
from ..._internals.subclasses import plain
from ..._process import interruptible
from ...precision._names import SETTINGS
from ..findings import Location
from .calls import is_discrete, is_real
from .observer import Observer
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
# Unit gradients for each of a million logits would overflow float16 where no real loss does.
_UPSTREAM_NORM = 64
# Not one that a user picks, or the gradient would equal an input, and a norm's derivative would cancel.
_SEED = 0x6772_6164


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

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs), (), members)

    def sites(self) -> Sites:
        return Sites(self.state.paths, self.caller)


@dataclass
class Run:
    outputs: dict[str, Tensor] | None = None
    gradients: dict[str, Tensor] | None = None
    exception: Exception | None = None
    decisions: dict[str, Tensor] = field(default_factory=dict)  # the integer and boolean outputs


class UsageError(TypeError):
    """The caller's mistake, and not the target's."""


def input_dtype(mode: str) -> torch.dtype | None:
    """What a run in this mode casts its inputs and weights to, if anything."""
    return None if mode == AS_IS else _FULL_PRECISION.get(mode) or precision.mode(mode).input_dtype


def run(job: Job, mode: str, observer: Observer, around_forward: Any = None) -> Run:
    """Run forward and backward. `mode` is a precision mode, `as-is`, `float32` or `float64`."""
    dtype = input_dtype(mode)
    outcome = Run()
    with ExitStack() as undo:
        undo.enter_context(_environment(mode))
        undo.callback(observer.rewind_generators)
        copies = undo.enter_context(job.state.working_copies(dtype))
        leaves = {name: tensor for name, tensor, _ in copies if tensor.requires_grad and tensor.is_leaf}
        args, kwargs = _inputs(job, dtype, copies, leaves)
        observer.note_inputs(copies)
        try:
            with (
                observer,
                torch.set_grad_enabled(job.backward),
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
                elif is_discrete(each):
                    outcome.decisions[name] = each
            ends = [end for end in ends if end.requires_grad]
            if job.backward and ends and leaves:
                outcome.gradients = _backward(job, mode, observer, ends, leaves)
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
def _environment(mode: str) -> Iterator[None]:
    """Enter the mode, and suspend the caller's settings. Leaving it restores flags and default dtype."""
    with ExitStack() as undo:
        undo.enter_context(random_state_restored())
        undo.enter_context(optimizers_restored())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(precision.mode("ieee"))
        undo.enter_context(_without_autocast(None))
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")  # the hook is ours
        if mode != "float32":  # the target's warnings are shown once
            warnings.simplefilter("ignore")
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        torch.set_default_dtype(_FULL_PRECISION.get(mode, torch.float32))
        if mode in SETTINGS:
            # Hardware keeps small products exact, which would hide what larger inputs will meet.
            undo.enter_context(precision.mode(mode, emulate=True if SETTINGS[mode].products else None))
        yield


@contextmanager
def _without_autocast(default: torch.dtype | None) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(torch.autocast("cpu", default, enabled=False))
        undo.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        torch.set_autocast_enabled("cuda", False)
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
        if job.backward and (given.requires_grad or (job.differentiates_all and is_real(plain(given)))):
            leaves[name] = tensor.requires_grad_()
            tensor = tensor.clone()  # a leaf could not be changed in place
        copies.append((name, tensor, given))
        return tensor

    return copy_nested((job.args, job.kwargs), convert)


def _backward(
    job: Job, mode: str, observer: Observer, ends: list[Tensor], leaves: dict[str, Tensor]
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(_SEED)
    upstream = [torch.ones_like(end) if job.loss_fn else _random_like(end, generator) for end in ends]
    if job.loss_scale != 1:
        # Scaled in float32, as by a GradScaler, so the cast back is part of backward.
        with observer:
            ends = [end.to(torch.promote_types(end.dtype, torch.float32)) * job.loss_scale for end in ends]
        upstream = [gradient.to(end.dtype) for gradient, end in zip(upstream, ends, strict=True)]
    observer.note_inputs([("an upstream gradient", gradient, gradient) for gradient in upstream])
    nodes = _graph(ends)
    # Outside a region, autocast's dtype is the device's default again.
    default = torch.float16 if mode.startswith("cuda-") else torch.bfloat16
    with ExitStack() as undo:
        for node in nodes:
            undo.enter_context(node.register_prehook(lambda _, at=node: setattr(observer.sites, "node", at)))
        undo.enter_context(_without_autocast(default))
        undo.enter_context(observer)
        undo.enter_context(interruptible())
        if any("CheckpointFunction" in node.name() for node in nodes):  # the reentrant kind refuses `grad`
            torch.autograd.backward(ends, upstream)
            gradients = tuple(leaf.grad for leaf in leaves.values())
        else:
            gradients = torch.autograd.grad(ends, list(leaves.values()), upstream, allow_unused=True)
    named = zip(leaves, gradients, strict=True)
    return {f"the gradient of {name}": x.detach() for name, x in named if x is not None and is_real(x)}


def _random_like(output: Tensor, generator: torch.Generator) -> Tensor:
    """A random upstream gradient that both half formats hold exactly, so that it is alike in every run."""
    values = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    if values.numel() == 1:
        values.fill_(1)
    values *= min(1, _UPSTREAM_NORM / max(1, values.numel()) ** 0.5)
    return values.bfloat16().half().to(output)


def _graph(ends: list[Tensor]) -> list[Any]:
    seen: dict[Any, None] = {}
    waiting: list[Any] = [end.grad_fn for end in ends]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node.next_functions:
            seen[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(seen)
