"""Large indexed sums and the like, for which a compiler writes its own loops."""

import torch
import torch.nn.functional as F

from tests.sweep.judge import Case
from tests.sweep.layers import normal


def indexed_sums():
    index = torch.randint(3, (70_000,))
    rows = index[:, None].expand(-1, 2)
    calls = {
        "index_put": lambda x, source: x.index_put((index,), source, True),
        "index_put_": lambda x, source: x.index_put_((index,), source, True),
        "index_add": lambda x, source: x.index_add(0, index, source),
        "index_add_": lambda x, source: x.index_add_(0, index, source, alpha=0.5),
        "put_": lambda x, source: x.put_(rows, source, True),
        "scatter_add_": lambda x, source: x.scatter_add_(0, rows, source),
        "scatter_": lambda x, source: x.scatter_(0, rows, source.detach(), reduce="add").detach(),
        "index_reduce": lambda x, source: x.index_reduce(0, index, source, "mean"),
        "index_reduce_": lambda x, source: x.index_reduce_(0, index, source, "mean", include_self=False),
        "scatter_reduce": lambda x, source: x.scatter_reduce(0, rows, source, "sum"),
        "scatter_reduce_": lambda x, source: x.scatter_reduce_(0, rows, source, "mean"),
    }
    x, source = normal(3, 2).detach(), normal(70_000, 2, mean=0.5, deviation=0.1)
    for name, call in calls.items():
        yield Case(name, call, (x, source), differentiable=False)
        yield Case(f"{name}, differentiated", lambda x, source, call=call: call(x + 0, source), (x, source))


def long_gradients():
    index = torch.randint(3, (3000,))
    calls = {
        "indexing": lambda x: x[:, :, index],
        "index_select": lambda x: x.index_select(2, index),
        "gather": lambda x: x.gather(2, index.view(1, 1, -1, 1)),
        "take": lambda x: x.take(index),
        "embedding": lambda x: F.embedding(index, x[0, 0]),
        "repeat": lambda x: x.repeat(3000, 1, 1, 1),
        "repeat_interleave": lambda x: x.repeat_interleave(3000, 2),
        "as_strided": lambda x: x.as_strided((3000, 2), (0, 1)),
        "nearest": lambda x: F.interpolate(x, scale_factor=50),
        "bilinear": lambda x: F.interpolate(x, scale_factor=50, mode="bilinear"),
        "bicubic": lambda x: F.interpolate(x, scale_factor=50, mode="bicubic"),
        "replication": lambda x: F.pad(x, (50, 50, 50, 50), mode="replicate"),
        "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 200),
        "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, 200),
        "grid_sample": lambda x: F.grid_sample(x, x.new_full((1, 50, 50, 2), 0.25), align_corners=False),
    }
    for name, call in calls.items():
        yield Case(name, call, (normal(1, 2, 4, 4),))
    windows = {
        "max_pool2d": lambda x: F.max_pool2d(x, 41, 1, 20),
        "avg_pool2d": lambda x: F.avg_pool2d(x, 41, 1, 20),
        "Tensor.unfold": lambda x: x.flatten().unfold(0, 800, 1),
        "F.unfold": lambda x: F.unfold(x, 21, padding=10),
        "fold": lambda x: F.fold(x.view(1, 1, -1).expand(1, 441, -1), 40, 21, padding=10),
    }
    for name, call in windows.items():
        yield Case(name, call, (normal(1, 1, 40, 40, mean=1),))
