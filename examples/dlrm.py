"""A DLRM-style click model on synthetic data, trained in bfloat16 by one process or by several.

    halfwise run examples/dlrm.py
    torchrun --nproc-per-node 2 -m halfwise run examples/dlrm.py --engine ddp
    torchrun --nproc-per-node 2 -m halfwise run examples/dlrm.py --engine fsdp

Each step has the same samples however many processes share them, so the losses can be compared.
"""

import argparse

import torch
import torch.distributed as dist

# Imported later, as PyTorch does it, this keeps the process group in default arguments. Gloo's threads then
# outlive `destroy_process_group`, and one that frees a tensor while Python exits aborts the process.
import torch.distributed.nn
from torch import nn

import halfwise as hw

# Small enough to train in seconds. The defaults of `DLRM` are the layers of the MLPerf model.
SMALL_DATA = {"dense": 13, "tables": 6, "rows": 50}
SMALL_LAYERS = {"bottom": (64, 16), "top": (64, 32)}


class DLRM(nn.Module):
    """`bottom` and `top` are layer widths. The last of `bottom` is also the width of each embedding."""

    def __init__(self, dense=13, tables=26, rows=1000, bottom=(512, 256, 128), top=(1024, 1024, 512, 256)):
        super().__init__()
        width, features = bottom[-1], ["dense", *(f"table_{table}" for table in range(tables))]
        self.bottom = hw.nn.MLP([dense, *bottom], activate_last=True)
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        for table in self.tables:
            nn.init.normal_(table.weight, std=width**-0.5)
        self.regroup = hw.nn.Regroup([[name] for name in features], [[width]] * len(features), [features])
        first, second = torch.tril_indices(len(features), len(features), offset=-1)
        self.register_buffer("pairs", first * len(features) + second, persistent=False)
        self.top = hw.nn.MLP([width + len(self.pairs), *top, 1])

    def forward(self, dense, ids):
        """One logit for each sample, from `dense` [samples, dense] and `ids` [tables, samples, bag]."""
        dense = self.bottom(dense)
        pooled = [table(bags) for table, bags in zip(self.tables, ids, strict=True)]
        (features,) = self.regroup([dense, *pooled])
        features = features.unflatten(1, (-1, dense.shape[1]))
        interactions = (features @ features.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, interactions], dim=1)).squeeze(1)


def batch(step=0, size=2048, dense=13, tables=26, rows=1000, bag=2):
    """`(dense, ids, clicks)` for a step. A click's odds follow from hidden scores of the features and ids."""
    world = torch.Generator().manual_seed(0)
    dense_scores = torch.randn(dense, generator=world) * 3 / dense**0.5
    id_scores = torch.randn(tables, rows, generator=world) * 2 / (tables * bag) ** 0.5

    draw = torch.Generator().manual_seed(step + 1)
    values = torch.randn(size, dense, generator=draw)
    ids = torch.randint(rows, (tables, size, bag), generator=draw)
    log_odds = values @ dense_scores + id_scores.gather(1, ids.flatten(1)).view_as(ids).sum((0, 2))
    return values, ids, torch.bernoulli(log_odds.sigmoid(), generator=draw)


def loss_of(logits, clicks):
    return nn.functional.binary_cross_entropy_with_logits(logits.float(), clicks)


def small_model():
    torch.manual_seed(0)
    return DLRM(**SMALL_DATA, **SMALL_LAYERS)


def optimizer_for(model):
    return torch.optim.Adam(model.parameters(), lr=2e-3)


def distribute(model, engine):
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)

    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (model.bottom, model.top, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def train(engine="alone", steps=40, size=256):
    """Yield each step's loss, over all `size` samples. The optimizer's parameters are float32 throughout."""
    alone = engine == "alone"
    rank, ranks = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
    if size % ranks:
        raise ValueError(f"a batch of {size} cannot be shared equally by {ranks} processes")
    mine = slice(rank * size // ranks, (rank + 1) * size // ranks)
    model = small_model() if alone else distribute(small_model(), engine)
    optimizer = optimizer_for(model)
    for step in range(steps):
        dense, ids, clicks = batch(step, size, **SMALL_DATA)
        # FSDP's policy has cast the parameters and inputs already.
        with torch.autocast("cpu", torch.bfloat16, enabled=engine != "fsdp"):
            loss = loss_of(model(dense[mine], ids[:, mine]), clicks[mine])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        if not alone:
            dist.all_reduce(total)
        yield total.item() / ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", choices=["alone", "ddp", "fsdp"], default="alone")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=256, help="samples in a step, over all processes")
    options = parser.parse_args()
    if options.engine != "alone":
        if not dist.is_torchelastic_launched():
            parser.error(f"start --engine {options.engine} with torchrun")
        dist.init_process_group("gloo")
    for step, loss in enumerate(train(options.engine, options.steps, options.batch)):
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"step {step:3}  loss {loss:.8f}")
    if dist.is_initialized():
        dist.barrier()  # FSDP's mesh keeps Gloo's threads alive, so let them free their last tensors now
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
