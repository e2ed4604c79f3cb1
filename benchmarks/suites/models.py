"""Whole models, unmodified, under enable(): time, peak memory and error."""

from functools import partial

import torch

from .. import workloads as w
from ..audit import audit, errors
from ..case import DTYPES, OURS, STOCK, Case, Table
from ..processes import enabled, interleaved

# Stock half is timed once, and not in turns, if it takes this many times as long. It can take minutes.
_FAR_SLOWER = 4

# A title, the target against float32, and the rows.
GROUPS = [
    (
        "SmolLM2-135M on 256 tokens",
        1.0,
        {
            "SmolLM2, prefill": partial(w.inference, w.causal_model),
            "SmolLM2, forward and backward": partial(w.forward_and_backward, w.causal_model),
        },
    ),
    (
        "A training step under autocast, with float32 parameters",
        0.9,
        {
            "MiniLM, autocast step, 16×128": partial(w.training_step, w.minilm, autocast=True),
            "DLRM, autocast step, batch 2048": partial(w.training_step, w.dlrm, autocast=True),
        },
    ),
    (
        "Generating 32 tokens",
        1.35,
        {
            "SmolLM2, generating after 16": partial(w.generation, name=w.SMOL, length=16),
            "SmolLM2, generating after 1,024": partial(w.generation, name=w.SMOL, length=1024),
            "distilgpt2, generating after 16": partial(w.generation, name=w.GPT2, length=16),
        },
    ),
    (
        "Encoders",
        0.95,
        {
            "MiniLM, inference, 16×128": partial(w.inference, w.minilm),
            "MiniLM, forward and backward": partial(w.forward_and_backward, w.minilm),
            "ViT-base, inference, 1 picture": partial(w.inference, w.vit),
            "ViT-base, forward and backward": partial(w.forward_and_backward, w.vit),
            "Whisper-tiny, inference, 30 s": partial(w.inference, w.whisper),
            "Whisper-tiny, forward and backward": partial(w.forward_and_backward, w.whisper),
        },
    ),
    (
        "ResNet-50 on 4 pictures",
        0.85,
        {
            "ResNet-50, inference": partial(w.inference, w.resnet),
            "ResNet-50, training step": partial(w.training_step, w.resnet),
        },
    ),
    (
        "A two-layer LSTM of width 256, on 100 steps",
        0.7,
        {
            "LSTM, inference, batch 32": partial(w.inference, w.lstm),
            "LSTM, inference, batch 1": partial(w.inference, partial(w.lstm, batch=1)),
            "LSTM, training step, batch 32": partial(w.training_step, w.lstm),
        },
    ),
]


def _warm_audit(step):
    step.run()  # compiles
    return audit(step)


def timed_rows(rows, memory, error):
    """Also adds each row's figures to `memory` and `error`."""
    for name, build in rows.items():
        wide = build(torch.float32)
        reference = audit(wide)
        for dtype_name, dtype in DTYPES.items():
            label, half = f"{name}, {dtype_name}", build(dtype)
            ours = enabled(half).apply(_warm_audit)
            stock = audit(half)
            peaks = {OURS: ours.peak_bytes, STOCK: stock.peak_bytes, "fp32": reference.peak_bytes}
            memory.append(Case(label, {}, measured={who: peak / 2**20 for who, peak in peaks.items()}))
            stock_errors = errors(stock, reference)
            for kind, value in errors(ours, reference).items():
                error.append(
                    Case(
                        f"{label}: {kind}", {}, measured={OURS: 100 * value, STOCK: 100 * stock_errors[kind]}
                    )
                )
            contenders = {OURS: enabled(half.run), "fp32": wide.run}
            if stock.seconds < _FAR_SLOWER * ours.seconds:
                contenders[STOCK] = half.run
            seconds = interleaved(contenders, 3)
            yield Case(label, {}, measured=seconds | {STOCK: seconds.get(STOCK, stock.seconds)})


def compiled_rows():
    for name, load in {"MiniLM, 16×128": w.minilm, "ResNet-50, 4 pictures": w.resnet}.items():
        for dtype_name, dtype in DTYPES.items():
            torch.compiler.reset()
            half, wide = (w.compiled_inference(load, each) for each in (dtype, torch.float32))
            contenders = {OURS: enabled(half.run), "compiled fp32": wide.run}
            contenders["eager, under enable()"] = enabled(w.inference(load, dtype).run)
            yield Case(f"{name}, {dtype_name}", contenders, seconds=3)


def tables():
    memory, error = [], []
    for title, target, rows in GROUPS:
        yield Table(title, timed_rows(rows, memory, error), {"fp32": target, STOCK: 1.0})
    yield Table("Peak memory, weights included", memory, {STOCK: 1 / 1.1}, unit="MiB")
    yield Table("Error against float32", error, {STOCK: 1 / 1.1}, unit="%")
    yield Table("Inference under torch.compile", compiled_rows())
