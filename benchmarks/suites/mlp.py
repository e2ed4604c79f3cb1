"""The fused MLP beside `nn.Sequential`."""

import copy
import functools
import itertools

import torch
from torch import nn

import halfwise as hw

from ..case import DTYPES, OURS, Case, Table
from ..processes import enabled

# Each stack's sizes and training batch.
STACKS = {
    "apex": ([480, 1024, 1024, 512, 256, 1], 1024),
    "DLRM bottom": ([13, 512, 256, 128], 2048),
    "DLRM top": ([479, 1024, 1024, 512, 256, 1], 2048),
}
ENABLED = "Sequential, enabled"
SEQUENTIAL = "Sequential"
# At the first sizes a GPU mostly waits for the host, and at the second it is busy.
GPU_BATCH_FACTORS = (1, 32)


def sequential(sizes):
    layers = [(nn.Linear(before, after), nn.ReLU()) for before, after in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def step(model, x, autocast=None):
    def run():
        model.zero_grad()
        with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            output = model(x)
        output.backward(torch.ones_like(output))

    return run


def training(autocast):
    for (name, (sizes, batch)), (dtype_name, dtype) in itertools.product(STACKS.items(), DTYPES.items()):
        wide, x = sequential(sizes), torch.rand(batch, sizes[0]) * 2 - 1
        plain = copy.deepcopy(wide).to(torch.float32 if autocast else dtype)
        half = (x, dtype) if autocast else (x.to(dtype),)
        contenders = {
            OURS: step(hw.nn.MLP.from_sequential(plain), *half),
            "fp32": step(wide, x),
            ENABLED: enabled(step(plain, *half)),
        }
        yield Case(f"{name}, batch {batch}, {dtype_name}", contenders, seconds=1.5)


def inference(against_fp32):
    for (name, (sizes, _)), batch in itertools.product(STACKS.items(), (1, 16, 1024)):
        torch.compiler.reset()
        wide, x = sequential(sizes), torch.rand(batch, sizes[0]) * 2 - 1
        compiled = torch.compile(wide, dynamic=False)
        for dtype_name, dtype in DTYPES.items():
            plain, half_x = copy.deepcopy(wide).to(dtype), x.to(dtype)
            contenders = {OURS: functools.partial(hw.nn.MLP.from_sequential(plain), half_x)}
            if against_fp32:
                contenders |= {
                    "fp32": functools.partial(wide, x),
                    "compiled fp32": functools.partial(compiled, x),
                }
            else:
                contenders[ENABLED] = enabled(functools.partial(plain, half_x))
            with torch.no_grad():  # the case is timed while this generator waits
                yield Case(f"{name}, batch {batch}, {dtype_name}", contenders, seconds=0.6)


def tables():
    yield Table("Inference", inference(against_fp32=True), {"fp32": 1.1, "compiled fp32": 1.1})
    yield Table("Inference, against enable() alone", inference(against_fp32=False), {ENABLED: 1.0})
    yield Table("Forward and backward", training(autocast=False), {"fp32": 1.1, ENABLED: 1.0})
    yield Table(
        "The same under autocast, with fp32 parameters", training(autocast=True), {"fp32": 1.0, ENABLED: 1.0}
    )


def training_on_gpu(device):
    for (name, (sizes, batch)), factor in itertools.product(STACKS.items(), GPU_BATCH_FACTORS):
        plain, x = sequential(sizes).to(device), torch.rand(batch * factor, sizes[0], device=device) * 2 - 1
        fused = hw.nn.MLP.from_sequential(plain)
        for dtype_name, dtype in DTYPES.items():
            contenders = {OURS: step(fused, x, dtype), SEQUENTIAL: step(plain, x, dtype)}
            yield Case(f"{name}, batch {len(x)}, {dtype_name}", contenders, seconds=1.0)


def gpu_tables(device):
    yield Table("Forward and backward under autocast", training_on_gpu(device), {SEQUENTIAL: 1.1})
