"""Whole models under the compile back end, beside llama.cpp, Inductor and eager mode.

Each contender builds its own model in its own process, under enable(), so that its memory is its own too.
"""

import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import transformers

import halfwise as hw
from halfwise._backends.cpu.jit import threads
from halfwise._cli import timing

from .. import workloads as w
from ..case import DTYPES, OURS, STOCK, Case, Table
from ..llama import Llama
from ..processes import InChild
from .models import GROUPS

INDUCTOR, EAGER, LLAMA = "Inductor", "eager", "llama.cpp"
BACKENDS = {OURS: "halfwise", INDUCTOR: "inductor", EAGER: None}
TOKENS = 64


class Subject:
    """In a child: a model, and its calls by name. A call may return the seconds that count."""

    def __init__(self, build, backend):
        self._build, self._backend = build, backend

    def build(self):
        model, self.calls = self._build()
        if self._backend:
            model.compile(backend=self._backend)

    def seconds(self, name):
        start = time.perf_counter()
        result = self.calls[name]()
        return result if isinstance(result, float) else time.perf_counter() - start

    def warm_up(self):
        """Twice, since Dynamo may compile again once it has seen a size change."""
        for name in [*self.calls] * 2:
            self.seconds(name)
        return list(self.calls)

    def turn(self, name):
        seconds = self.seconds(name)
        if seconds < 0.05:  # the first call has woken the threads and filled the caches
            seconds = timing.turn(self.calls[name], 0.1, 0)
        threads.release_pool()
        return seconds

    def peak_mebibytes(self):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / 2**20 if sys.platform == "darwin" else peak / 2**10


def started(build, backend, caches=None):
    def set_up():
        if caches:
            os.environ.update(
                HALFWISE_CACHE_DIR=f"{caches}/kernels", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor"
            )
        hw.enable()

    child = InChild(Subject(build, backend), set_up)
    child.apply(Subject.build)
    return child


def compared(children, dtype_name, memory, peers=None):
    """A case for each call. Also adds the processes' peaks to `memory`."""
    with ThreadPoolExecutor(2) as pool:  # compiling is serial, and is not timed here
        names, *_ = pool.map(lambda child: child.apply(Subject.warm_up), children.values())
    cases = []
    for name in names:
        turns = {who: partial(child.apply, Subject.turn, name) for who, child in children.items()}
        turns |= {LLAMA: peers[name]} if peers else {}
        seconds = timing.interleaved(turns, 10 if peers else 3, 0.1, turn=lambda run, *lengths: run())
        cases.append(Case(f"{name}, {dtype_name}", {}, measured=seconds))
    peaks = {who: children[who].apply(Subject.peak_mebibytes) for who in (OURS, INDUCTOR)}
    memory.append(Case(f"{names[0]}, {dtype_name}", {}, measured=peaks))
    return cases


def contenders(build):
    return {who: started(build, backend) for who, backend in BACKENDS.items()}


def generation(model, count=TOKENS, **inputs):
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return partial(model.generate, **inputs, **settings)


def prompt(name, batch, length):
    tokens = w.tokens(name, batch, length)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _after_the_prompt(generate):
    """From the first token's logits on."""
    times = []
    generate(logits_processor=[lambda tokens, scores: times.append(time.perf_counter()) or scores])
    return time.perf_counter() - times[0]


# Each row, with the arguments of `Llama.seconds` and its targets. llama.cpp's tokens leave out the prompt.
ONE_SEQUENCE = {
    "SmolLM2, 64 tokens, with a prompt of 16": (
        {"tokens": TOKENS, "depth": 16},
        {LLAMA: 0.95, INDUCTOR: 1.5},
    ),
    "SmolLM2, 64 tokens, after a prompt of 1,024": ({"tokens": TOKENS, "depth": 1024}, {LLAMA: 0.85}),
    "SmolLM2, a prompt of 256 tokens": ({"prompt": 256}, {LLAMA: 1.3}),
}


