"""What every back end's table lookups are held to."""

import numpy as np
import torch

from halfwise._formats import round_once
from tests.oracle import assert_same_bits
from tests.tensors import positive_finite


def entries(table, x):
    return table[torch.from_numpy(x.view(torch.int16).numpy().view(np.uint16).astype(np.int64))]


def random_slopes():
    count = 1 << 16
    return torch.randn(count, dtype=torch.float64) * 2.0 ** torch.randint(-160, 160, (count,)).double()


def check(backend, x, grad, table, slopes):
    assert_same_bits(backend.values(table, x, torch.empty_like(x)), entries(table, x))
    expected = round_once(grad.double() * entries(slopes, x), x.dtype)
    assert_same_bits(backend.scaled_derivatives(slopes, grad, x, torch.empty_like(x)), expected)


def check_ties(backend, dtype):
    ordered = positive_finite(dtype)
    below, above = ordered[:-1], ordered[1:]
    ties = (below.double() + above.double()) / 2
    for nudge, expected in ((1 - 2.0**-50, below), (1 + 2.0**-50, above)):
        slopes = torch.zeros(1 << 16, dtype=torch.float64)
        slopes[: len(ties)] = ties * nudge
        products = backend.scaled_derivatives(slopes, -torch.ones_like(below), below, torch.empty_like(below))
        assert_same_bits(products, -expected)
