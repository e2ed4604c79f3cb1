"""Fine-tune a language model in float32, in stock bfloat16 and with `hw.optim`, and plot the held-out loss.

The text is the Python language reference, which comes with Python.
"""

import argparse
import contextlib
from pydoc_data.topics import topics

import torch
import transformers
from matplotlib.figure import Figure
from rich.progress import track

import halfwise as hw

MODEL = "distilbert/distilgpt2"
WAYS = {
    "float32": (torch.float32, torch.optim.AdamW),
    "stock bfloat16": (torch.bfloat16, torch.optim.AdamW),
    "bfloat16 with hw.optim": (torch.bfloat16, hw.optim.AdamW),
}
# The topics share paragraphs, which would be both held out and trained on.
_PARAGRAPHS = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
TEXT = " ".join(_PARAGRAPHS)
LENGTH = 64


def passages(tokens, seed=0, held_out=16):
    """Those to train on, in the seed's order, and those held out."""
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    order = torch.randperm(len(rows) - held_out, generator=torch.Generator().manual_seed(seed))
    return rows[held_out:][order], rows[:held_out]


def tokenized(name):
    return torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(TEXT, verbose=False).input_ids)


class Training:
    def __init__(self, model, optimizer, rate):
        self.model = model
        # Only around the model, so that PyTorch's optimizer stays as it is.
        self.fast = contextlib.nullcontext if model.dtype is torch.float32 else hw.enable
        self.optimizer = optimizer(model.parameters(), rate, fused=True)
        self.scaler = torch.amp.GradScaler("cpu", 1024, enabled=model.dtype is torch.float16)

    def step(self, batch):
        self.optimizer.zero_grad()
        with self.fast():
            self.scaler.scale(self.model.train()(batch, labels=batch, use_cache=False).loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    @torch.no_grad()
    def loss(self, batch):
        with self.fast():
            return self.model.eval()(batch, labels=batch, use_cache=False).loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rate", type=float, default=1e-5)
    parser.add_argument("--plot", default="finetune.png")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    train, held_out = passages(tokenized(options.model))
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="held-out loss", title=f"AdamW at {options.rate:g}")
    for name, (dtype, optimizer) in WAYS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        training = Training(model, optimizer, options.rate)
        torch.manual_seed(0)
        losses = {0: training.loss(held_out)}
        for step in track(range(1, options.steps + 1), f"{name:<22}"):
            training.step(train[[step % len(train)]])
            if step % 10 == 0 or step == options.steps:
                losses[step] = training.loss(held_out)
        print(f"{name}: the held-out loss fell by {losses[0] - losses[max(losses)]:.3f}")
        axes.plot(losses.keys(), losses.values(), "--" if dtype is torch.float32 else "-", label=name)
    axes.legend()
    figure.savefig(options.plot)
    print(f"The plot is in {options.plot}.")


if __name__ == "__main__":
    main()
