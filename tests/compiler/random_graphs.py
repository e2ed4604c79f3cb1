"""Seeded random programs of views, broadcasts, reductions, lookups, products and mutation.

Every value is a small integer, so half precision is exact wherever it rounds, and no tolerance is needed.
"""

import random

import torch

from tests.compiler.harness import doubled

# a, b: tensors. d, e: dimensions of a. n: a small number. i: indices, all 0 or 1.
_VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.movedim({d}, {e})",
    "{a}.unsqueeze({d})",
    "{a}.select({d}, {n} - 2)",
    "{a}.narrow({d}, 1, {a}.shape[{d}] - 1)",
    "{a}[..., {n}::2]",
    "{a}[-{n} - 1:]",
    "{a}[..., :{a}.shape[-1] // 2]",
    "{a}[{n}:2]",
    "{a}.flatten({d})",
    "{a}.reshape(2, -1)",
    "{a}.unflatten({d}, (2, -1))",
    "{a}.unsqueeze({d}).expand(*{a}.shape[:{d}], 3, *{a}.shape[{d}:])",
    "{a}.chunk(2, {d})[1]",
    "{a}.diagonal(0, {d}, {e})",
    "{a}.unfold({d}, 2, 1)",
]
_ARITHMETIC = [
    "{a} + {b}",
    "{a} * {b}",
    "{a}.sub({b}, alpha=2)",
    "{n} - {a} * 2",
    "{a} + {a}.shape[{d}]",
    "torch.maximum({a}, {b})",
    "torch.where({a} > {b}, {a}, -{b})",
    "{a}.clamp(-2, 3)",
    "{a}.relu()",
    "({a} != {n}).to({a}.dtype)",
    "({a}.int() & 6).to({a}.dtype)",
    "({a}.float() * 0.5).floor().to({a}.dtype)",
    "{a}.contiguous()",
    "{a}.tril()",
    "{a} + torch.arange({a}.shape[-1])",
]
_REDUCTIONS = [
    "{a}.sum({d})",
    "{a}.sum(({d}, {e}), keepdim=True)",
    "{a}.sum()",
    "{a}.amax({d}, keepdim=True)",
    "{a} - {a}.amin({d}, keepdim=True)",
    "({a} - {a}.amax({d}, keepdim=True)).clamp(-2).sum({e}, keepdim=True) + {b}",
    "({a} > 2).any({d}).to({a}.dtype)",
]
_MOVES = [
    "torch.cat([{a}, {b}], {d})",
    "torch.cat([-{a}[..., 1:], {a}[..., :1]], -1) * {a}",
    "torch.stack([{a}, {b}], {d})",
    "torch.nn.functional.pad({a}, ({n}, 1), value=2)",
    "{a}.index_select({d}, i)",
    "{a}[i - 1]",
    "{a}[i, ..., i[:, None]]",
    "{a}.gather({d}, ({a} > 0).long())",
    "{a}.index_copy({d}, i[:1], {a}.narrow({d}, 1, 1) + 1)",
    "{a}.slice_scatter({a}.narrow({d}, 0, 1) * 2, {d}, 1, 2)",
    "{a}.cumsum({d})",
    "{a}.flip({d})",
]
_PRODUCTS = [
    "{a}.clamp(-1, 1) @ {b}.mT.clamp(-1, 1)",
    "({a}.clamp(-1, 1).mT @ {a}.clamp(-1, 1) + {b}).relu()",
]
_MUTATIONS = [
    "{a}.add_({b}.clone())",
    "{a}.copy_({b}.clone())",
    "{a}.neg_()",
    "{a}.select({d}, 1).fill_({n})",
    "{a}.index_copy_({d}, i[:1], {a}.narrow({d}, 1, 1) - 1)",
    "{a}.index_put_((i[1:2],), {a}[:1] * 2)",
    "{a}[1:].copy_({a}[:-1] + 1)",
]
_KINDS = [_VIEWS, _VIEWS, _ARITHMETIC, _ARITHMETIC, _REDUCTIONS, _MOVES, _PRODUCTS, _MUTATIONS]
_SIZES = [2, 3, 4, 6, 8, 9, 18, 34, 41]


def _function(lines, returned):
    source = "\n    ".join(["def program(v0, v1, v2, v3, i):", *lines, f"return {', '.join(returned)},"])
    names = {"torch": torch}
    exec(source, names)
    return source, names["program"]


def _inputs(sizes, dtype, generator):
    a, b, c = sizes

    def draw(*shape):
        return torch.randint(-3, 4, shape, generator=generator).to(dtype)

    return draw(a, b, c), draw(c, 2 * b).t()[::2], draw(a, 1, c), draw(c), torch.tensor([1, 0, 1])


def _is_valid(lines, examples):
    """On each example it runs, stays small and exact, and writes to nothing that overlaps itself."""
    names = [f"v{number}" for number in range(4 + len(lines))]
    try:
        results = [x for inputs in examples for x in _function(lines, names)[1](*doubled(inputs))]
    except (RuntimeError, IndexError):
        return False
    return all(x.numel() < 100_000 and x.dim() < 6 and (x.abs() <= 128).all() for x in results)


def draw_program(seed, dtype, length=14):
    """Its source, its function, and inputs of three sizes."""
    chooser, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    examples = [_inputs(chooser.sample(_SIZES, 3), dtype, generator) for _ in range(3)]
    lines = []
    while len(lines) < length:
        count = 4 + len(lines)
        a, b = (max(chooser.randrange(count), chooser.randrange(count)) for _ in range(2))
        d, e, n = chooser.randrange(4), chooser.randrange(4), chooser.randrange(4)
        kind = chooser.choice(_KINDS)
        if kind is _MUTATIONS and any(word in "".join(lines) for word in ("expand", "unfold")):
            continue
        line = f"v{count} = " + chooser.choice(kind).format(a=f"v{a}", b=f"v{b}", d=d, e=e, n=n)
        if _is_valid([*lines, line], examples):
            lines.append(line)
    names = [f"v{number}" for number in range(4, 4 + length)]
    unread = [name for name in names if "\n".join([*lines, ""]).count(name) == 1]
    return *_function(lines, dict.fromkeys([*unread, chooser.choice(names)])), examples
