"""Where a kernel runs. Cases are made and judged on the CPU, and only the call under test is moved."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_map_only

from halfwise._backends.strides import extent
from tests.guarded import guarded

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def import_harness():
    pytest.importorskip("triton", reason="needs Triton, which has wheels only for Linux")
    from tests.gpu import harness

    return harness


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, there, back):
        ctx.moves = back, there
        return there(tensor.detach()).detach()

    @staticmethod
    def backward(ctx, grad):
        return _Moved.apply(grad, *ctx.moves), None, None


class Device:
    def __init__(self, name):
        self.name = name

    def place(self, tensor, side="end"):
        """A copy with the same strides. For the interpreter, it borders a page that cannot be touched."""
        size = extent(tensor.shape, tensor.stride())
        if not size:
            return torch.empty_like(tensor, device=self.name)
        tensor = tensor.resolve_conj().resolve_neg()
        if self.name == "cpu":
            return guarded(tensor, side)
        return tensor.as_strided((size,), (1,)).to(self.name).as_strided(tensor.shape, tensor.stride())

    def running(self, function):
        """`function` of CPU tensors, computed here. Gradients follow."""

        def moved(tensors, there, back):
            return tree_map_only(torch.Tensor, lambda tensor: _Moved.apply(tensor, there, back), tensors)

        @functools.wraps(function)
        def run(*arguments, **keywords):
            results = function(*moved(arguments, self.place, torch.Tensor.cpu), **keywords)
            return moved(results, torch.Tensor.cpu, self.place)

        return run
