"""Softmax, cross entropy, the norms, and the other operators that `enable()` has a kernel for."""

import functools
import itertools

import torch
import torch.nn.functional as F

from ..case import DTYPES, Table
from .sums import FLOAT32, case

LAST = torch.channels_last
# How many times the first dimension grows: from a million elements, which the L3 cache holds, to 16 million.
SCALES = (1, 16)


def cross_entropy(x, **options):
    return F.cross_entropy(x, _classes(x.shape), **options)


@functools.cache
def _classes(shape):
    return torch.randint(shape[1], (shape[0], *shape[2:]))


def batch_norm(x, weight, bias):
    return F.batch_norm(x, *_statistics(len(weight), x.dtype), weight, bias, training=True)


@functools.cache
def _statistics(channels, dtype):
    return torch.zeros(channels, dtype=dtype), torch.ones(channels, dtype=dtype)


def group_norm(x, weight, bias):
    return F.group_norm(x, 32, weight, bias)


# Each is a function, the shapes of its tensors, and the first one's memory format if that is not the usual.
ON_EVERY_PATH = {
    "softmax": (lambda x: x.softmax(-1), [(1024, 1024)]),
    "softmax of short rows": (lambda x: x.softmax(-1), [(8192, 128)]),
    "log-softmax": (lambda x: x.log_softmax(-1), [(32, 32768)]),
    "cross entropy": (cross_entropy, [(1024, 1024)]),
    "cross entropy, smoothed": (functools.partial(cross_entropy, label_smoothing=0.1), [(32, 32768)]),
    "cross entropy of pixels": (cross_entropy, [(4, 21, 112, 112)]),
    "layer norm": (lambda x, *others: F.layer_norm(x, [768], *others), [(1408, 768), 768, 768]),
    "RMS norm": (lambda x, weight: F.rms_norm(x, [768], weight), [(1408, 768), 768]),
    "batch norm": (batch_norm, [(8, 128, 32, 32), 128, 128]),
    "batch norm, channels-last": (batch_norm, [(8, 128, 32, 32), 128, 128], LAST),
    "group norm": (group_norm, [(4, 256, 32, 32), 256, 256]),
    "group norm, channels-last": (group_norm, [(4, 256, 32, 32), 256, 256], LAST),
}
bilinear = functools.partial(F.interpolate, scale_factor=2, mode="bilinear")
OTHERS = {
    "norm of each row": (lambda x: x.norm(dim=-1), [(1024, 1024)]),
    "dot": (torch.dot, [(1 << 20,)] * 2),
    "argmax": (lambda x: x.argmax(-1), [(32, 32768)]),
    "bilinear upsampling": (bilinear, [(1, 64, 128, 128)]),
    "bilinear upsampling, channels-last": (bilinear, [(1, 64, 128, 128)], LAST),
    "average pooling": (lambda x: F.avg_pool2d(x, 2), [(4, 64, 64, 64)]),
    "average pooling, channels-last": (lambda x: F.avg_pool2d(x, 2), [(4, 64, 64, 64)], LAST),
    "adaptive average pooling": (lambda x: F.adaptive_avg_pool2d(x, 7), [(4, 64, 64, 64)]),
}


def call(function, shapes, layout, with_backward, dtype):
    first, *others = (torch.randn(shape).to(dtype) for shape in shapes)
    inputs = [x.requires_grad_(with_backward) for x in (first.contiguous(memory_format=layout), *others)]
    if not with_backward:
        return functools.partial(function, *inputs)
    upstream = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, upstream)


def cases(layers, dtype, with_backward=False):
    for (name, (function, shapes, *layout)), scale in itertools.product(layers.items(), SCALES):
        grown = [(each[0] * scale, *each[1:]) if isinstance(each, tuple) else each for each in shapes]
        build = functools.partial(call, function, grown, *layout or [torch.contiguous_format], with_backward)
        yield case(f"{name}, {'×'.join(map(str, grown[0]))}", build, dtype)


def recurrent(layer, with_backward, dtype):
    model, x = layer(256, 256, 2).to(dtype), torch.randn(100, 32, 256).to(dtype)
    return (lambda: model(x)[0].sum().backward()) if with_backward else torch.no_grad()(lambda: model(x))


def recurrent_cases(dtype):
    for layer, with_backward in itertools.product((torch.nn.GRU, torch.nn.RNN), (False, True)):
        name = f"{layer.__name__}, {'forward and backward' if with_backward else 'forward'}"
        yield case(name, functools.partial(recurrent, layer, with_backward), dtype)


def tables():
    for name, dtype in DTYPES.items():
        yield Table(f"Forward, {name}", cases(ON_EVERY_PATH, dtype), {FLOAT32: 1.2})
        yield Table(f"Forward and backward, {name}", cases(ON_EVERY_PATH, dtype, True), {FLOAT32: 1.2})
        yield Table(f"Reductions and resampling, {name}", cases(OTHERS, dtype), {FLOAT32: 1.0})
        yield Table(f"Two recurrent layers of 256, 100 steps of 32, {name}", recurrent_cases(dtype))
