"""What `hw.check` costs in all modes, against one float64 forward and backward."""

import copy
import resource
import time
from functools import cache, partial

import psutil
import torch
import transformers

import halfwise as hw
from halfwise._checker.running import memory

from ..audit import peak_allocated, weight_bytes
from ..case import OURS, Case, Table
from ..processes import never_enabled
from ..workloads import GPT2, MINILM, SMOL

STEP, BUDGET = "one float64 step", "60 s"
WEIGHTS, ESTIMATE = "float32 weights", "its own estimate"
DEPTHS = (2, 6, 18)
LINEAR = f"{DEPTHS[0]} layers, scaled"
# Linear growth gives at least 1. This leaves room for a timing's noise, and quadratic growth is far below.
LINEAR_TARGET = 0.8


def minilm(layers=None):
    """The model and 128 tokens. With `layers`, its vocabulary is small, so as not to hide the growth."""
    torch.manual_seed(0)
    if layers is None:
        model = transformers.BertModel.from_pretrained(MINILM)
    else:
        config = transformers.BertConfig.from_pretrained(MINILM, num_hidden_layers=layers, vocab_size=512)
        model = transformers.BertModel(config).eval()
    return model, torch.randint(model.config.vocab_size, (1, 128))


def float64_step(model, tokens):
    outputs = model(tokens).to_tuple()
    torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])


def check(model, tokens):
    hw.check(model, (tokens,)).raise_if_failed()


def seconds(layers):
    model, tokens = minilm(layers)
    start = time.perf_counter()
    check(model, tokens)
    return time.perf_counter() - start


@cache
def mebibytes(layers):
    model, tokens = minilm(layers)
    peaks = {}
    for name, work, given in ((OURS, check, model), (STEP, float64_step, copy.deepcopy(model).double())):
        peaks[name] = (weight_bytes(given) + peak_allocated(partial(work, given, tokens))[1]) / 2**20
    return peaks


def time_of_minilm():
    yield Case("128 tokens, compiling included", {}, measured={OURS: seconds(None), BUDGET: 60})


def memory_rows():
    for layers in (None, *DEPTHS):
        yield Case(f"{layers} layers" if layers else "MiniLM", {}, measured=mebibytes(layers))


def growth(measure):
    shallow, *deeper = DEPTHS
    per_layer = measure(shallow) / shallow
    for layers in deeper:
        yield Case(f"{layers} layers", {}, measured={OURS: measure(layers), LINEAR: per_layer * layers})


def resident_mebibytes(_, name, backward):
    """The peak of a new process above that of its imports, with the model, in all modes on 24 tokens."""
    loader = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    imports = psutil.Process().memory_info().rss
    model = loader.from_pretrained(name, dtype=torch.float32)
    inputs = {"input_ids": torch.arange(1000, 1024)[None], "use_cache": False}
    hw.check(model, kwargs=inputs, backward=backward, suggest=False)
    peak, weights = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, weight_bytes(model)
    sizes = {
        OURS: peak - imports,
        WEIGHTS: weights,
        ESTIMATE: weights + memory.estimate(weights, 0, backward),
    }
    return {who: size / 2**20 for who, size in sizes.items()}


def resident_rows(backward):
    for title, name in {"distilgpt2": GPT2, "SmolLM2": SMOL}.items():
        yield Case(title, {}, measured=never_enabled(None).apply(resident_mebibytes, name, backward))


def tables():
    for title, backward, copies in (("with backward", True, 6), ("forward alone", False, 3.5)):
        yield Table(
            f"Peak resident size, {title}", resident_rows(backward), {WEIGHTS: 1 / copies}, unit="MiB"
        )
    yield Table("All modes on MiniLM", time_of_minilm(), {BUDGET: 1})
    seconds(1)  # compiles, whichever tables are chosen
    yield Table("Growth of time with depth", growth(seconds), {LINEAR: LINEAR_TARGET})
    yield Table("Peak memory, weights included", memory_rows(), {STEP: 1 / 3}, unit="MiB")
    peaks = growth(lambda layers: mebibytes(layers)[OURS])
    yield Table("Growth of memory with depth", peaks, {LINEAR: LINEAR_TARGET}, unit="MiB")
