"""Single convolution layers of common models, forward and with their gradients."""

import functools
from typing import NamedTuple

import torch

from ..case import DTYPES, OURS, STOCK, Case, Table
from ..processes import enabled

# Stock half takes seconds for more than this.
STOCK_FLOPS = 6e8


class Layer(NamedTuple):
    name: str
    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: int = 1
    padding: int = 0
    groups: int = 1
    transposed: bool = False
    channels_last: bool = False
    reads_data: bool = False  # a first layer, whose input needs no gradient


LAYERS = [
    Layer("ResNet stem, 7×7 stride 2", (2, 3, 224, 224), (64, 3, 7, 7), 2, 3, reads_data=True),
    Layer("ResNet 3×3, 64 at 56²", (2, 64, 56, 56), (64, 64, 3, 3), 1, 1),
    Layer("ResNet 3×3, 64 at 56², channels-last", (2, 64, 56, 56), (64, 64, 3, 3), 1, 1, channels_last=True),
    Layer("ResNet 3×3 stride 2, 256 at 28²", (2, 256, 28, 28), (256, 256, 3, 3), 2, 1),
    Layer("ResNet 3×3, 512 at 7²", (2, 512, 7, 7), (512, 512, 3, 3), 1, 1),
    Layer("ResNet 1×1, 1024 to 256 at 14²", (2, 1024, 14, 14), (256, 1024, 1, 1)),
    Layer("ViT patches, 16×16", (2, 3, 224, 224), (768, 3, 16, 16), 16, reads_data=True),
    Layer("Whisper 1-d, stride 2", (1, 384, 3000), (384, 384, 3), 2, 1),
    Layer(
        "ResNeXt 3×3, 32 groups, channels-last",
        (2, 128, 56, 56),
        (128, 4, 3, 3),
        1,
        1,
        32,
        channels_last=True,
    ),
    Layer("MobileNet depthwise 3×3", (2, 144, 56, 56), (144, 1, 3, 3), 1, 1, 144),
    Layer(
        "ConvNeXt depthwise 7×7, channels-last",
        (2, 192, 28, 28),
        (192, 1, 7, 7),
        1,
        3,
        192,
        channels_last=True,
    ),
    Layer("decoder, transposed 4×4 stride 2", (2, 128, 32, 32), (128, 64, 4, 4), 2, 1, transposed=True),
    Layer("3-d 3×3×3, 32 at 16³", (2, 32, 16, 16, 16), (32, 32, 3, 3, 3), 1, 1),
    Layer("tiny, 3×3 on 8²", (1, 3, 8, 8), (4, 3, 3, 3), 1, 1),
]


def step(layer, dtype, backward):
    """The call to time, and its floating-point operations."""
    layout = torch.channels_last if layer.channels_last else torch.contiguous_format
    x, weight = (torch.randn(shape).to(dtype, memory_format=layout) for shape in (layer.input, layer.weight))
    bias = torch.randn(layer.weight[1] * layer.groups if layer.transposed else layer.weight[0]).to(dtype)
    rank = x.dim() - 2
    settings = ([layer.stride] * rank, [layer.padding] * rank, [1] * rank, layer.transposed, [0] * rank)
    forward = functools.partial(torch.convolution, x, weight, bias, *settings, layer.groups)
    grad = torch.convolution(x.float(), weight.float(), None, *settings, layer.groups).normal_().to(dtype)
    flops = 2 * (x if layer.transposed else grad).numel() * weight[0].numel()
    if not backward:
        return forward, flops
    leaves = [tensor.requires_grad_() for tensor in (weight, bias, *[x] * (not layer.reads_data))]
    return lambda: torch.autograd.grad(forward(), leaves, grad), flops * len(leaves)


def cases(dtype, backward):
    for layer in LAYERS:
        run, flops = step(layer, dtype, backward)
        contenders = {OURS: enabled(run), "fp32": step(layer, torch.float32, backward)[0]}
        if flops <= STOCK_FLOPS:
            contenders[STOCK] = run
        yield Case(layer.name, contenders, flops)


def tables():
    for name, dtype in DTYPES.items():
        for title, backward in (("forward", False), ("forward and backward", True)):
            yield Table(f"Convolutions, {title}, {name}", cases(dtype, backward), {STOCK: 0.9}, {"fp32": 1.0})
