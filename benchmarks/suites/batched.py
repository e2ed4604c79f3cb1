"""Products of 9 to 32 rows, the shape of decoding a batch."""

import itertools

from ..case import DTYPES, Table
from .matmul import product_case


def cases(dtype):
    for (n, k), m in itertools.product(((4096, 4096), (1536, 576)), (9, 12, 13, 16, 17, 24, 32)):
        yield product_case(m, n, k, "NT", dtype, stock=False)


def tables():
    for name, dtype in DTYPES.items():
        yield Table(f"9 to 32 rows, {name}", cases(dtype), {"fp32": 1.15})
