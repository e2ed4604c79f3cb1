"""Comparing a call under `enable()` with the same call in stock half and in float64."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import halfwise as hw
from tests.oracle import half_ulp

# Operators that a kernel of PyTorch's calls from within, where no mode sees them.
_CALLED_WITHIN = {
    "_embedding_bag_backward": "_embedding_bag_dense_backward",
    "index_put": "_index_put_impl_",
    "put": "put_",
}


def outcome(run):
    """The result, or the error."""
    torch.default_generator.manual_seed(0)
    try:
        return run()
    except Exception as error:
        return error


def converted(arguments, dtype, wide=False):
    """Copies with the same strides, which share memory as the originals do.

    float32 becomes `dtype`, unless something has that dtype already. If `wide`, both become float64.
    """
    has_half = any(getattr(x, "dtype", None) is dtype for x in tree_leaves(arguments))
    changed = (dtype, torch.float32) if wide or not has_half else ()
    storages = {}

    def convert(x):
        if not isinstance(x, torch.Tensor):
            return torch.float64 if wide and x is dtype else x
        kind = (torch.float64 if wide else dtype) if x.dtype in changed else x.dtype
        if x.layout is not torch.strided:
            return x.detach().to(kind, copy=True).requires_grad_(x.requires_grad)
        storage = x.untyped_storage()
        if (storage, kind) not in storages:
            storages[storage, kind] = x.new_empty(0).set_(storage).to(kind, copy=True)
        copy = storages[storage, kind].as_strided(x.shape, x.stride(), x.storage_offset())
        return copy.detach().requires_grad_(x.requires_grad)

    return tree_map(convert, arguments)


def assert_same_error(ours, stock):
    if isinstance(ours, Exception) or isinstance(stock, Exception):
        assert (type(ours), str(ours)) == (type(stock), str(stock)), (ours, stock)


def assert_pytorchs_error(call, kind):
    """`call()` raises a `kind` in stock PyTorch, and the same error under `enable()`."""
    stock = outcome(call)
    assert isinstance(stock, kind), stock
    with hw.enable():
        assert_same_error(outcome(call), stock)


def _lacks_half_kernel(stock):
    return isinstance(stock, RuntimeError) and "not implemented for" in str(stock)


def _layout(x):
    return x.shape, x.stride() if x.layout is torch.strided and x.numel() else x.layout


def assert_no_worse(ours, stock, exact, dtype):
    """Of three outcomes, each a list of tensors or an error. Where stock has no half kernel, ours may."""
    if _lacks_half_kernel(stock) and not isinstance(ours, Exception):
        stock = [x.to(dtype) if x is not None and x.is_floating_point() else x for x in exact]
    assert_same_error(ours, stock)
    if isinstance(stock, Exception):
        return
    assert not isinstance(exact, Exception), exact
    for number, (mine, theirs, truth) in enumerate(zip(ours, stock, exact, strict=True)):
        assert (mine is None) == (theirs is None), f"result {number}"
        if mine is not None:
            if theirs.layout is torch.strided and theirs.storage_offset() and not mine.storage_offset():
                theirs = theirs.clone()  # a window on a larger temporary
            assert (mine.dtype, _layout(mine)) == (theirs.dtype, _layout(theirs)), f"result {number}"
            _assert_as_close(*(x.detach().to_dense() for x in (mine, theirs, truth)), dtype, number)


def _assert_as_close(ours, stock, exact, dtype, number):
    """Each element is within stock's largest error, and one rounding more, at the scale of the largest.

    Stock's roundings can cancel by luck, so the right answer, rounded, can be that much further off.
    """
    same = (ours == stock) | (ours == exact.to(ours.dtype)) | (ours.isnan() & (stock.isnan() | exact.isnan()))
    if same.all():
        return
    assert ours.is_floating_point(), f"result {number} differs"
    finite = exact.to(ours.dtype).isfinite()
    assert (same | finite).all(), f"result {number} is wrong where float64's is not finite"
    stock_error = (stock.double() - exact)[finite].abs().nan_to_num(0, 0).max()
    bound = stock_error + half_ulp(exact[finite].abs().max(), dtype)
    error = (ours.double() - exact)[~same].abs().max()
    assert error <= bound, f"result {number} is off by {error:.3g}, and stock's by {stock_error:.3g}"


class Call(NamedTuple):
    op: torch._ops.OpOverload
    arguments: tuple
    keywords: dict


class _Recorder(TorchDispatchMode):
    def __init__(self, families, dtype):
        super().__init__()
        self._families, self._dtype, self.made = families, dtype, []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        name, keywords = op.overloadpacket.__name__, keywords or {}
        names = {name.removesuffix("_"), _CALLED_WITHIN.get(name, name).removesuffix("_")}
        if names & self._families and any(getattr(x, "dtype", None) is self._dtype for x in arguments):
            self.made.append(Call(op, *converted((arguments, keywords), self._dtype)))
        return op(*arguments, **keywords)


def calls_made(run, families, dtype):
    """`run`'s calls to some operators, named without overload or final underscore, on tensors of `dtype`."""
    with _Recorder(families, dtype) as recorder:
        outcome(run)
    return recorder.made


