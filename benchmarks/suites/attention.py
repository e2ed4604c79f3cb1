"""`scaled_dot_product_attention` under enable()."""

import torch
import torch.nn.functional as F

from ..case import DTYPES, OURS, STOCK, Case, Table
from ..processes import enabled

# Batch, heads, heads of keys, queries, keys and width; then the options.
FEW_QUERIES = {
    "1 query on 2,048 keys, 12 heads of 64": ((1, 12, 12, 1, 2048, 64), {}),
    "1 query on 8,192 keys, 32 heads of 128 on 8": ((1, 32, 8, 1, 8192, 128), {}),
}
MANY_QUERIES = {
    "2×12×256×64": ((2, 12, 12, 256, 256, 64), {}),
    "1×6×1500×64": ((1, 6, 6, 1500, 1500, 64), {}),
    "1×9×1024×64 on 3 heads, causal": ((1, 9, 3, 1024, 1024, 64), {"is_causal": True}),
    "16×12×128×32, dropout": ((16, 12, 12, 128, 128, 32), {"dropout_p": 0.1}),
}


def attention(sizes, options, dtype, backward):
    batch, heads, key_heads, queries, keys, width = sizes
    shapes = [(heads, queries), (key_heads, keys), (key_heads, keys)]
    inputs = [torch.randn(batch, *shape, width, dtype=dtype, requires_grad=backward) for shape in shapes]
    upstream = torch.randn_like(inputs[0])

    def run():
        output = F.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
        return torch.autograd.grad(output, inputs, upstream) if backward else output

    return run


def cases(rows, backward=False):
    for name, row in rows.items():
        for dtype_name, dtype in DTYPES.items():
            half, wide = (attention(*row, each, backward) for each in (dtype, torch.float32))
            yield Case(f"{name}, {dtype_name}", {OURS: enabled(half), "fp32": wide, STOCK: half})


def tables():
    yield Table("Forward", cases(FEW_QUERIES | MANY_QUERIES), {STOCK: 1.0})
    yield Table("Forward and backward", cases(MANY_QUERIES, backward=True), {STOCK: 1.0})
