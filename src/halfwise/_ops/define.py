"""What every operator has in common: registration, and derivatives that hold under every transform.

`torch.library.register_autograd` would be shorter, but under it `torch.func.jvp` silently gives zeros and
`torch.func.grad` raises.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.overrides import has_torch_function

from .. import _compile_cache
from .._internals import autograd, dispatch, interception, operators
from .._internals.operators import OpOverload
from .._internals.subclasses import all_plain

_library = dispatch.lasting_library("halfwise", "FRAGMENT")
# A graph opens its dual level where Python cannot see it, and may then call a public function.
_has_traced_forward_mode = False
# PyTorch would abort on getting a tensor back.
_TOO_LATE = "halfwise: its operators cannot run while Python shuts down; use atexit, and not a destructor"


class Derivatives(Protocol):
    """An operator's derivatives. Whatever has one item per argument has a list for a list argument.

    Both directions are written with differentiable operators, which gives the higher derivatives.
    """

    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[torch.Tensor | None]:
        """The tensors to keep as `ctx.saved_tensors`. Anything else is put on `ctx`."""

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        """A gradient or None per argument. If the output is a list, so is `grad`, with None where unused."""

    def jvp(self, ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """The output's tangent, from a tangent or None per argument. `saved` replaces `ctx.saved_tensors`."""


def define_operator(
    schema: str,
    *,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    derivatives: Derivatives,
    vmap: Callable[..., Any],
    dense_cpu_kernel: Callable[..., Any] | None = None,
    unused_by_backward: Callable[..., Sequence[int]] | None = None,
    flops: Callable[..., int] | None = None,
    tags: Sequence[torch.Tag] = (),
) -> OpOverload:
    """Define `torch.ops.halfwise.<name>`. The schema has no keyword-only arguments and mutates nothing.

    `unused_by_backward` takes the arguments. It gives the places of those saved tensors that are not needed
    for the gradients of the arguments that require one. `flops` takes them with shapes in place of tensors,
    and `out_shape`.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op: OpOverload = getattr(torch.ops.halfwise, name).default
    dispatch.register_kernel(_library, name, _guarded(kernel), "CompositeExplicitAutograd")
    if dense_cpu_kernel:
        dispatch.register_kernel(_library, name, _guarded(dense_cpu_kernel), "CPU")
    for key in ("NestedTensorCPU", "NestedTensorCUDA"):
        dispatch.register_kernel(_library, name, functools.partial(_refuse_nested, name), key)
    recording = _autograd_kernel(op, name, derivatives, unused_by_backward)
    dispatch.register_kernel(_library, name, recording, "Autograd", with_keyset=True)
    if "Tensor?[]" in schema:
        for key in ("Negative", "Conjugate", "ZeroTensor"):
            dispatch.register_kernel(_library, name, _materialising_kernel(op), key)
    torch.library.register_fake(op, _fake_kernel(fake), lib=_library)
    torch.library.register_vmap(op, vmap, lib=_library)
    if flops:
        interception.count_flops(op, flops)
    return op


def call(op: OpOverload, *arguments: Any) -> Any:
    """Call an operator from a public function, past the autograd kernel if no derivative can be wanted."""
    if torch.compiler.is_compiling() or autograd.is_transformed() or _has_traced_forward_mode:
        return op(*arguments)
    flat = _flatten(arguments)
    # A handler of `__torch_function__` may bring in tensors of its own.
    if has_torch_function(flat) or (torch.is_grad_enabled() and autograd.any_requires_grad(*flat)):
        return op(*arguments)
    with dispatch.below_autograd():
        return op(*arguments)


def _guarded(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel, given plain aliases of subclass tensors, and refused while Python shuts down."""
    is_finalizing, message = sys.is_finalizing, _TOO_LATE  # by then, modules may have been emptied

    def guarded(*arguments: Any) -> Any:
        if is_finalizing():
            raise RuntimeError(message)
        return kernel(*all_plain(arguments))

    return guarded


def _fake_kernel(fake: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*arguments: Any) -> Any:
        global _has_traced_forward_mode
        _has_traced_forward_mode |= autograd.inside_forward_ad()
        # A graph is traced before it is looked up, and its stored backward pass may be another release's.
        _compile_cache.depend_on("operators")
        return fake(*arguments)

    return _guarded(traced)


def _refuse_nested(name: str, *arguments: Any) -> None:
    raise NotImplementedError(f"halfwise::{name} needs dense tensors, but got a nested one")


def _materialising_kernel(op: OpOverload) -> Callable[..., Any]:
    """A kernel that resolves lazy signs and zeros. PyTorch does that itself, except in a `Tensor?[]`."""

    def materialised(argument: Any) -> Any:
        if isinstance(argument, list):
            return [materialised(item) for item in argument]
        return argument.clone() if isinstance(argument, torch.Tensor) else argument

    return lambda *arguments: op(*map(materialised, arguments))


