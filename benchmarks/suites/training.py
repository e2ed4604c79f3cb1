"""Training with half weights and `hw.optim`: what is learned, and the time and memory of a step."""

import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import torch
import transformers

import halfwise as hw
from examples import finetune

from .. import workloads as w
from ..audit import peak_allocated, weight_bytes
from ..case import DTYPES, OURS, Case, Table
from ..processes import never_enabled

FLOAT32, FUSED, OPTIMI, TORCHAO = "float32", "fused bf16", "optimi", "torchao"
MODELS = {"distilgpt2": w.GPT2, "SmolLM2": w.SMOL}
SEEDS, RATES, MARKS = range(3), (1e-5, 5e-5), (20, 200)

tokenized = cache(finetune.tokenized)


def by_dtype(function, *arguments):
    """`function(dtype, argument)` for each argument, by the dtype's name. Two children do the work."""
    dtypes, threads = {FLOAT32: torch.float32} | DTYPES, max(1, torch.get_num_threads() // 2)
    with ProcessPoolExecutor(2, get_context("fork"), torch.set_num_threads, [threads]) as pool:
        jobs = [{name: pool.submit(function, dtype, x) for name, dtype in dtypes.items()} for x in arguments]
        return [{name: job.result() for name, job in each.items()} for each in jobs]


def training_of(model, rate):
    optimizer = torch.optim.AdamW if model.dtype is torch.float32 else hw.optim.AdamW
    return finetune.Training(model, optimizer, rate)


def pretrained(name, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def _reseeded(training, seed):
    torch.manual_seed(seed)
    for group in training.optimizer.param_groups:
        group["seed"] = seed
    return training


def falls(name, dtype, rate):
    """The mean fall of the held-out loss at each of `MARKS`. A step takes one passage."""
    found, first = [], None
    for seed in SEEDS:
        train, held_out = finetune.passages(tokenized(name), seed)
        training = _reseeded(training_of(pretrained(name, dtype), rate), seed)
        first = first or training.loss(held_out)
        found.append([])
        for step in range(1, max(MARKS) + 1):
            training.step(train[[step]])
            if step in MARKS:
                found[-1].append(first - training.loss(held_out))
        print(f"  {name}, {dtype}, {rate:g}, seed {seed}:", *(f"{x:.4f}" for x in found[-1]), flush=True)
    return [statistics.mean(each) for each in zip(*found, strict=True)]


def fine_tuning(model):
    for rate, found in zip(RATES, by_dtype(partial(falls, MODELS[model]), *RATES), strict=True):
        for dtype_name in DTYPES:
            for steps, ours, theirs in zip(MARKS, found[dtype_name], found[FLOAT32], strict=True):
                name = f"rate {rate:.0e}, {steps} steps, {dtype_name}"
                yield Case(name, {}, measured={OURS: ours, FLOAT32: theirs})


def final_loss(dtype, steps, batch=8):
    """Of a two-layer transformer on bytes, as the mean over the seeds."""
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    losses = []
    for seed in SEEDS:
        train, held_out = finetune.passages(torch.tensor(list(finetune.TEXT.encode())), seed, held_out=256)
        torch.manual_seed(seed)
        weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.load_state_dict(weights)
        training = _reseeded(training_of(model, 2e-3), seed)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(training.optimizer, steps)
        for rows in (torch.arange(steps * batch) % len(train)).view(steps, batch):
            training.step(train[rows])
            schedule.step()
        losses.append(training.loss(held_out))
    return statistics.mean(losses)


def from_scratch():
    (found,) = by_dtype(final_loss, 1000)
    for dtype_name in DTYPES:
        yield Case(dtype_name, {}, measured={OURS: found[dtype_name], FLOAT32: found[FLOAT32]})


def optimizer_steps():
    import optimi
    import torchao.optim

    weights = [x.detach() for x in pretrained(w.GPT2, torch.float32).parameters()]

    def step_of(optimizer, dtype, **settings):
        parameters = [x.to(dtype, copy=True).requires_grad_() for x in weights]
        for x in parameters:
            x.grad = 1e-3 * torch.randn_like(x)
        return optimizer(parameters, lr=1e-5, **settings).step

    for dtype_name, dtype in DTYPES.items():
        steps = {
            OURS: step_of(hw.optim.AdamW, dtype),
            FLOAT32: step_of(torch.optim.AdamW, torch.float32, fused=True),
            FUSED: step_of(torch.optim.AdamW, torch.bfloat16, fused=True),
            OPTIMI: step_of(optimi.AdamW, torch.bfloat16, kahan_sum=True),
            TORCHAO: step_of(torchao.optim._AdamW, torch.bfloat16, bf16_stochastic_round=True),
        }
        yield Case(f"distilgpt2's 82M weights, {dtype_name}", steps, seconds=1.5)


class Step:
    """A whole step, whose model is loaded by the process that first takes it."""

    def __init__(self, name, dtype, batch):
        self._name, self._dtype, self._training = name, dtype, None
        self._batch = finetune.passages(tokenized(name))[0][:batch]

    def __call__(self):
        self._training = self._training or training_of(pretrained(self._name, self._dtype), 1e-5)
        self._training.step(self._batch)

    def peak_mebibytes(self):
        self()
        optimizer = self._training.optimizer
        optimizer.zero_grad()
        state = sum(x.nbytes for each in optimizer.state.values() for x in each.values())
        return (weight_bytes(self._training.model) + state + peak_allocated(self)[1]) / 2**20


def whole_steps():
    for model, name in MODELS.items():
        for batch in (2, 8):
            for dtype_name, dtype in DTYPES.items():
                steps = {OURS: Step(name, dtype, batch), FLOAT32: Step(name, torch.float32, batch)}
                children = {who: never_enabled(step) for who, step in steps.items()}
                yield f"{model}, {batch}×{finetune.LENGTH} tokens, {dtype_name}", children


def step_times():
    return (Case(name, children, seconds=3) for name, children in whole_steps())


def step_peaks():
    for name, children in whole_steps():
        yield Case(name, {}, measured={who: x.apply(Step.peak_mebibytes) for who, x in children.items()})


def tables():
    yield Table("AdamW's step", optimizer_steps(), {FLOAT32: 1.6, FUSED: 1, OPTIMI: 1, TORCHAO: 1})
    yield Table("A whole fine-tuning step", step_times(), {FLOAT32: 1.3})
    yield Table(
        "Peak memory of a step, with weights and state", step_peaks(), {FLOAT32: 1 / 0.55}, unit="MiB"
    )
    for model in MODELS:
        title = f"Fall in {model}'s held-out loss, over 3 seeds"
        yield Table(title, fine_tuning(model), {FLOAT32: 0.95}, unit="nats", more_is_better=True)
    title = "Held-out loss after 1,000 steps from scratch, over 3 seeds"
    yield Table(title, from_scratch(), {FLOAT32: 1 / 1.01}, unit="nats")