def one_sequence(dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(w.SMOL, dtype=dtype)
    short, long, middle = (prompt(w.SMOL, 1, length) for length in (16, 1024, 256))
    calls = generation(model, **short), partial(_after_the_prompt, generation(model, TOKENS + 1, **long))
    return model, dict(zip(ONE_SEQUENCE, (*calls, generation(model, 1, **middle)), strict=True))


def several_sequences(dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(w.SMOL, dtype=dtype)
    return model, {
        "SmolLM2, batch 8": generation(model, **prompt(w.SMOL, 8, 16)),
        "SmolLM2, 4 beams": generation(model, **prompt(w.SMOL, 1, 16), num_beams=4),
    }


def gpt2(dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(w.GPT2, dtype=dtype)
    return model, {"distilgpt2": generation(model, **prompt(w.GPT2, 1, 16))}


def t5(dtype):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(w.T5, dtype=dtype)
    return model, {"flan-t5-small": generation(model, **prompt(w.T5, 1, 32))}


def whisper(dtype):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(w.WHISPER, dtype=dtype)
    with torch.no_grad():
        encoded = model.get_encoder()(w.speech(dtype))
    return model, {"Whisper-tiny": generation(model, encoder_outputs=encoded, language="en")}


def of_step(name, build, dtype):
    step = build(dtype)
    return step.model, {name: step.run}


def beside_llama(memory):
    cases = []
    for dtype_name, dtype in DTYPES.items():
        children = contenders(partial(one_sequence, dtype))
        llama = Llama(w.SMOL, dtype)
        peers = {name: partial(llama.seconds, **counts) for name, (counts, _) in ONE_SEQUENCE.items()}
        cases.append(compared(children, dtype_name, memory, peers))
    return zip(*cases, strict=True)


def rows(builds, memory):
    for build in builds:
        for dtype_name, dtype in DTYPES.items():
            yield from compared(contenders(partial(build, dtype)), dtype_name, memory)


def first_calls():
    """Of the first row, in a new process. The warm caches are those that the first left."""
    seconds, name = {"empty": {}, "warm": {}}, next(iter(ONE_SEQUENCE))
    for who in (OURS, INDUCTOR):
        with tempfile.TemporaryDirectory() as caches:
            for times in seconds.values():
                child = started(partial(one_sequence, torch.bfloat16), BACKENDS[who], caches)
                times[who] = child.apply(Subject.seconds, name)
    return [[Case(f"{name}, bf16", {}, measured=times)] for times in seconds.values()]


def _errors(load, seeds):
    """In a child. Each contender's error over all the inputs, by dtype."""

    def outputs(dtype, backend=None):
        steps = (w.inference(partial(load, seed=seed), dtype) for seed in seeds)
        return torch.stack(
            [(backend and each.model.compile(backend=backend), each.run())[1] for each in steps]
        )

    exact, found = outputs(torch.float64), {}
    for dtype_name, dtype in DTYPES.items():
        results = {OURS: outputs(dtype, "halfwise"), STOCK: outputs(dtype)}
        with hw.enable():
            results[EAGER] = outputs(dtype)
        found[dtype_name] = {
            who: (100 * (x - exact).norm() / exact.norm()).item() for who, x in results.items()
        }
    return found


def errors():
    loads = {
        "SmolLM2 on 64 tokens": partial(w.causal_model, length=64),
        "distilgpt2 on 64 tokens": partial(w.causal_model, name=w.GPT2, length=64),
        "ViT-base": w.vit,
        "ResNet-50": partial(w.resnet, batch=1),
    }
    for name, load in loads.items():
        for dtype_name, found in InChild(load, lambda: None).apply(_errors, range(1, 7)).items():
            yield Case(f"{name}, {dtype_name}", {}, measured=found)


def _parts(measure, count):
    """Lazy iterables of the rows of several tables that one measurement fills."""
    results = []

    def part(place):
        if not results:
            results.extend(measure())
        yield from results[place]

    return map(part, range(count))


def _peaks(work, memory):
    """Of the processes since the last such table."""
    cases, memory[:] = memory[:], []
    return Table(f"{work}: peak resident size", cases, {INDUCTOR: 1.0}, unit="MiB")


def tables():
    memory = []
    parts = _parts(partial(beside_llama, memory), len(ONE_SEQUENCE))
    for (name, (_, targets)), cases in zip(ONE_SEQUENCE.items(), parts, strict=True):
        yield Table(name, cases, targets)
    yield _peaks("SmolLM2", memory)
    decoders = [gpt2, t5, whisper, several_sequences]
    yield Table("Decoding 64 tokens", rows(decoders, memory), {INDUCTOR: 1.0, EAGER: 1.0})
    yield _peaks("Decoding", memory)
    steps = {
        name: build
        for title, _, group in GROUPS
        if "Generating" not in title
        for name, build in group.items()
    }
    steps["MiniLM, one sentence of 12 tokens"] = partial(w.inference, partial(w.minilm, batch=1, length=12))
    others = [partial(of_step, name, build) for name, build in steps.items()]
    yield Table("Other models, and training", rows(others, memory), {INDUCTOR: 0.97, EAGER: 0.97})
    yield _peaks("Other models", memory)
    empty, warm = _parts(first_calls, 2)
    yield Table("The first call, with empty caches", empty, {INDUCTOR: 1 / 0.6})
    yield Table("The first call, with warm caches", warm)
    yield Table("Error against float64, over 6 inputs", errors(), {STOCK: 1 / 1.1, EAGER: 1 / 1.1}, unit="%")
