"""8-bit weights, and float64 on their dequantized values as the judge."""

import torch

from tests.oracle import UNIT_ROUNDOFF, assert_rounded_once


def weights(stored, *shape):
    return (torch.randn(shape) * 40).clamp(-128, 127).to(stored)


def scales(*shape):
    return torch.rand(shape) / 100 + 1e-4


def assert_dequantized_product(actual, a, b, addend=0):
    """`a` and `b` are float64. Beside the sum's roundings, each scale and the addend bring a few."""
    addend = torch.as_tensor(addend).double()
    slack = (a.shape[-1] + 6) * UNIT_ROUNDOFF * (a.abs() @ b.abs() + addend.abs())
    assert_rounded_once(actual.detach(), a @ b + addend, slack)
