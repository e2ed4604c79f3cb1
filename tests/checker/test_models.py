"""Sound pretrained models raise no errors, though their gradients drift."""

import copy

import pytest
import torch

import halfwise as hw

transformers = pytest.importorskip("transformers")


def worst_token_error(model, inputs, mode):
    """Against float64, in the outputs that the model really gives during a check."""
    true, seen = copy.deepcopy(model).double()(**inputs).last_hidden_state, []
    with model.register_forward_hook(lambda module, given, output: seen.append(output[0].detach().clone())):
        hw.check(model, kwargs=inputs, modes=mode)
    return max(((x - true).norm(dim=-1) / true.norm(dim=-1)).max() for x in seen if x.shape == true.shape)


def test_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["Half precision is fast, and its faults are found late.", "A short one."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, return_tensors="pt", padding=True)
    model = transformers.AutoModel.from_pretrained(name)
    report = hw.check(model, kwargs=inputs)
    report.raise_if_failed()
    assert report.reference == "float64"
    # In bfloat16 one token is near the limit for a note, on a side that the CPU decides. A note must be true.
    for mode in (mode for mode, by_pass in report.outcomes.items() if by_pass["forward"].status != "ok"):
        assert mode.endswith("bfloat16")
        assert worst_token_error(model, inputs, mode) > torch.finfo(torch.bfloat16).eps ** 0.5
    assert all(by_pass["backward"].error > 0 for by_pass in report.outcomes.values())
    # Plain bfloat16 and float64 runs of this input, without the checker, have gradients 7% apart.
    assert 0.03 < report.outcomes["bfloat16"]["backward"].error < 0.25
    # The keys' biases have gradients that are truly zero, whose relative errors are in the thousands.
    assert max(error for layer in report.layers for error in layer.errors.values()) < 10


def test_minilms_stalled_sums_are_found_and_enable_cures_them():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.randint(1000, 20000, (16, 128))
    stalled = {each.module for each in hw.check(model.embeddings, tokens, modes="bfloat16").errors}
    assert stalled == {"LayerNorm", "token_type_embeddings"}
    with hw.enable():
        hw.check(model.embeddings, tokens, modes="bfloat16").raise_if_failed()


def test_resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 12, 12), (64, 64), mode="bilinear")
    report = hw.check(model, image, modes=["bfloat16", "cuda-autocast-float16"])
    report.raise_if_failed()
    gradients = report.outcomes["bfloat16"]["backward"]
    assert (gradients.status, gradients.error > 0.1) == ("note", True)
