"""Single products: large, skinny, and of awkward shapes."""

import itertools

import torch

import halfwise as hw

from ..case import DTYPES, OURS, STOCK, Case, Table
from ..peak import peak_run
from ..processes import enabled

LAYOUTS = ("NN", "NT", "TN", "TT")

LARGE = [
    *((side, side, side) for side in (256, 512, 1024, 2048, 4096)),
    (512, 1024, 1024),
    (257, 383, 511),
    (1001, 1537, 769),
    (4096, 256, 256),
    (256, 4096, 256),
    (256, 256, 4096),
    (4095, 4093, 259),
]
# Stock half takes minutes for the larger products in its slow layouts.
STOCK_LIMIT = 1 << 27


def operands(m, n, k, layout, batch=()):
    def matrix(rows, columns, order):
        return torch.randn(*batch, rows, columns) if order == "N" else torch.randn(*batch, columns, rows).mT

    return matrix(m, k, layout[0]), matrix(k, n, layout[1])


def product_case(m, n, k, layout, dtype, stock, blas=True):
    a, b = operands(m, n, k, layout)
    half_a, half_b = a.to(dtype), b.to(dtype)
    flops = 2 * m * n * k
    contenders = {
        OURS: lambda: hw.matmul(half_a, half_b),
        "fp32": lambda: a @ b,
        "widened": lambda: (half_a.float() @ half_b.float()).to(dtype),
    }
    if stock:
        contenders[STOCK] = lambda: half_a @ half_b
    if blas:
        numpy_a, numpy_b = a.numpy(), b.numpy()
        contenders["OpenBLAS fp32"] = lambda: numpy_a @ numpy_b
        contenders["FMA peak"] = peak_run(flops)
    return Case(f"{m}×{n}×{k} {layout}", contenders, flops, seconds=0.2, warm_up=0.02)


def large(dtype):
    for (m, n, k), layout in itertools.product(LARGE, LAYOUTS):
        yield product_case(m, n, k, layout, dtype, stock=m * n * k <= STOCK_LIMIT)


def skinny(dtype):
    for m, layout in itertools.product((1, 2, 4, 5, 8), ("NT", "NN")):
        yield product_case(m, 8192, 8192, layout, dtype, stock=m == 1 or layout == "NT", blas=False)


def medium(dtype):
    for m, (n, k), layout in itertools.product((16, 33, 64, 128), ((1536, 576), (4096, 4096)), ("NT", "NN")):
        yield product_case(m, n, k, layout, dtype, stock=m * n * k <= STOCK_LIMIT)


# Batch, M, N, K and layout: where PyTorch's own half kernels are at their best, or ours at their worst.
AWKWARD = [
    (1, 1, 1536, 1536, "NT"),
    (1, 1, 49152, 576, "NT"),
    (1, 1, 50257, 768, "NT"),
    (1, 1, 1, 4_000_000, "NT"),
    (1, 1, 3, 1_000_000, "NT"),
    (1, 1, 100_000, 8, "NT"),
    (1, 1, 65536, 32, "NT"),
    (1, 3, 3, 300_000, "NT"),
    (1, 1, 3, 300_000, "NN"),
    (1, 9, 9, 100_000, "NT"),
    (1, 9, 4096, 1024, "NT"),
    (1, 4096, 1, 1024, "NN"),
    (1, 4096, 1, 1024, "TN"),
    (1, 100_000, 3, 3, "NN"),
    (1, 1024, 1024, 1, "NN"),
    (1, 64, 64, 64, "NT"),
    (100_000, 1, 1, 1, "NN"),
    (50_000, 2, 2, 2, "NN"),
    (20_000, 3, 3, 3, "NN"),
    (20_000, 4, 4, 4, "NN"),
    (20_000, 4, 1, 4, "NN"),
    (20_000, 1, 1, 16, "NT"),
    (10_000, 1, 1, 64, "NT"),
    (5000, 7, 7, 7, "NT"),
    (2000, 1, 1, 1024, "NT"),
    (2048, 27, 27, 128, "NT"),
    (96, 1, 512, 64, "NT"),
    (96, 1, 64, 512, "NN"),
    (96, 128, 128, 64, "NT"),
]


def awkward(dtype):
    for batch, m, n, k, layout in AWKWARD:
        a, b = (x.to(dtype) for x in operands(m, n, k, layout, (batch,) if batch > 1 else ()))
        contenders = {OURS: enabled(lambda a=a, b=b: a @ b), STOCK: lambda a=a, b=b: a @ b}
        yield Case(f"{batch} of " * (batch > 1) + f"{m}×{n}×{k} {layout}", contenders, seconds=0.2)


def tables():
    stock = {STOCK: 0.9}
    for name, dtype in DTYPES.items():
        yield Table(f"Large products, {name}", large(dtype), {"fp32": 0.85, **stock}, {"fp32": 1.0})
        yield Table(
            f"1 to 8 rows, weights larger than the caches, {name}", skinny(dtype), {"fp32": 1.8, **stock}
        )
        yield Table(f"16 to 128 rows, {name}", medium(dtype), {"fp32": 1.15, **stock})
    for name, dtype in DTYPES.items():
        yield Table(f"Awkward shapes under enable(), {name}", awkward(dtype), stock)
