"""Large calls that `op_db` has no samples for: `torch.nn`'s layers, sparse tensors, and reported faults."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from tests.sweep.judge import Case

F64 = torch.float64


def normal(*shape, mean=0.0, deviation=1.0, layout=torch.contiguous_format):
    drawn = torch.randn(shape, dtype=F64) * deviation + mean
    return drawn.contiguous(memory_format=layout).requires_grad_()


def uniform(*shape):
    return torch.rand(shape, dtype=F64) * 0.98 + 0.01


def signs(*shape):
    return torch.randn(shape, dtype=F64).sign()


def of_module(name, module, *inputs):
    """Its buffers are results too."""
    state = {
        key: x.detach().requires_grad_(x.requires_grad)
        for key, x in module.double().state_dict(keep_vars=True).items()
    }

    def run(state, *inputs):
        output = torch.func.functional_call(module, state, inputs)
        return output, [state[key] for key, _ in module.named_buffers()]

    return Case(name, run, (state, *inputs))


def classification():
    shapes = {
        "image": (1, 4, 256, 256),
        "few rows": (9, 1000),
        "vocabulary": (1, 128_256),
        "rows": (70_000, 5),
    }
    for kind, shape in shapes.items():
        classes, x = torch.randint(shape[1], (shape[0], *shape[2:])), normal(*shape, deviation=0.1)
        shares, weight = torch.randn(shape, dtype=F64).softmax(1), uniform(shape[1])
        for smoothing in (0.0, 0.1):
            loss = functools.partial(F.cross_entropy, label_smoothing=smoothing)
            yield Case(f"cross_entropy of {kind}, smoothed by {smoothing}", loss, (x, classes))
            yield Case(
                f"cross_entropy of {kind}, smoothed by {smoothing}, weighted", loss, (x, classes, weight)
            )
            yield Case(f"cross_entropy of {kind}, smoothed by {smoothing}, soft", loss, (x, shares))
        yield Case(f"nll_loss of {kind}", F.nll_loss, (normal(*shape, mean=-8), classes, weight))
        for function in (torch.softmax, torch.log_softmax, torch.logsumexp):
            yield Case(f"{function.__name__} of {kind}", function, (x, 1))
    yield Case(
        "cross_entropy that learns its targets",
        F.cross_entropy,
        (normal(16_384, 100), uniform(16_384, 100).requires_grad_() / 50),
    )
    small = torch.no_grad()(torch.log_softmax)
    yield Case(
        "a small log_softmax in inference", small, (normal(3, 2, deviation=0.1) + 7 * torch.eye(3, 2)[0], 1)
    )
    yield Case(
        "confident softmax", torch.softmax, (normal(300, 64, deviation=0.1) + 12 * torch.eye(300, 64), 1)
    )
    logs = (torch.randn(131_072, 4, dtype=F64).log_softmax(1) for _ in range(2))
    arguments = next(logs).requires_grad_(), next(logs).exp()
    yield of_module("KLDivLoss", nn.KLDivLoss(reduction="batchmean"), *arguments)


def losses():
    rows, x, y = 70_000, normal(70_000, 3, mean=3), normal(70_000, 3, mean=3)
    given = {
        nn.L1Loss: (x, y),
        nn.MSELoss: (x, y),
        nn.HuberLoss: (x, y),
        nn.SmoothL1Loss: (x, y),
        nn.BCELoss: (uniform(rows, 3).requires_grad_(), uniform(rows, 3)),
        nn.BCEWithLogitsLoss: (x, uniform(rows, 3)),
        nn.PoissonNLLLoss: (x, uniform(rows, 3)),
        nn.GaussianNLLLoss: (x, y, uniform(rows, 3).requires_grad_()),
        nn.SoftMarginLoss: (x, signs(rows, 3)),
        nn.MultiLabelSoftMarginLoss: (x, uniform(rows, 3).round()),
        nn.HingeEmbeddingLoss: (x, signs(rows, 3)),
        nn.MarginRankingLoss: (x, y, signs(rows, 3)),
        nn.CosineEmbeddingLoss: (x, y, signs(rows)),
        nn.TripletMarginLoss: (x, y, normal(rows, 3, mean=3)),
        nn.CosineSimilarity: (x, y),
        nn.PairwiseDistance: (x, y),
    }
    for module, inputs in given.items():
        yield of_module(module.__name__, module(), *inputs)
    yield of_module("MSELoss with an outlier", nn.MSELoss(), x + 300 * torch.eye(rows, 3), y)


def norms():
    modules = {
        "BatchNorm2d": nn.BatchNorm2d(8),
        "BatchNorm2d without parameters": nn.BatchNorm2d(8, affine=False, track_running_stats=False),
        "BatchNorm2d in eval": nn.BatchNorm2d(8).eval(),
        "GroupNorm": nn.GroupNorm(2, 8),
        "InstanceNorm2d": nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
        "LayerNorm": nn.LayerNorm(12),
        "RMSNorm": nn.RMSNorm(12, eps=1e-6),
    }
    for shape in ((3, 8, 4, 12), (2, 8, 3000, 12)):
        for layout in (torch.contiguous_format, torch.channels_last):
            for mean, deviation in ((0, 1), (3, 0.1), (300, 100)):
                x = normal(*shape, mean=mean, deviation=deviation, layout=layout)
                for name, module in modules.items():
                    yield of_module(f"{name} of {shape}, {layout}, mean {mean}", module, x)
    columns = normal(300, 2, mean=300, deviation=100).detach().t().requires_grad_()
    yield of_module("BatchNorm1d of two items, by columns", nn.BatchNorm1d(300), columns)
    yield of_module("BatchNorm1d", nn.BatchNorm1d(3), normal(70_000, 3, mean=3, deviation=0.1))
    yield of_module(
        "BatchNorm3d", nn.BatchNorm3d(4), normal(2, 4, 9, 30, 30, mean=3, layout=torch.channels_last_3d)
    )
    yield Case(
        "layer_norm of constant rows",
        lambda x, weight: F.layer_norm(x, [8], weight, eps=1e-12) * 1e-3,
        (normal(4, 8, deviation=0), normal(8)),
    )
    yield of_module("weight_norm", nn.utils.parametrizations.weight_norm(nn.Linear(3000, 4)), normal(2, 3000))


class _Loop(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, steps):
        states = [None]
        for x in steps:
            states.append(self.cell(x, states[-1]))
        return torch.stack([state[0] if isinstance(state, tuple) else state for state in states[1:]])


def recurrences():
    layers = {
        "GRU": nn.GRU(4, 8),
        "RNN": nn.RNN(4, 8),
        "LSTM": nn.LSTM(4, 8),
        "projected LSTM": nn.LSTM(4, 8, proj_size=4),
    }
    for name, layer in layers.items():
        yield of_module(name, layer, normal(1000, 2, 4, mean=1))
    for cell in (nn.RNNCell(4, 8), nn.GRUCell(4, 8), nn.LSTMCell(4, 8)):
        yield of_module(f"{type(cell).__name__} in a loop", _Loop(cell), uniform(600, 2, 4))


def attention():
    hidden = torch.ones(128, 128, dtype=torch.bool).triu(1)
    hidden[:, :16] = True
    for lowest in (-1e4, -1e9, torch.finfo(torch.bfloat16).min):

        def attend(query, key, value, lowest=lowest):
            mask = hidden.to(torch.promote_types(query.dtype, torch.float32)) * lowest
            if query.itemsize == 2:
                return F.scaled_dot_product_attention(query, key, value, mask)
            return (query @ key.mT / 32**0.5 + mask).softmax(
                -1
            ) @ value  # the flash kernel is wrong in any dtype

        yield Case(f"attention padded with {lowest}", attend, tuple(normal(2, 2, 128, 32) for _ in range(3)))
    shape = 1, 2, 300, 32
    uncentred = normal(*shape), normal(*shape, mean=3), normal(*shape, mean=3, deviation=0.1)
    huge = [normal(2, 2, length, 8, mean=300, deviation=100) for length in (3, 2100, 2100)]
    yield Case("attention where one key has all the weight", F.scaled_dot_product_attention, tuple(huge))
    yield Case("attention on uncentred values", F.scaled_dot_product_attention, uncentred)


def _entries(count, *sizes):
    return torch.stack([torch.randint(size, (count,)) for size in sizes])


def sparse():
    def matrix(values, places=_entries(8000, 4, 3000)):  # noqa: B008 (drawn once)
        return torch.sparse_coo_tensor(places, values, (4, 3000), check_invariants=True)

    values, dense = uniform(8000), normal(3000, 5, mean=1)
    yield Case("sparse.mm", lambda values, dense: torch.sparse.mm(matrix(values), dense), (values, dense))
    yield Case(
        "sparse.mm's gradient",
        lambda values, x: torch.sparse.mm(matrix(values).t(), x),
        (values, normal(4, 5)),
    )
    yield Case("sparse @", lambda values, dense: matrix(values) @ dense, (values, dense))
    yield Case("dense @ sparse", lambda values, dense: dense.t() @ matrix(values).t(), (values, dense))
    yield Case("sparse mv", lambda values, dense: matrix(values) @ dense[:, 0], (values, dense))
    yield Case(
        "sparse bmm", lambda values, dense: matrix(values)[None].bmm(dense[None]), (values, dense), False
    )
    yield Case("sparse @ sparse", lambda values: matrix(values) @ matrix(values).t(), (values,))
    yield Case("hspmm", lambda values, dense: torch.hspmm(matrix(values), dense), (values, dense), False)
    yield Case(
        "sparse.sum",
        lambda values: [torch.sparse.sum(matrix(values), dim) for dim in (0, 1, (0, 1))],
        (values,),
    )
    yield Case("sparse sum", lambda values: [matrix(values).sum(), matrix(values).sum(1)], (values,))

    def step(table, indices=torch.randint(2, (8192,))):  # noqa: B008
        weight = nn.Parameter(table.clone())
        F.embedding(indices, weight, sparse=True).sum().backward()
        torch.optim.SGD([weight], lr=1e-4).step()
        return weight.detach()

    yield Case("SGD with a sparse gradient", step, (uniform(3, 4) + 1,))


def others():
    yield Case("linspace", lambda dtype: torch.linspace(0, 1, 100_000, dtype=dtype), (F64,))
    yield Case("logspace", lambda dtype: torch.logspace(0, 1, 100_000, dtype=dtype), (F64,))
    yield Case("arange", lambda dtype: torch.arange(0, 1, 1e-5, dtype=dtype), (F64,))
    for name in ("bartlett", "blackman", "hamming", "hann", "kaiser"):
        window = getattr(torch, f"{name}_window")
        for periodic in ((), (False,)):
            made = functools.partial(window, 70_000, *periodic)
            yield Case(f"{name}_window{periodic}", lambda dtype, made=made: made(dtype=dtype), (F64,))
    yield Case("affine_grid", F.affine_grid, (normal(1, 2, 3), [1, 1, 3, 70_000], False))
    yield Case(
        "matrix_exp",
        torch.linalg.matrix_exp,
        (torch.tensor([[0.5, 0.1], [0.1, 0.5]], dtype=F64, requires_grad=True),),
    )
    for name, root in (("rsqrt", torch.rsqrt), ("a negative power", lambda x: x**-0.5)):
        yield Case(
            f"{name} near 0", lambda x, root=root: root(x) / 1024, (normal(9, mean=2e-4, deviation=1e-5),)
        )
    small, weight = normal(9, mean=1e-3, deviation=1e-4), normal(4, 3, mean=30)
    yield Case("a quotient", lambda a, b: a / b / 1024, (normal(9, mean=1, deviation=0.1), small))
    yield Case("a number over a tensor", lambda x: 1e-5 / x, (normal(9, mean=1e-5, deviation=1e-6),))
    yield Case(
        "a scaled product",
        lambda *operands: torch.addmm(*operands, alpha=1e-3),
        (normal(3), normal(3000, 4, mean=30), weight),
    )
    yield Case(
        "a truncated quotient",
        lambda a, b: a.div(b, rounding_mode="trunc"),
        (normal(3000, mean=300, deviation=9).detach(), normal(3000, mean=300, deviation=9).detach()),
    )
    yield Case("prod", torch.prod, (normal(8192, mean=1, deviation=0.01),))
    yield Case("cdist", lambda x: torch.cdist(x, x[:30] + 0), (normal(32, 64, mean=3, deviation=0.1),), False)
    edges = torch.tensor([0.0, 0.5, 1.0], dtype=F64)
    yield Case("histogram", torch.histogram, (uniform(20_000), edges))
    yield Case("histogramdd", lambda x, edges: torch.histogramdd(x, [edges] * 2), (uniform(20_000, 2), edges))
    halves = torch.cat([normal(40_000, mean=3), normal(40_000, mean=-3)]).detach()
    for function in (torch.sum, torch.mean, torch.nansum):
        yield Case(f"{function.__name__} that cancels", function, (halves.view(400, 200),))
    yield Case("sum that cancels, along a dimension", torch.sum, (halves, 0))
    yield Case("sum of a broadcast", torch.add, (normal(70_000, 3), normal(1)))
    yield Case(
        "clip_grad_norm_", lambda *x: nn.utils.get_total_norm(x), (normal(70_000, mean=3), normal(300))
    )
    bags = torch.randint(50, (2, 3000))
    for mode in ("sum", "mean"):
        yield of_module(f"EmbeddingBag's {mode}", nn.EmbeddingBag(50, 8, mode=mode), bags)
    yield Case(
        "weighted bags",
        lambda table, weights: F.embedding_bag(bags, table, mode="sum", per_sample_weights=weights),
        (normal(50, 3000, mean=1), normal(2, 3000, mean=1)),
    )
    yield of_module("PReLU", nn.PReLU(), normal(70_000, 3, mean=-0.2, deviation=0.1))
    yield of_module("LPPool2d", nn.LPPool2d(2, 3), normal(2, 3, 12, 12, mean=300, deviation=30))
    yield of_module("LocalResponseNorm", nn.LocalResponseNorm(3), normal(2, 8, 12, mean=300, deviation=30))
    yield Case(
        "multinomial",
        lambda shares: (
            torch.multinomial(shares, 50_000, True, generator=torch.Generator().manual_seed(0))
            .to(shares.dtype)
            .div(3000)
            .mean()
        ),
        (uniform(3000),),
    )


DENSE_GROUPS = (classification, losses, norms, attention, others)
GROUPS = (*DENSE_GROUPS, recurrences, sparse)


def cases(group):
    torch.manual_seed(0)
    return list(group())
