"""Small models from Transformers, unmodified, with random weights."""

import copy

import pytest
import torch
import transformers as tf

from tests.compiler.harness import doubled, error

TEXT = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
PAIR = {"vocab_size": 99, "d_model": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PAIR |= {"decoder_start_token_id": 1}
BART = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 48))}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, **PAIR}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}


def text(dtype):
    return {
        "input_ids": torch.randint(3, 99, (3, 11)),
        "attention_mask": torch.arange(11) < torch.tensor([[11], [9], [7]]),
    }


def pair(dtype):
    return {**text(dtype), "decoder_input_ids": torch.randint(3, 99, (3, 5))}


def speech(dtype):
    return {
        "input_features": torch.randn(2, 8, 40).to(dtype),
        "decoder_input_ids": torch.randint(3, 99, (2, 5)),
    }


def pictures(dtype):
    return {"pixel_values": torch.randn(4, 3, 32, 32).to(dtype)}


MODELS = {
    "llama": (tf.AutoModelForCausalLM, tf.LlamaConfig(**GROUPED), text),
    "qwen3": (tf.AutoModelForCausalLM, tf.Qwen3Config(**GROUPED), text),
    "gemma2": (tf.AutoModelForCausalLM, tf.Gemma2Config(**GROUPED, sliding_window=6), text),
    "gpt2": (tf.AutoModelForCausalLM, tf.GPT2Config(**TEXT), text),
    "gpt_neox": (tf.AutoModelForCausalLM, tf.GPTNeoXConfig(**TEXT), text),
    "bert": (tf.AutoModelForMaskedLM, tf.BertConfig(**TEXT), text),
    # With ReLU, one flipped sign makes a batch's gradients ten times as far off, so chance decides the error.
    "t5": (
        tf.AutoModelForSeq2SeqLM,
        tf.T5Config(**PAIR, d_kv=8, d_ff=48, num_layers=1, num_heads=4, feed_forward_proj="gated-gelu"),
        pair,
    ),
    "bart": (tf.AutoModelForSeq2SeqLM, tf.BartConfig(**BART), pair),
    "whisper": (
        tf.AutoModelForSpeechSeq2Seq,
        tf.WhisperConfig(**BART, num_mel_bins=8, max_source_positions=20),
        speech,
    ),
    "vit": (
        tf.AutoModelForImageClassification,
        tf.ViTConfig(**VISION, image_size=32, patch_size=8, num_labels=50),
        pictures,
    ),
    "resnet": (
        tf.AutoModelForImageClassification,
        tf.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], num_labels=50),
        pictures,
    ),
    "convnext": (
        tf.AutoModelForImageClassification,
        tf.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1], num_labels=50),
        pictures,
    ),
}


def build(name, dtype):
    kind, config, _ = MODELS[name]
    model = kind.from_config(config, dtype=dtype).eval()
    return model, copy.deepcopy(model).double()


def both_passes(model, inputs):
    model.zero_grad()
    logits = model(**inputs).logits
    logits.backward(
        torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(logits.dtype)
    )
    return logits.detach(), [each.grad for each in model.parameters() if each.grad is not None]


@pytest.mark.parametrize("name", MODELS)
def test_both_passes_are_as_close_to_float64_as_in_eager(name, graphs):
    dtype = (torch.bfloat16, torch.float16)[list(MODELS).index(name) % 2]
    (model, wide), batches = build(name, dtype), [MODELS[name][2](dtype) for _ in range(32)]
    exact = [both_passes(wide, doubled(inputs)) for inputs in batches]
    eager = [both_passes(model, inputs) for inputs in batches]
    model.compile(backend="halfwise")
    found = [both_passes(model, inputs) for inputs in batches]
    for ours, theirs, wanted in zip(
        *(zip(*each, strict=True) for each in (found, eager, exact)), strict=True
    ):
        assert error(ours, wanted) <= 1.1 * error(theirs, wanted)
    print(graphs.left)
    assert len(graphs.left) <= 4


def generate(model, prompt, **settings):
    """The logits at each step. The tokens are forced, so that every dtype follows one path."""
    settings |= {
        "max_new_tokens": 7,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    forced = {"prefix_allowed_tokens_fn": lambda item, tokens: [3 + (7 * len(tokens) + item) % 90]}
    return model.generate(prompt, attention_mask=prompt > 0, **settings, **forced).logits


@pytest.mark.parametrize(
    ("name", "cache"), [("llama", None), ("llama", "static"), ("gpt2", None), ("t5", None)]
)
def test_generation(name, cache, graphs):
    (model, wide), prompt = build(name, torch.bfloat16), torch.randint(3, 99, (2, 6))
    prompt[0, :2] = 0
    exact, eager = (generate(each, prompt, cache_implementation=cache) for each in (wide, model))
    model.compile(backend="halfwise")
    assert error(generate(model, prompt, cache_implementation=cache), exact) <= 1.1 * error(eager, exact)
    assert not graphs.left
    assert set(graphs.runs) == {1}
