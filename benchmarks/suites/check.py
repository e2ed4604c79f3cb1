"""What `hw.check` costs in all modes, against one float64 forward and backward. It needs Linux's /proc."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import halfwise as hw

from ..case import OURS, Case, Table

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STEP, BUDGET = "one float64 step", "60 s"
MEMORY_TARGET = 3


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def float64_step(model, tokens):
    outputs = model.double()(tokens).to_tuple()
    torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])


def check(model, tokens):
    hw.check(model, (tokens,)).raise_if_failed()


def measure(work, layers):
    """Seconds, and the peak of resident memory above that of the imports. The weights are part of it."""
    torch.manual_seed(0)
    config = transformers.BertConfig.from_pretrained(MINILM)
    model_type, tokens = transformers.BertModel, torch.randint(1000, 20000, (1, 128))
    before = megabytes("VmRSS")
    if layers is None:
        model = model_type.from_pretrained(MINILM)
    else:
        config.num_hidden_layers, config.vocab_size = layers, 512  # a large table would hide the growth
        model, tokens = model_type(config).eval(), tokens % 512
    start = time.perf_counter()
    work(model, tokens)
    return time.perf_counter() - start, megabytes("VmHWM") - before


def in_a_fresh_process(work, layers):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, work, layers).result()


def row(name, layers=None, **peers):
    (seconds, memory), (step_seconds, step_memory) = (
        in_a_fresh_process(work, layers) for work in (check, float64_step)
    )
    ratio = memory / step_memory
    verdict = "" if ratio < MEMORY_TARGET else f", **over the target of {MEMORY_TARGET}×**"
    title = f"{name}; peak memory {memory:.0f} MB, {ratio:.1f}× the step's{verdict}"
    return Case(title, {}, measured={OURS: seconds, STEP: step_seconds, **peers})


def minilm():
    yield row("128 tokens", **{BUDGET: 60})


def tables():
    yield Table("All modes on MiniLM", minilm(), {BUDGET: 1})
    yield Table("Growth with depth", (row(f"{layers} of MiniLM's layers", layers) for layers in (6, 12, 24)))
