"""Ordinary calls that between them reach every CPU kernel, with float64 as their judge."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import halfwise as hw
from tests.regroup.oracle import SMALL, sliced


class Job(NamedTuple):
    function: Callable
    shapes: list
    plain: Callable | None = None  # the same without halfwise, if `function` names it


def lstm(x, *weights):
    state = x.new_zeros(2, 1, x.shape[1], 19).unbind()
    return torch.lstm(x, state, [weight / 4 for weight in weights], False, 1, 0.0, False, False, False)[0]


def mlp(x, weight, bias):
    return hw.mlp(x, [weight], [bias], "silu", activate_last=True)


def regroup(function, *values):
    return torch.cat(function(list(values), *SMALL), 1)


def averaged(x, end):
    average = x.detach().clone()
    hw.optim.lerp_([average], [end], 0.25, step=1)
    return x + average + end


def quantized(function, x):
    weight = (torch.arange(130 * 203) % 251 - 125).view(130, 203)
    return function(x, weight.float().to(torch.float8_e4m3fn), torch.linspace(0.001, 0.01, 130))


attend = functools.partial(F.scaled_dot_product_attention, scale=0.1)

JOBS = {
    "product": Job(torch.mm, [(150, 90), (90, 170)]),
    "skinny product": Job(F.linear, [(3, 200), (300, 200)]),
    "slabs": Job(torch.mm, [(2, 530), (530, 270)]),
    "16 rows": Job(F.linear, [(15, 203), (130, 203)]),
    "32 rows": Job(F.linear, [(30, 203), (130, 203)]),
    "mlp": Job(mlp, [(30, 40), (50, 40), (50,)], lambda *inputs: F.silu(F.linear(*inputs))),
    "8-bit weights": Job(
        functools.partial(quantized, lambda x, weight, scale: hw.linear(x, weight, scale=scale)),
        [(3, 203)],
        functools.partial(quantized, lambda x, weight, scale: F.linear(x, weight.double()) * scale),
    ),
    "lookup": Job(F.silu, [(300, 300)]),
    "regroup": Job(
        functools.partial(regroup, hw.regroup), [(70, 22), (70, 46)], functools.partial(regroup, sliced)
    ),
    "attention": Job(attend, [(2, 2, 40, 24)] * 3),
    "generation": Job(lambda x: x[:, :, :1] + torch.no_grad()(attend)(x[:, :, :1], x, x), [(2, 2, 70, 24)]),
    "lstm": Job(lstm, [(3, 12, 11), (76, 11), (76, 19)]),
    "indexed sum": Job(lambda table: F.embedding(torch.arange(3000) % 7, table), [(7, 90)]),
    "many uses": Job(lambda x: torch.stack([x] * 9), [(7, 90)]),
    "average": Job(averaged, [(70, 90)] * 2, lambda x, end: x + x.lerp(end, 0.25).detach() + end),
    "layer norm": Job(lambda x, weight: F.layer_norm(x, [90], weight), [(200, 90), (90,)]),
    "group norm": Job(lambda x, weight: F.group_norm(x, 2, weight), [(3, 6, 30, 33), (6,)]),
    "softmax": Job(lambda x: x.softmax(1), [(200, 90)]),
    "log-softmax": Job(lambda x: x.log_softmax(1), [(200, 90)]),
    "cross entropy": Job(lambda x: F.cross_entropy(x, torch.arange(200) % 90, reduction="sum"), [(200, 90)]),
    "argmax": Job(lambda x: x * x.argmax(1, keepdim=True), [(200, 90)]),
    "pooling": Job(lambda x: F.avg_pool2d(x, 3), [(3, 6, 30, 33)]),
    "convolution": Job(F.conv2d, [(2, 20, 12, 12), (24, 20, 3, 3)]),
    "depthwise": Job(functools.partial(F.conv2d, groups=20), [(2, 20, 12, 12), (20, 1, 3, 3)]),
    "few channels": Job(F.conv_transpose2d, [(2, 24, 9, 9), (24, 3, 3, 3)]),
}


def _drawn(shape, dtype, generator):
    return torch.randn(shape, generator=generator).to(dtype)


def _both_passes(function, shapes, half, dtype):
    generator = torch.Generator().manual_seed(0)  # threads would share the global one
    leaves = [_drawn(shape, half, generator).to(dtype).requires_grad_() for shape in shapes]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, _drawn(out.shape, half, generator).to(dtype))


def run(name, dtype=torch.float16):
    """The result, then the gradients. The caller has enabled halfwise and switched oneDNN off."""
    return _both_passes(JOBS[name].function, JOBS[name].shapes, dtype, dtype)


def assert_right(name, results):
    """A rounding's relative error is under half of `eps`, and no job rounds more than four times in a row."""
    job, dtype = JOBS[name], results[0].dtype
    exact = _both_passes(job.plain or job.function, job.shapes, dtype, torch.float64)
    for result, expected in zip(results, exact, strict=True):
        assert (result - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm(), name


def check(names=JOBS, dtype=torch.float16):
    for name in names:
        assert_right(name, run(name, dtype))
