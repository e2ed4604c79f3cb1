"""What emulation costs, against the same work in PyTorch's own nearest mode."""

import functools

import torch
import torch.nn.functional as F

import halfwise as hw

from ..case import OURS, Case, Table


def both_passes(function, *shapes):
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grad = torch.randn_like(function(*leaves))
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def emulated(name, title, run, flops=0):
    """Entering and leaving the mode is part of the time."""
    return Case(title, {OURS: hw.precision.mode(name, emulate=True)(run), "fp32": run}, flops, warm_up=0.02)


def product(name, side):
    run = functools.partial(torch.matmul, torch.randn(side, side), torch.randn(side, side))
    return emulated(name, f"{side}×{side}×{side}, {name}", run, 2 * side**3)


def other_work(name):
    for side in (64, 256, 2048):
        yield product(name, side)
    for title, function, shapes in (
        ("linear 512×1024×1024", F.linear, [(512, 1024), (1024, 1024), (1024,)]),
        ("conv 3×3, 4×64×56×56", F.conv2d, [(4, 64, 56, 56), (64, 64, 3, 3)]),
        ("attention 2×12×256×64", F.scaled_dot_product_attention, [(2, 12, 256, 64)] * 3),
    ):
        yield emulated(name, f"{title}, forward and backward", both_passes(function, *shapes))


def encoder_layers():
    for tokens, width in ((8, 64), (128, 384)):
        layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        run = functools.partial(layer, torch.randn(1, tokens, width))
        modes = {OURS: "cuda-autocast-bfloat16", "CPU autocast": "autocast-bfloat16"}
        contenders = {label: hw.precision.mode(name)(run) for label, name in modes.items()}
        yield Case(f"encoder layer, {tokens} tokens of {width}", contenders)


def tables():
    names = ("bf32", "tf32")
    yield Table("An emulated product", (product(name, 1024) for name in names), {"fp32": 0.5})
    for name in names:
        yield Table(f"Other work in emulated {name}", other_work(name))
    yield Table("CUDA's autocast rules on a CPU", encoder_layers())
