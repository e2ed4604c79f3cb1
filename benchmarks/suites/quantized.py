"""8-bit weights: the products, the casts, and SmolLM2 after torchao's `quantize_`."""

import ctypes
import gc
import itertools
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import halfwise as hw
from examples import finetune
from halfwise._cli import timing

from .. import workloads as w
from ..case import COPY, OURS, Case, Table
from ..llama import Llama
from ..processes import InChild, enabled, never_enabled
from .compile import LLAMA, TOKENS, Subject, generation, prompt, started

BF16, STOCK = "our bf16", "stock"
FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
STORED = {"int8": torch.int8} | FLOAT8
CONFIGS = {"int8": "Int8WeightOnlyConfig", "e4m3": "Float8WeightOnlyConfig"}
UNWRAPPED = ", after unwrap_quantized"
MODELS = [name + form for name in CONFIGS for form in ("", UNWRAPPED)]


def _weights(dtype, *shape):
    return torch.empty(shape, dtype=torch.bfloat16).normal_(0, 30).to(dtype)


def products(names, *shapes):
    for rows, columns, depth in shapes:
        x, half = torch.randn(rows, depth).bfloat16(), _weights(torch.bfloat16, columns, depth)
        for name in names:
            ours = partial(hw.linear, x, half.to(STORED[name]), scale=torch.rand(columns))
            contenders = {OURS: ours, BF16: partial(hw.linear, x, half)}
            yield Case(f"{rows}×{columns}×{depth}, {name}", contenders, 2 * rows * columns * depth, 1.5)


def casts():
    """The copy is of the wider tensor."""
    for side, (name, narrow) in itertools.product((2048, 6144), FLOAT8.items()):
        for wide_name, wide in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
            x = _weights(wide, side, side)
            calls = {
                f"{wide_name} to {name}": partial(x.to, narrow),
                f"{name} to {wide_name}": partial(x.to(narrow).to, wide),
            }
            for title, call in calls.items():
                yield Case(f"{side}×{side}, {title}", {OURS: enabled(call), STOCK: call, COPY: x.clone})


def operators():
    for rows in (1, 32):
        x, int8 = torch.randn(rows, 2048).bfloat16(), _weights(torch.int8, 2048, 2048)
        a, b, one = x.to(FLOAT8["e4m3"]), int8.to(FLOAT8["e4m3"]).t(), torch.ones(())
        calls = {
            "_weight_int8pack_mm": partial(torch._weight_int8pack_mm, x, int8, torch.rand(2048).bfloat16()),
            "_scaled_mm": partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16),
            "float8 @": partial(torch.mm, a, b),
        }
        for name, call in calls.items():
            yield Case(f"{name}, {rows}×2048×2048", {OURS: enabled(call), STOCK: call}, 2 * rows * 2048**2)


def smol(name):
    """In bfloat16, with every linear layer's weight in the named type, the output layer's too."""
    from torchao import quantization

    model = transformers.AutoModelForCausalLM.from_pretrained(w.SMOL, dtype=torch.bfloat16)
    for weight in model.parameters():
        weight.data = weight.data.clone()  # or the whole file would stay mapped, and count as memory
    if name != BF16:
        quantization.quantize_(model, getattr(quantization, CONFIGS[name.removesuffix(UNWRAPPED)])())
    if name.endswith(UNWRAPPED):
        hw.nn.unwrap_quantized(model)
    return model


def _generating(name, tokens):
    model = smol(name)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the peak resident size starts afresh
    return model, {
        name: generation(model, tokens, **prompt(w.SMOL, 1, 16)),
        "weights": partial(_weight_bytes, model),
    }


def _weight_bytes(model):
    return float(sum(getattr(each, "qdata", each).nbytes for each in (*model.parameters(), *model.buffers())))


def _other_mebibytes(subject):
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    return peak / 2**10 - subject.calls["weights"]() / 2**20


@cache
def _compiled():
    """The seconds for 64 tokens, and the memory, by contender."""
    children = {name: started(partial(_generating, name, TOKENS), "halfwise") for name in (BF16, *MODELS)}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda child: child.apply(Subject.warm_up), children.values()))
    turns = {name: partial(child.apply, Subject.turn, name) for name, child in children.items()}
    turns[LLAMA] = partial(Llama(w.SMOL, torch.int8).seconds, tokens=TOKENS, depth=16)
    seconds = timing.interleaved(turns, 10, 0.1, turn=lambda run, *lengths: run())
    return seconds, {name: child.apply(_other_mebibytes) for name, child in children.items()}


def compiled(names, measure, *peers):
    for name in names:
        found = _compiled()[measure]
        yield Case(name, {}, measured={OURS: found[name]} | {peer: found[peer] for peer in peers})


def eager(name):
    run = generation(smol(name), 8, **prompt(w.SMOL, 1, 1))
    yield Case(name, {OURS: enabled(run), STOCK: never_enabled(run)}, seconds=3)
    unwrapped = generation(smol(name + UNWRAPPED), 8, **prompt(w.SMOL, 1, 1))
    yield Case(name + UNWRAPPED, {OURS: enabled(unwrapped), STOCK: never_enabled(run)}, seconds=3)


def _perplexity(name):
    """Of the compiled model, on the first 4,096 tokens of the Python language reference."""
    model, passages = smol(name), finetune.tokenized(w.SMOL)[:4096].view(-1, 1, 512)
    model.compile(backend="halfwise")
    with torch.no_grad():
        losses = [F.cross_entropy(model(x).logits[0, :-1].float(), x[0, 1:]).item() for x in passages]
    return math.exp(sum(losses) / len(losses))


def perplexities():
    children = {name: InChild(name) for name in (BF16, *CONFIGS)}
    with ThreadPoolExecutor(2) as pool:
        found = dict(
            zip(children, pool.map(lambda child: child.apply(_perplexity), children.values()), strict=True)
        )
    for name in CONFIGS:
        yield Case(name, {}, measured={OURS: found[name], BF16: found[BF16]})


def tables():
    large = (1, 32768, 8192), (1, 131072, 1024)
    yield Table("One row on large int8 weights", products(["int8"], *large), {BF16: 1.7})
    yield Table("One row on large float8 weights", products(FLOAT8, *large), {BF16: 1.3})
    yield Table("Many rows", products(STORED, (512, 1024, 1024)), {BF16: 0.95})
    yield Table("A few rows", products(STORED, (4, 8192, 4096), (16, 8192, 4096)))
    yield Table("Casts under enable()", casts(), {COPY: 1.0})
    yield Table("PyTorch's 8-bit operators under enable()", operators(), {STOCK: 1.0})
    title = "SmolLM2 compiled, 64 tokens"
    yield Table(f"{title}, int8", compiled(MODELS[:2], 0, BF16, LLAMA), {BF16: 1.3, LLAMA: 0.9})
    yield Table(f"{title}, float8", compiled(MODELS[2:], 0, BF16), {BF16: 1.0})
    yield Table(
        f"{title}: peak resident size, less the weights",
        compiled(MODELS, 1, BF16),
        {BF16: 1 / 1.1},
        unit="MiB",
    )
    yield Table("SmolLM2's perplexity", perplexities(), unit="per token")
    yield Table("SmolLM2 in eager mode, 8 tokens, int8", eager("int8"), {STOCK: 1.0})
    yield Table("SmolLM2 in eager mode, 8 tokens, float8", eager("e4m3"), {STOCK: 5.0})