def _flatten(arguments: Sequence[Any]) -> list[Any]:
    flat: list[Any] = []
    for argument in arguments:
        if isinstance(argument, list | tuple):
            flat += argument
        else:
            flat.append(argument)
    return flat


def _nest(flat: Sequence[Any], lengths: Sequence[int | None] | None) -> Sequence[Any]:
    if lengths is None:
        return flat
    items = iter(flat)
    return [next(items) if length is None else [next(items) for _ in range(length)] for length in lengths]


def _autograd_kernel(
    op: OpOverload,
    name: str,
    derivatives: Derivatives,
    unused_by_backward: Callable[..., Sequence[int]] | None,
) -> Callable[..., Any]:
    redispatch = dispatch.redispatcher(op)
    defaults = operators.argument_defaults(op)

    def compute(keys: Any, arguments: Sequence[Any]) -> Any:
        with dispatch.below_autograd():
            return redispatch(keys & dispatch.AFTER_AUTOGRAD, *arguments)

    # Autograd sees only tensors that are passed one by one, so lists arrive here flattened.
    def forward(ctx: Any, call: tuple[Any, Sequence[Any], tuple[bool, bool] | None], *flat: Any) -> Any:
        keys, arguments, outer_modes = call
        if outer_modes:
            # Both kinds of autograd are off in here, but outer transforms record if they did for the caller.
            with torch.set_grad_enabled(outer_modes[0]), autograd.forward_ad_recording(outer_modes[1]):
                output = compute(keys, arguments)
        else:
            output = compute(keys, arguments)
        lengths = [len(item) if isinstance(item, list | tuple) else None for item in arguments]
        ctx.list_lengths = lengths if lengths.count(None) < len(lengths) else None
        ctx.returns_list = isinstance(output, list)
        ctx.set_materialize_grads(False)
        saved = derivatives.save(ctx, arguments, output)
        ctx.save_for_forward(*saved)  # only until `apply` returns
        if unused_by_backward and not outer_modes and (unused := unused_by_backward(*arguments)):
            saved = [None if place in unused else tensor for place, tensor in enumerate(saved)]
        ctx.save_for_backward(*saved)
        return tuple(output) if ctx.returns_list else output

    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad
        if all(grad is None for grad in grads):
            return (None,) * len(needed)
        grad = all_plain(list(grads)) if ctx.returns_list else all_plain(grads)[0]
        recording = autograd.is_transformed() and autograd.forward_ad_is_recording()
        # Forward settled the dtypes. A region around the call to backward must not change them.
        with dispatch.without_autocast(), autograd.forward_ad_recording(recording):
            return None, *_flatten(derivatives.backward(ctx, _nest(needed[1:], ctx.list_lengths), grad))

    def jvp(ctx: Any, _call: None, *tangents: torch.Tensor | None) -> Any:
        # An outer jvp must see this one's arithmetic, or second derivatives would silently lose a term.
        with autograd.forward_ad_recording(True):
            saved = [None if x is None else autograd.primal_of(x) for x in ctx.saved_tensors]
            tangent = derivatives.jvp(ctx, saved, _nest(tangents, ctx.list_lengths))
        return tuple(tangent) if ctx.returns_list else tangent

    dispatch.hide_from_dynamo(backward)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    node: Any = type("Halfwise" + name.title().replace("_", ""), (autograd.SingleLevelFunction,), methods)

    def kernel(keys: Any, *given: Any) -> Any:
        arguments: Sequence[Any] = (*given, *defaults[len(given) :])  # the dispatcher drops trailing defaults
        if autograd.is_transformed():
            arguments = all_plain(arguments)
            outer_modes = torch.is_grad_enabled(), autograd.forward_ad_is_recording()
            with autograd.allow_single_level_function():
                output = node.apply((keys, arguments, outer_modes), *_flatten(arguments))
        # In a graph that has opened a dual level, only `apply` can see the tangents.
        elif autograd.forward_ad_is_recording() or (
            torch.is_grad_enabled() and autograd.any_requires_grad(*arguments)
        ):
            arguments = all_plain(arguments)
            output = node.apply((keys, arguments, None), *_flatten(arguments))
        else:
            return compute(keys, arguments)
        return list(output) if isinstance(output, tuple) else output

    return kernel


def mapped_first(x: torch.Tensor, dim: int | None, size: int) -> torch.Tensor:
    """`x` with `vmap`'s dimension first. One that is not mapped is expanded to that dimension's size."""
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def total(terms: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """The sum of a derivative's terms, of which at least one is not None."""
    first, *others = (term for term in terms if term is not None)
    return sum(others, first)
