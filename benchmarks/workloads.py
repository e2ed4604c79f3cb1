"""Whole models, unmodified, with inputs. Given a dtype, each workload makes a `Step`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

from examples import dlrm as example

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
MINILM, T5 = "sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small"
VIT, RESNET, WHISPER = "google/vit-base-patch16-224", "microsoft/resnet-50", "openai/whisper-tiny"
TEXT = "The keeper climbed the tower every evening, lit the lamp, and watched the boats come home. " * 160

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Step(NamedTuple):
    model: torch.nn.Module
    run: Callable[[], torch.Tensor]  # returns the output, and leaves any gradients in the model


def _seeded(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def tokens(name, *shape, seed=0):
    """Any seed but 0 shuffles the text."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    if seed:
        ids = ids[:, _seeded(ids.shape[1], seed=seed).argsort()]
    return ids[0, : torch.Size(shape).numel()].view(shape)


def _pictures(count, seed):
    """Smooth blobs with fine grain, which is nearer to a photograph than noise is."""
    blobs = torch.nn.functional.interpolate(_seeded(count, 3, 14, 14, seed=seed), size=224, mode="bicubic")
    return blobs + 0.1 * _seeded(count, 3, 224, 224, seed=seed)


def speech(dtype, seed=0):
    sound = (0.1 * _seeded(16000 * 30, seed=seed)).numpy()
    extract = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    return extract(sound, sampling_rate=16000, return_tensors="pt").input_features.to(dtype)


# Each of these gives a model in a dtype, and a function that calls it.


def causal_model(dtype, name=SMOL, length=256, seed=0):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    ids = tokens(name, 1, length, seed=seed)
    return model, lambda: model(ids).logits


def minilm(dtype, batch=16, length=128):
    model = transformers.AutoModel.from_pretrained(MINILM, dtype=dtype, add_pooling_layer=False)
    ids = tokens(MINILM, batch, length)
    mask = torch.arange(length) < torch.linspace(length * 3 // 4, length, 16)[-batch:, None]
    return model, lambda: model(ids, attention_mask=mask).last_hidden_state


def classifier(dtype, name, batch, seed=0):
    model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=dtype)
    pictures = _pictures(batch, seed).to(dtype)
    return model, lambda: model(pictures).logits


def whisper(dtype, seed=0):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=dtype)
    features = speech(dtype, seed)
    ids = tokens(WHISPER, 1, 32, seed=seed)
    return model, lambda: model(features, decoder_input_ids=ids).logits


def lstm(dtype, batch=32):
    torch.manual_seed(0)
    model = torch.nn.LSTM(256, 256, num_layers=2).to(dtype)
    sequence = _seeded(100, batch, 256).to(dtype)
    return model, lambda: model(sequence)[0]


def dlrm(dtype):
    torch.manual_seed(0)
    model, (dense, ids, _) = example.DLRM().to(dtype), example.batch()
    # As two logits, of which the first is 0, so that cross-entropy is the binary one.
    return model, lambda: torch.nn.functional.pad(model(dense.to(dtype), ids)[:, None], (1, 0))


# Each of these makes a step of such a model.


def inference(load, dtype):
    model, call = load(dtype)
    return Step(model.eval(), torch.no_grad()(call))


def compiled_inference(load, dtype):
    model, call = load(dtype)
    model.eval().compile()
    return Step(model, torch.no_grad()(call))


def _backward(model, output):
    model.zero_grad()
    targets = torch.arange(output[..., 0].numel()) % output.shape[-1]
    torch.nn.functional.cross_entropy(output.flatten(0, -2).float(), targets).backward()


def forward_and_backward(load, dtype):
    model, call = load(dtype)

    def run():
        _backward(model, output := call())
        return output.detach()

    return Step(model, run)


def training_step(load, dtype, autocast=False):
    """With dropout and batch statistics. The rate is 0, so that every call does the same work."""
    model, call = load(torch.float32 if autocast else dtype)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.0)

    def run():
        torch.manual_seed(0)
        with torch.autocast("cpu", dtype, enabled=autocast and dtype is not torch.float32):
            output = call()
        _backward(model, output)
        optimizer.step()
        return output.detach()

    return Step(model, run)


def generation(dtype, name, length, seed=0, count=32):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    ids = tokens(name, 1, length, seed=seed)
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    settings |= {
        "attention_mask": torch.ones_like(ids),
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    # Later logits follow from the tokens chosen, which may differ between dtypes.
    return Step(model, lambda: model.generate(ids, **settings).logits[0])


vit = functools.partial(classifier, name=VIT, batch=1)
resnet = functools.partial(classifier, name=RESNET, batch=4)
