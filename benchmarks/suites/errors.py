"""The error of whole models over several inputs.

On one input, a model's error is a single draw from its rounding noise. These are the rows of the models suite
where that draw is above 1.1 times stock half's.
"""

import math
from functools import partial

import torch

import halfwise as hw

from .. import workloads as w
from ..audit import audit, errors
from ..case import DTYPES, OURS, STOCK, Case, Table


def _first_token(name, length):
    return lambda dtype, seed: w.generation(dtype, name, length, seed, count=1)


def _step(step, load):
    return lambda dtype, seed: step(partial(load, seed=seed), dtype)


# A name, the dtype, the number of inputs, and the step for a dtype and a seed.
ROWS = [
    ("SmolLM2, generating after 16", "fp16", 16, _first_token(w.SMOL, 16)),
    (
        "SmolLM2, prompt of 1,024, every position",
        "fp16",
        2,
        _step(w.inference, partial(w.causal_model, length=1024)),
    ),
    ("distilgpt2, generating after 16", "bf16", 16, _first_token(w.GPT2, 16)),
    ("distilgpt2, generating after 16", "fp16", 16, _first_token(w.GPT2, 16)),
    (
        "SmolLM2, forward and backward, 32 tokens",
        "fp16",
        8,
        _step(w.forward_and_backward, partial(w.causal_model, length=32)),
    ),
    ("ViT-base, forward and backward", "bf16", 5, _step(w.forward_and_backward, w.vit)),
    ("Whisper-tiny, forward and backward", "bf16", 3, _step(w.forward_and_backward, w.whisper)),
    ("ResNet-50, training step", "bf16", 5, _step(w.training_step, w.resnet)),
    ("ResNet-50, training step", "fp16", 5, _step(w.training_step, w.resnet)),
]


def cases():
    for name, dtype_name, inputs, build in ROWS:
        draws = {OURS: [], STOCK: []}
        for seed in range(inputs):
            reference, half = audit(build(torch.float32, seed)), build(DTYPES[dtype_name], seed)
            draws[STOCK].append(errors(audit(half), reference))
            with hw.enable():
                draws[OURS].append(errors(audit(half), reference))
        for kind in draws[OURS][0]:
            percents = {who: 100 * math.hypot(*(d[kind] for d in draws[who])) / inputs**0.5 for who in draws}
            yield Case(f"{name}, {dtype_name}, {inputs} inputs: {kind}", {}, measured=percents)


def tables():
    yield Table("Root mean square error against float32", cases(), {STOCK: 1 / 1.1}, unit="%")
