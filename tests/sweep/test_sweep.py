"""No silently wrong number: large and uncentred calls under `enable()`, against float64.

`make test` takes a seeded slice, and `make sweep` all of it, under Inductor too.
"""

import os
import random
import re

import pytest
import torch

import halfwise as hw
from tests.accelerate.samples import databases
from tests.sweep import compiled, enlarged, judge, layers
from tests.sweep.judge import Case, faults

pytestmark = pytest.mark.filterwarnings("ignore")

IS_FULL = os.environ.get("HALFWISE_SWEEP") == "1"
SHARES = 16

NOT_JUDGED = {
    "it is random, or its values are not set": r"empty|fractional_max_pool|randint|normal$",
    "made large, a sample is invalid in a way that crashes PyTorch": "_segment_reduce",
    "its samples pass gradients to the statistics, which `F.group_norm` hides": "native_group_norm",
    "it is several layers, which round between them": "linear_cross_entropy|multi_head|with_distance_loss",
}


def assert_right(cases, dtype, wrap=lambda function: function):
    """Returns how many of the calls were valid."""
    upstreams = judge.positive, judge.positive, judge.centred
    found = [faults(case, dtype, upstreams[number % 3], wrap) for number, case in enumerate(cases)]
    assert not [fault for each in found for fault in each or ()]
    return len(found) - found.count(None)


@pytest.mark.parametrize("share", range(SHARES))
def test_operator_samples(share, dtype):
    infos = [info for info in databases()[0] if dtype in info.supported_dtypes("cpu")]
    infos = [info for info in infos if not re.search("|".join(NOT_JUDGED.values()), info.name)][share::SHARES]
    chosen = infos if IS_FULL else random.Random(str(dtype)).sample(infos, 4)
    cases = (case for info in chosen for case in enlarged.cases(info, 24 if IS_FULL else 3))
    assert assert_right(cases, dtype) >= len(chosen)


@pytest.mark.parametrize("group", layers.GROUPS)
def test_layers(group, dtype):
    cases = layers.cases(group)
    cases = cases if IS_FULL or group is not layers.norms else cases[::3]
    assert assert_right(cases, dtype) == len(cases)


def compiler(backend):
    def wrap(function):
        torch.compiler.reset()
        return torch.compile(function, backend=backend)

    return wrap


@pytest.mark.parametrize("group", [compiled.indexed_sums, compiled.long_gradients])
def test_long_sums_in_eager_mode(group, dtype):
    cases = layers.cases(group)
    assert assert_right(cases, dtype) == len(cases)


@pytest.mark.parametrize("backend", ["halfwise", "inductor"])
@pytest.mark.parametrize("group", [compiled.indexed_sums, compiled.long_gradients, *layers.DENSE_GROUPS])
def test_compiled(group, backend, dtype):
    cases = layers.cases(group)
    if not IS_FULL:
        if backend == "inductor" or dtype is torch.bfloat16:
            pytest.skip("run `make sweep`")
        cases = random.Random(0).sample(cases, 2)
    assert assert_right(cases, dtype, compiler(backend)) == len(cases)


@pytest.mark.parametrize("name", ["index_put_", "index_add_", "index_reduce"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_indexed_sums_under_inductor(name, mode):
    cases = [case for case in layers.cases(compiled.indexed_sums) if case.name == name]
    assert assert_right(cases, torch.float16, lambda function: mode()(compiler("inductor")(function))) == 1


@pytest.mark.parametrize("dims", [2, 3])
def test_pooling_past_the_edge_under_inductor(dims):
    pool = getattr(torch.nn.functional, f"avg_pool{dims}d")
    case = Case("ceil_mode", lambda x: pool(x, 3, 2, 1, ceil_mode=True), (layers.normal(1, 2, *[6] * dims),))
    assert assert_right([case], torch.float16, compiler("inductor")) == 1


def test_weight_norm_under_inductor():
    assert assert_right(layers.cases(layers.norms)[-1:], torch.float16, compiler("inductor")) == 1


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x * 1.1,
        lambda x: x.index_fill(0, torch.tensor(7), torch.nan),
        lambda x: x + (x - x.detach()) * 0.1,
    ],
)
def test_a_wrong_result_or_gradient_is_found(wrong, dtype):
    x = layers.normal(100)
    assert faults(Case("right", lambda x: x * 1, (x,)), dtype) == []
    assert faults(Case("wrong", lambda x: wrong(x) if hw.is_enabled() else x * 1, (x,)), dtype)
