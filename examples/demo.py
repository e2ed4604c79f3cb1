"""One language model, four ways: float32, stock bfloat16, and bfloat16 with halfwise, eager and compiled."""

import argparse
import time
from dataclasses import dataclass, field

import torch
import transformers
from huggingface_hub import snapshot_download
from rich.console import Console
from rich.table import Table

import halfwise as hw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "A lighthouse keeper on a small island lit the lamp every evening for thirty years. One winter night a "
    "storm cut the power, so she carried an oil lantern up two hundred steps and turned the great lens by "
    "hand until dawn. Three fishing boats found the harbour that night. The next spring the fishermen "
    "painted her tower and left a basket of bread at the door.\n\nWhy did the fishermen paint the tower?"
)
NEW_TOKENS = 32
# Few, because without native half instructions stock bfloat16 is very slow in backward.
BACKWARD_TOKENS = 32

console = Console(markup=False, highlight=False)


class HubModel:
    def __init__(self, name):
        self.folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)

    def load(self, dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=dtype)

    def encode(self, text):
        chat = [{"role": "user", "content": text}]
        encoded = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        return torch.tensor([encoded["input_ids"]])

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


class BuiltInModel:
    """A shallower model of the same kind, with random weights: its times mean something, its text nothing."""

    def load(self, dtype):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=8192,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=4,
            num_attention_heads=9,
            num_key_value_heads=3,
        )
        weights = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.load_state_dict(weights)
        return model.eval()

    def encode(self, text):
        return torch.tensor([list(text.encode())[-128:]])

    def decode(self, tokens):
        return "tokens " + " ".join(str(token) for token in tokens.tolist())


@dataclass
class Run:
    weight_bytes: int
    seconds: dict = field(default_factory=dict)
    logits: torch.Tensor = None
    gradients: list = None


def open_model(name):
    try:
        with console.status(f"Fetching {name}"):
            return HubModel(name)
    except Exception as error:  # the hub's client and its HTTP library share no narrower class
        console.print(f"Could not get {name} from the hub ({type(error).__name__}).")
        console.print("Running a built-in model with random weights instead.")
        return BuiltInModel()


def run_model(name, source, prompt, dtype, compiled=False):
    model = source.load(dtype)
    run = Run(sum(parameter.nbytes for parameter in model.parameters()))

    def timed(step, work, warm_up):
        with console.status(f"{name}: {step}"):
            warm_up()  # faults the weights in, and lets halfwise compile its kernels
            times = []
            # The best of three, as far as there is time: a single run is at the mercy of page faults.
            while len(times) < 3 and sum(times) < 2:
                start = time.perf_counter()
                result = work()
                times.append(time.perf_counter() - start)
            run.seconds[step] = min(times)
        console.print(f"  {step}: {run.seconds[step]:.2f} s")
        return result

    def generate(tokens, count):
        settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)[0, -count:]

    def backward(count):
        model.zero_grad()
        tokens = prompt[:, -count:]
        model(tokens, labels=tokens).loss.backward()

    console.print(f"\n{name}", style="bold")
    short = prompt[:, :16]
    if compiled:  # each shape is compiled at its first call, so warm up with the real ones
        console.print("  compiling, which takes a minute or two")
        model.compile(backend="halfwise")
        short = prompt
    step = f"read, then write {NEW_TOKENS}"
    answer = timed(step, lambda: generate(prompt, NEW_TOKENS), lambda: generate(short, 3))
    with torch.no_grad():
        step = f"read {prompt.shape[1]} tokens"
        run.logits = timed(step, lambda: model(prompt).logits, lambda: model(short))
    step = f"backward, {BACKWARD_TOKENS} tokens"
    timed(step, lambda: backward(BACKWARD_TOKENS), lambda: backward(BACKWARD_TOKENS if compiled else 9))
    run.gradients = [parameter.grad for parameter in model.parameters()]
    console.print(f"  > {source.decode(answer)}", style="italic")
    return run


def relative_error(tensors, references):
    pairs = zip(tensors, references, strict=True)
    squared_error = sum((tensor.float() - reference).square().sum() for tensor, reference in pairs)
    return (squared_error / sum(reference.square().sum() for reference in references)).sqrt().item()


def summary(runs):
    fp32 = runs["fp32"]
    table = Table("", *runs)
    table.columns[0].no_wrap = True
    for column in table.columns[1:]:
        column.justify = "right"
    for step, base in fp32.seconds.items():
        table.add_row(
            step, *(f"{r.seconds[step]:.2f} s ({base / r.seconds[step]:.2f}×)" for r in runs.values())
        )
    table.add_row("weights", *(f"{run.weight_bytes / 1e6:.0f} MB" for run in runs.values()))
    table.add_row("logit error", *(f"{relative_error([r.logits], [fp32.logits]):.2%}" for r in runs.values()))
    table.add_row(
        "gradient error", *(f"{relative_error(r.gradients, fp32.gradients):.2%}" for r in runs.values())
    )
    table.caption = "In brackets, speed against fp32. Errors are relative to fp32, in the 2-norm."
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a chat model on the Hugging Face hub")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source = open_model(options.model)
    prompt = source.encode(PROMPT)
    console.print(f"\n{PROMPT}", style="dim")

    runs = {"fp32": run_model("fp32", source, prompt, torch.float32)}
    runs["stock bf16"] = run_model("stock bf16", source, prompt, torch.bfloat16)
    with hw.enable():
        runs["hw.enable()"] = run_model("bf16 under hw.enable()", source, prompt, torch.bfloat16)
    runs["compiled"] = run_model("bf16, compiled by halfwise", source, prompt, torch.bfloat16, compiled=True)

    console.print()
    console.print(summary(runs))
    console.print(
        "Where a CPU has native bfloat16, stock is fast already: `halfwise info` shows who serves what."
    )


if __name__ == "__main__":
    main()
