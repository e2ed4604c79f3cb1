"""Ten times the work of another suite's row, beside that row taken ten times: time and peak memory."""

import functools

import torch
import torch.nn.functional as F

import halfwise as hw

from ..audit import peak_allocated
from ..case import OURS, Case, Table
from ..processes import enabled, interleaved
from . import regroup, special, sums

GROWTH = 10
LINEAR = "ten of the usual size"
# float16, so that halfwise's own kernels run on a CPU with native bfloat16 too.
DTYPE = torch.float16

# Each of these takes the growth, and gives the call.


def _random(*shape):
    return torch.randn(shape, dtype=DTYPE)


def product(m, n, k, grown, growth):
    m, n, k = (size * growth if name == grown else size for name, size in zip("MNK", (m, n, k), strict=True))
    return functools.partial(hw.matmul, _random(m, k), _random(n, k).T)


def lookup(growth):
    return functools.partial(hw.special.i0e, _random(growth * special.ELEMENTS))


def plain_copy(growth):
    return _random(growth * special.ELEMENTS).clone


def regrouping(growth):
    shape = regroup.WIDE[1]
    values, *plan = regroup.problem(shape._replace(batch=growth * shape.batch), DTYPE)
    return functools.partial(hw.regroup, values, *plan)


def attention(queries, keys, growth):
    query, key, value = (_random(1, 12, rows, 64) for rows in (queries, growth * keys, growth * keys))
    return functools.partial(F.scaled_dot_product_attention, query, key, value)


def lstm(growth):
    model = torch.nn.LSTM(256, 256).to(DTYPE).requires_grad_(False)
    return functools.partial(model, _random(growth * 64, 32, 256))


def convolution(growth):
    return functools.partial(F.conv2d, _random(growth * 8, 64, 56, 56), _random(64, 64, 3, 3), padding=1)


def indexed_sum(growth):
    return sums.indexed("index_add_", growth * 10_000, 64, growth * 100_000, DTYPE)


ROWS = {
    **{f"2048×2048×2048, {dim} grown": functools.partial(product, 2048, 2048, 2048, dim) for dim in "MNK"},
    "1×8192×8192, N grown": functools.partial(product, 1, 8192, 8192, "N"),
    "i0e of 2²² elements": lookup,
    f"regroup, {regroup.WIDE[1].name}": regrouping,
    "attention of 512 queries on 512 keys, keys grown": functools.partial(attention, 512, 512),
    "attention of 1 query on 4096 keys, keys grown": functools.partial(attention, 1, 4096),
    "LSTM of width 256, batch 32, 64 steps, steps grown": lstm,
    "3×3 convolution of 8×64×56×56, batch grown": convolution,
    "index_add_, 10000×64, 100000 rows added": indexed_sum,
}


# At the usual size these fit in the last-level cache, and their outputs in memory that is reused.
BOUND_BY_MEMORY = {
    name: build for name, build in ROWS.items() if name.startswith(("i0e", "regroup", "attention of 1 "))
}


def compared(name, build, small, large, peer):
    """Time at the `large` size, beside that of as many calls at the `small` one as do the same work."""
    seconds = interleaved({OURS: enabled(build(large)), peer: enabled(build(small))}, 2)
    return Case(name, {}, measured=seconds | {peer: large / small * seconds[peer]})


def _peak(run):
    return peak_allocated(run)[1]


def timed_rows(memory):
    """Also adds each row's peaks to `memory`."""
    for name, build in ROWS.items():
        yield compared(name, build, 1, GROWTH, LINEAR)
        large, small = (enabled(build(growth)).apply(_peak) / 2**20 for growth in (GROWTH, 1))
        memory.append(Case(name, {}, measured={OURS: large, LINEAR: GROWTH * small}))


def tables():
    memory = []
    yield Table("Time at ten times the size", timed_rows(memory), {LINEAR: 1})
    peer = "three of ten times the size"
    rows = (compared(name, build, GROWTH, 3 * GROWTH, peer) for name, build in BOUND_BY_MEMORY.items())
    yield Table("Time at thirty times the size, with both sizes beyond the cache", rows, {})
    copy = compared("PyTorch's `clone` of 2²² elements, not halfwise", plain_copy, 1, GROWTH, LINEAR)
    yield Table("What ten times the size does to a plain copy", [copy], {})
    yield Table("Peak memory at ten times the size, without the inputs", memory, {LINEAR: 1}, unit="MiB")
