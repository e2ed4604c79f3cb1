"""Comparing all that a program can see of a call, other than its values, with and without `enable()`."""

import contextlib
import functools
import itertools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import halfwise as hw
from tests.accelerate.differential import outcome


def _dense_tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.layout is torch.strided]


def traits(results, given):
    """Each result's layout, and the first of the `given` tensors and results whose memory it shares."""
    tensors = _dense_tensors(results)
    storages = [x.untyped_storage() for x in (*_dense_tensors(given), *tensors)]
    return [
        {
            "dtype": x.dtype,
            "shape": tuple(x.shape),
            "strides": x.stride() if x.numel() else None,
            "offset": x.storage_offset(),
            "is a view": x._is_view(),
            "requires grad": x.requires_grad,
            "is for inference": x.is_inference(),
            "can be resized": x.untyped_storage().resizable(),
            "shares memory with": [each is x.untyped_storage() for each in storages].index(True),
            "number": number,
        }
        for number, x in enumerate(tensors, len(storages) - len(tensors))
    ]


def _allow_a_new_tensor(ours, stock, are_gradients):
    """Stock's are often views of a temporary, which allows nothing more than not being one.

    Nor can a program rely on a gradient that is the upstream one, or a window on a larger temporary.
    """
    for mine, theirs in zip(ours, stock, strict=False):
        is_new, is_theirs_new = (each["shares memory with"] == each["number"] for each in (mine, theirs))
        if are_gradients or (is_new and is_theirs_new):
            mine["is a view"] |= theirs["is a view"]
        if are_gradients and is_new and (not is_theirs_new or theirs["offset"]):
            mine.update({name: theirs[name] for name in ("shares memory with", "strides", "offset")})


def assert_same_traits(ours, stock, what):
    assert len(ours) == len(stock), f"{what}: {len(ours)} tensors, and stock has {len(stock)}"
    for number, (mine, theirs) in enumerate(zip(ours, stock, strict=True)):
        differences = {name: (mine[name], theirs[name]) for name in mine if mine[name] != theirs[name]}
        assert not differences, f"{what} {number}, as (ours, stock's): {differences}"


def _copied(x):
    if x.layout is not torch.strided:
        return x
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


class Passes:
    """A forward pass on copies of the arguments, whose backward pass can be run later."""

    def __init__(self, function, arguments, copy=_copied):
        self.arguments = tree_map_only(torch.Tensor, copy, arguments)
        self.inputs = _dense_tensors(self.arguments)
        torch.default_generator.manual_seed(0)
        self.outputs = _dense_tensors(function(*self.arguments))
        self.upstream = []

    def backward(self, reverse_layout=False):
        recorded = [y for y in self.outputs if y.requires_grad]
        generator = torch.Generator().manual_seed(0)
        for y in recorded:
            order = list(range(y.dim()))[:: -1 if reverse_layout else 1]
            grad = torch.empty_permuted(y.shape, order, dtype=y.dtype)
            self.upstream.append(grad.copy_(torch.randn(y.shape, generator=generator)))
        leaves = [x for x in self.inputs if x.requires_grad]
        return torch.autograd.grad(recorded, leaves, self.upstream, allow_unused=True) if recorded else ()


def _both(run):
    """Ours and stock's, or None if the program does not work in stock PyTorch."""
    if isinstance(stock := outcome(run), Exception):
        return None
    with hw.enable():
        return run(), stock


def assert_same_layouts(function, arguments):
    def forward(mode):
        with mode():
            passes = Passes(function, arguments)
        return traits(passes.outputs, passes.inputs)

    def backward(reverse_layout):
        passes = Passes(function, arguments)
        return traits(passes.backward(reverse_layout), (passes.inputs, passes.outputs, passes.upstream))

    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        if both := _both(functools.partial(forward, mode)):
            _allow_a_new_tensor(*both, are_gradients=False)
            assert_same_traits(*both, f"under {mode.__name__}, output")
    for reverse_layout in (False, True):
        if both := _both(functools.partial(backward, reverse_layout)):
            _allow_a_new_tensor(*both, are_gradients=True)
            assert_same_traits(*both, "gradient")


