"""PyTorch's samples of operators, made large: one of a sample's sizes grows wherever it occurs."""

import itertools
import math
import random
import re

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.sweep.judge import Case

# Past the integers that bfloat16 holds, past those that float16 holds, and past float16's range.
SIZES = (300, 2100, 70_000)
_MOST_ELEMENTS = 1 << 20
# These take minutes at the larger sizes.
_SLOW = re.compile(r"combinations|unbind|split|to_sparse|index_fill|conv_transpose[23]d|\.bilinear")
# As (mean, deviation).
DATA = {
    "centred": (0, 1),
    "uncentred": (3, 0.1),
    "fractions": (0.4, 0.1),
    "near one": (1, 0.004),  # a long product stays in range
    "large": (300, 100),  # a square overflows float16
    "tiny": (0, 0.001),  # a square underflows it
}


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _grown(x, old, new, first_only, data, generator):
    """Indices and masks are drawn from the sample's own, so that they stay valid and repeat."""
    places = [dim for dim, size in enumerate(x.shape) if size == old][: 1 if first_only else None]
    shape = [new if dim in places else size for dim, size in enumerate(x.shape)]
    if math.prod(shape) > _MOST_ELEMENTS:
        raise MemoryError
    if x.dtype is torch.float64:
        mean, deviation = DATA[data]
        drawn = torch.randn(shape, dtype=x.dtype, generator=generator) * deviation + mean
        return drawn.requires_grad_(x.requires_grad)
    for dim in places:
        x = x.index_select(dim, torch.randint(old, (new,), generator=generator))
    return x


def _laid_out(x, layout):
    if layout == "contiguous" or x.dim() < 2:
        return x
    order = (0, *range(2, x.dim()), 1) if layout == "channels last" else tuple(reversed(range(x.dim())))
    copy = torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x.detach())
    return copy.requires_grad_(x.requires_grad)


def _result_elements(info, arguments):
    """Broadcasting can make a result far larger than the arguments. 0 if that takes the values to tell."""
    first, others, keywords = tree_map_only(torch.Tensor, lambda x: x.detach().to("meta"), arguments)
    keywords = keywords | {"device": "meta"} if "device" in keywords else keywords
    try:
        return sum(y.numel() for y in _tensors(info(first, *others, **keywords)))
    except Exception:
        return 0


def _case(info, sample, rng):
    arguments = sample.input, sample.args, sample.kwargs
    tensors = _tensors(arguments)
    if any(x.layout is not torch.strided or not x.numel() for x in tensors):
        return None
    numbers = [n for n in tree_leaves(arguments) if type(n) is int and n > 2]
    old = rng.choice([size for x in tensors for size in x.shape] or numbers or [None])
    new, data = rng.choice(SIZES[:1] if _SLOW.search(info.name) else SIZES), rng.choice(list(DATA))
    layout = rng.choice(["contiguous", "contiguous", "channels last", "reversed"])
    first_only, numbers_too = rng.random() < 0.5, old in numbers and (not tensors or rng.random() < 0.5)
    generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def grown(each):
        if isinstance(each, torch.Tensor):
            return _laid_out(_grown(each, old, new, first_only, data, generator), layout)
        return new if numbers_too and type(each) is int and each == old else each

    try:
        arguments = tree_map(grown, arguments)
    except MemoryError:
        return None
    if _result_elements(info, arguments) > 2 * _MOST_ELEMENTS:
        return None
    shown = tree_map(lambda x: f"{list(x.shape)}" if isinstance(x, torch.Tensor) else x, arguments)
    name = f"{info.full_name}{shown}, {data}, {layout}"
    return Case(name, lambda first, others, keywords: info(first, *others, **keywords), arguments)


def cases(info, count, seed=0):
    """Up to `count` large calls of one of `op_db`'s entries. Some are invalid."""
    rng = random.Random(f"{info.full_name} {seed}")
    if torch.float64 not in info.supported_dtypes("cpu"):
        return
    made = info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd)
    if samples := list(itertools.islice(made, 200)):
        drawn = (_case(info, rng.choice(samples), rng) for _ in range(4 * count))
        yield from itertools.islice(filter(None, drawn), count)
