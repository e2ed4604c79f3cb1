"""Files that halfwise 0.1.0 wrote. Every later release must open them, so never write them again."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import halfwise as hw

HERE = Path(__file__).parent


@pytest.fixture
def pickles():
    return torch.load(HERE / "pickles.pt", weights_only=False)


@pytest.fixture
def weights():
    return torch.load(HERE / "state_dict.pt")


def assert_is_the_saved_model(model, weights, pickles):
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    # Results may differ from the released ones in the last bit or two.
    close = {"rtol": 2 * torch.finfo(torch.float16).eps, "atol": 0}
    y = model(pickles["x"])
    torch.testing.assert_close(y, pickles["y"], **close)

    def layer(x, module, at):
        return functional.linear(
            x, *(weights[f"{module}.{each}_{at}"].double() for each in ("weight", "bias"))
        )

    hidden = layer(layer(pickles["x"].double(), 0, 0).relu(), 0, 1)
    torch.testing.assert_close(y.double(), layer(functional.layer_norm(hidden, [4]), 2, 0).sigmoid(), **close)


def holds(value, stored):
    """Whether the value has all that was stored. It may have more keys."""
    if isinstance(stored, dict):
        return all(key in value and holds(value[key], item) for key, item in stored.items())
    if isinstance(stored, list):
        return len(value) == len(stored) and all(map(holds, value, stored))
    return value == stored


def test_the_state_dict(weights, pickles):
    last = hw.compat.apex.MLP([4, 2], activation="sigmoid")
    model = torch.nn.Sequential(hw.nn.MLP([4, 8, 4]), torch.nn.LayerNorm(4), last).half()
    hw.keep_fp32(model, "1")
    model.load_state_dict(weights)
    assert_is_the_saved_model(model, weights, pickles)


def test_the_pickled_model(weights, pickles):
    assert_is_the_saved_model(pickles["model"], weights, pickles)
    assert pickles["model"].half()[1].weight.dtype is torch.float32  # it is still kept


def test_the_pickled_regroup(pickles):
    regroup, x = pickles["regroup"], pickles["x"]
    assert (regroup.keys, regroup.lengths, regroup.groups) == ((("a", "b"),), ((1, 3),), (("b",), ("a",)))
    torch.testing.assert_close(regroup([x]), [x[:, 1:], x[:, :1]], rtol=0, atol=0)


def test_the_report_as_json_and_pickled(pickles):
    text = (HERE / "report.json").read_text()
    report = hw.Report.from_json(text)
    assert holds(json.loads(report.to_json()), json.loads(text))
    assert pickles["report"] == report
    (error,) = report.errors
    assert (error.kind, error.mode, error.op) == ("overflow", "float16", "aten.exp")
    assert (error.location.file, error.location.line) == ("example.py", 1)
    assert error.values == {"value": pytest.approx(math.exp(20)), "limit": 65504}
    assert report.outcomes["float16"]["backward"].error == math.inf
    assert error.message in str(pickles["report"])
    assert error.message in pickles["report"].to_html()