def assert_same_freedom_to_edit(function, arguments):
    """What stock does not save may be overwritten before backward, or be made under `inference_mode`."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
        passes = Passes(function, arguments)
    # Editing a view would change how autograd differentiates it.
    kept = {
        x.untyped_storage() for x in (*_dense_tensors(saved), *filter(torch.Tensor._is_view, passes.outputs))
    }
    free = [x.untyped_storage() not in kept for x in (*passes.inputs, *passes.outputs)]

    def unedited():
        return Passes(function, arguments).backward()

    def edited():
        passes = Passes(function, arguments)
        for x in itertools.compress((*passes.inputs, *passes.outputs), free):
            x.untyped_storage().fill_(255)
            torch.autograd.graph.increment_version(x)
        return passes.backward()

    def from_inference_mode():
        flags = iter(free)

        def copy(x):
            with torch.inference_mode(x.layout is torch.strided and next(flags) and not x.requires_grad):
                return _copied(x)

        return Passes(function, arguments, copy).backward()

    for program in (edited, from_inference_mode):
        if both := _both(program):
            torch.testing.assert_close(both[0], hw.enable()(unedited)(), rtol=0, atol=0, equal_nan=True)


def assert_reading_copies_no_more(function, arguments):
    """A copy-on-write input that stock only reads stays shared."""
    originals = []

    def lazily_copied(x):
        originals.append(_copied(x.detach()))
        return originals[-1]._lazy_clone().requires_grad_(x.requires_grad) if x.layout is torch.strided else x

    def still_shared():
        passes = Passes(function, arguments, lazily_copied)
        passes.backward()
        return {number for number, x in enumerate(passes.inputs) if torch._C._is_cow_tensor(x)}

    if both := _both(still_shared):
        assert both[0] >= both[1], f"inputs {both[1] - both[0]} were copied"


def assert_checkpoints_survive_a_change(function, arguments):
    """Between forward and backward, the switch is thrown, or a dispatch mode starts or ends."""

    def checkpointed(*given):
        return checkpoint(function, *given, use_reentrant=False)

    def gradients(forward, backward):
        with contextlib.ExitStack() as stack:
            for context in forward:
                stack.enter_context(context())
            passes = Passes(checkpointed, arguments)
        with contextlib.ExitStack() as stack:
            for context in backward:
                stack.enter_context(context())
            return [None if x is None else x.shape for x in passes.backward()]

    counting = functools.partial(FlopCounterMode, display=False)
    for first, second in (([hw.enable], []), ([hw.enable], [hw.enable, counting])):
        for forward, backward in ((first, second), (second, first)):
            in_stock = ([each for each in side if each is not hw.enable] for side in (forward, backward))
            if not isinstance(stock := outcome(functools.partial(gradients, *in_stock)), Exception):
                assert gradients(forward, backward) == stock


CHECKS = (
    assert_same_layouts,
    assert_same_freedom_to_edit,
    assert_reading_copies_no_more,
    assert_checkpoints_survive_a_change,
)


def scrambled(x, rng):
    """A copy with its dimensions in any order, gaps, repeats, or odd strides where the size is 1."""
    order = rng.sample(range(x.dim()), x.dim())
    if x.dim() > 2 and rng.random() < 0.3:
        order = [1, *range(x.dim() - 1, 1, -1), 0]
    strides, step = [0] * x.dim(), rng.choice([1, 1, 1, 2])
    for dim in order:
        strides[dim] = rng.choice([0, 1, 1000]) if x.shape[dim] == 1 and rng.random() < 0.4 else step
        step *= max(x.shape[dim], 1) * rng.choice([1, 1, 1, 1, 1, 2])
    copy = x.new_empty_strided(x.shape, strides).copy_(x.detach())
    if x.is_floating_point() and x.dim() and rng.random() < 0.1:
        strides[rng.randrange(x.dim())] = 0
    return copy.as_strided(x.shape, strides).detach()


def varied(arguments, rng):
    """In other layouts, and with gradients for only some of them, since what a pass saves depends on that."""
    leaves = [x for x in _dense_tensors(arguments) if x.requires_grad]
    chosen = {id(x) for x in rng.sample(leaves, rng.choice([1, len(leaves)]) if leaves else 0)}
    return tree_map_only(
        lambda x: isinstance(x, torch.Tensor) and x.layout is torch.strided,
        lambda x: scrambled(x, rng).requires_grad_(id(x) in chosen),
        arguments,
    )


def assert_indistinguishable(function, arguments):
    """Returns False, having compared nothing, if stock PyTorch refuses the forward pass."""
    if isinstance(outcome(lambda: Passes(function, arguments)), Exception):
        return False
    for check in CHECKS:
        check(function, arguments)
    return True