def _inputs(op):
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]


def assert_other_forms_agree(call, overloads):
    """Repeat a call below autograd, and in each `out` and in-place form among `overloads`, named as `mm.out`.

    Returns those that were reached.
    """
    name = call.op.overloadpacket.__name__
    reached = {call.op.name().removeprefix("aten::"), _CALLED_WITHIN.get(name)}
    with hw.enable(), torch.no_grad():
        expected = _repeated(call, call.op)
    if isinstance(expected, Exception):
        return reached
    for overload in overloads:
        packet, _, variant = overload.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), variant or "default")
        if packet.removesuffix("_") != name.removesuffix("_") or _inputs(op) != _inputs(call.op):
            continue
        if any(argument.is_out for argument in op._schema.arguments):
            _assert_refuses_overlap_alike(call, op, expected)
        for mode, sized in ((torch.no_grad, True), (torch.inference_mode, False)):
            with mode():
                stock = _repeated(call, op, expected, sized)
                with hw.enable():
                    ours = _repeated(call, op, expected, sized)
            # PyTorch's `binary_cross_entropy` forgets to resize an empty `out`.
            is_unsized = not sized and packet == "binary_cross_entropy" and isinstance(stock, RuntimeError)
            if (_lacks_half_kernel(stock) or is_unsized) and not isinstance(ours, Exception):
                stock = ours
            assert_same_error(ours, stock)
            if not isinstance(ours, Exception):
                reached.add(overload)
                for mine, theirs, wanted in zip(ours, stock, expected, strict=True):
                    if mine is not None:
                        assert _layout(mine) == _layout(theirs), overload
                        # A form may be left to PyTorch, or meet other strides and so add in another order.
                        _assert_as_close(mine, theirs, wanted.double(), wanted.dtype, overload)
    return reached


def _assert_refuses_overlap_alike(call, op, like):
    """With a first `out` that starts one element into the first argument, or whose elements coincide."""
    names = [argument.name for argument in op._schema.arguments if argument.is_out]

    def run(repeats):
        (first, *others), keywords = converted((call.arguments, call.keywords), _half_dtype(call))
        outs = [torch.empty_like(x) for x in like]
        memory = first.new_zeros(first.numel() + like[0].numel() + 1)
        first = memory[: first.numel()].view(first.shape).copy_(first)
        outs[0] = (
            memory[first.numel()].expand_as(like[0])
            if repeats
            else memory[1:][: like[0].numel()].view_as(like[0])
        )
        return op(first, *others, **keywords, **dict(zip(names, outs, strict=True)))

    for repeats in (False, True):
        with torch.no_grad():
            stock = outcome(lambda repeats=repeats: run(repeats))
            if isinstance(stock, Exception) and not _lacks_half_kernel(stock):
                assert_pytorchs_error(lambda repeats=repeats: run(repeats), Exception)


def _repeated(call, op, like=(), sized=False):
    """`op`'s results on a copy of the call's arguments. Each `out` is empty, or if `sized` full of NaN."""
    arguments, keywords = converted((call.arguments, call.keywords), _half_dtype(call))
    names = [argument.name for argument in op._schema.arguments if argument.is_out]
    outs = {
        name: torch.full_like(x, torch.nan if x.is_floating_point() else -1) if sized else x.new_empty(0)
        for name, x in zip(names, like, strict=False)
    }
    results = outcome(lambda: tree_leaves(op(*arguments, **keywords, **outs)))
    if not isinstance(results, Exception) and (outs or op.overloadpacket.__name__.endswith("_")):
        written = list(outs.values()) or arguments[:1]
        assert all(result is out for result, out in zip(results, written, strict=False)), op
    return results


def _half_dtype(call):
    return next(
        x.dtype for x in call.arguments if getattr(x, "dtype", None) in (torch.float16, torch.bfloat16)
    )
