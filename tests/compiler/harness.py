"""Compiling with the back end, beside guard pages, and judging by float64."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from halfwise._backends.strides import extent
from halfwise._compiler import driver, program
from tests import guarded as pages

compiled = functools.partial(torch.compile, backend="halfwise", fullgraph=True)


def guarded(tensor, side):
    """Beside an unreadable page, which is outside its storage: PyTorch's scatters copy a whole storage."""
    return torch.from_dlpack(pages.guarded(tensor, side))


def guard_buffers(monkeypatch, side):
    """Make every temporary a tensor of its own. It borders an unreadable page, and starts as NaN."""
    finish = driver.Driver.finish

    def finish_with_tensors(self, module):
        for buffer in self._makers:
            self.tensor(buffer)
        return finish(self, module)

    def allocate(shape, strides, dtype):
        poison = torch.full([extent(shape, strides) * dtype.itemsize], 255, dtype=torch.uint8)
        fresh = poison.view(dtype).as_strided(shape, strides) if len(poison) else None
        return torch.empty_strided(shape, strides, dtype=dtype) if fresh is None else guarded(fresh, side)

    monkeypatch.setattr(driver.Driver, "finish", finish_with_tensors)
    monkeypatch.setattr(program, "empty_on_cpu", allocate)


def doubled(tree):
    def convert(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x.clone()

    return tree_map_only(torch.Tensor, convert, tree)


def error(results, exact):
    """The relative error of some tensors, taken together."""
    found, wanted = (
        torch.cat([x.double().flatten() for x in tree_leaves(each)]) for each in (results, exact)
    )
    return ((found - wanted).norm() / wanted.norm()).item()


def assert_exact(function, *inputs, **options):
    """On values whose every result is exact in half, the outputs and the inputs afterwards are float64's."""
    wide = doubled(inputs)
    found, wanted = compiled(function, **options)(*inputs), function(*wide)
    torch.testing.assert_close(doubled((found, inputs)), (wanted, wide), rtol=0, atol=0, equal_nan=True)
    return found


def integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape).to(dtype)
