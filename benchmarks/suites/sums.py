"""The backward passes and indexed sums that `enable()` keeps in float32."""

import functools

import torch
import torch.nn.functional as F

from ..case import DTYPES, OURS, STOCK, Case, Table, backward_of
from ..processes import enabled

FLOAT32 = "stock fp32"


def case(name, build, dtype):
    """`build(dtype)` gives the call to time."""
    calls = {}
    for kind in (dtype, torch.float32):
        torch.manual_seed(0)
        calls[kind] = build(kind)
    contenders = {OURS: enabled(calls[dtype]), FLOAT32: calls[torch.float32], STOCK: calls[dtype]}
    return Case(name, contenders, seconds=0.2)


def skewed(rows, *shape):
    """As with words and items, a few rows get most of the lookups."""
    return (rows ** torch.rand(shape)).long() - 1


def layer_norm(rows, columns, dtype):
    inputs = [torch.randn(shape).to(dtype) for shape in ((rows, columns), columns, columns)]
    return backward_of(lambda x, weight, bias: F.layer_norm(x, (columns,), weight, bias), *inputs)


def embedding(rows, columns, lookups, dtype):
    table = torch.randn(rows, columns).to(dtype)
    return backward_of(functools.partial(F.embedding, skewed(rows, lookups)), table)


def bag(rows, columns, bags, length, mode, dtype):
    table = torch.randn(rows, columns).to(dtype)
    return backward_of(functools.partial(F.embedding_bag, skewed(rows, bags, length), mode=mode), table)


def indexed(method, rows, columns, count, dtype):
    x, source = torch.zeros(rows, columns, dtype=dtype), torch.randn(count, columns).to(dtype)
    index = torch.randint(rows, (count,))
    if method == "index_add_":
        return functools.partial(x.index_add_, 0, index, source)
    return functools.partial(x.index_put_, (index,), source, accumulate=True)


def cases(dtype):
    for shape in ((128, 384), (2048, 384), (1576, 768), (512, 4096)):
        yield case("layer norm backward, {}×{}".format(*shape), functools.partial(layer_norm, *shape), dtype)
    for shape in ((30522, 384, 2048), (2, 384, 2048), (100_000, 16, 65536)):
        name = "embedding backward, {}×{}, {} lookups".format(*shape)
        yield case(name, functools.partial(embedding, *shape), dtype)
    for mode in ("sum", "mean", "max"):
        for shape in ((100_000, 64, 2048, 20), (1000, 16, 1024, 4)):
            name = "embedding bag backward, {}×{}, {} bags of {}, {}".format(*shape, mode)
            yield case(name, functools.partial(bag, *shape, mode), dtype)
    for method in ("index_add_", "index_put_"):
        for shape in ((4096, 512, 1024), (10_000, 64, 100_000), (10_000, 1, 100_000)):
            name = "{}, {}×{}, {} rows added".format(method, *shape)
            yield case(name, functools.partial(indexed, method, *shape), dtype)


def tables():
    for name, dtype in DTYPES.items():
        yield Table(f"Sums in float32, {name}", cases(dtype), {FLOAT32: 1, STOCK: 1})
