"""Pretrained language models, unmodified, under enable()."""

import functools

import torch
import transformers

from ..case import DTYPES, OURS, Case, Table, enabled

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TEXT = "The keeper climbed the tower every evening, lit the lamp, and watched the boats come home. " * 80


@functools.lru_cache(maxsize=2)
def load(name, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def tokens_of(name, count):
    return transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :count]


@torch.no_grad()
def prefill(model, tokens):
    model(tokens)


def train_step(model, tokens):
    model.zero_grad()
    model(tokens, labels=tokens).loss.backward()


def generate(model, tokens):
    settings = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)


def cases(work, names, length, stock=True):
    for name in names:
        tokens = tokens_of(name, length)
        for dtype_name, dtype in DTYPES.items():
            wide, half = (
                functools.partial(work, load(name, each), tokens) for each in (torch.float32, dtype)
            )
            contenders = {OURS: enabled(half), "fp32": wide} | ({"stock half": half} if stock else {})
            yield Case(f"{name.partition('/')[2]}, {dtype_name}", contenders, seconds=4)


def tables():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    yield Table("Prefill of 256 tokens", cases(prefill, [SMOL], 256), {"fp32": 0.9})
    # Stock half takes minutes for this step.
    yield Table(
        "Forward and backward, 256 tokens", cases(train_step, [SMOL], 256, stock=False), {"fp32": 0.9}
    )
    targets = {"fp32": 1.3, "stock half": 1.0}
    yield Table("Generating 32 tokens after a prompt of 16", cases(generate, [SMOL, GPT2], 16), targets)
