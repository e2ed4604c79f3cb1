import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import halfwise as hw
from halfwise.precision import NAMES, _state, current, mode


def behaviour():
    x = torch.full((64, 64), 1 + 2**-9 + 2**-12, dtype=torch.float32)
    product = x @ torch.eye(64, dtype=torch.float32)
    return (
        torch.get_default_dtype(),
        product.dtype,
        product[0, 0].item(),
        product.exp().dtype,
        torch.is_autocast_enabled("cuda"),
        torch.get_float32_matmul_precision(),
    )


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="unknown precision mode 'bf16'") as caught:
        mode("bf16")
    assert str(caught.value).endswith(", ".join(NAMES))
    with pytest.raises(TypeError, match=r"unknown precision mode torch\.float16"):
        mode(torch.float16)


def test_bad_values_of_emulate():
    with pytest.raises(TypeError, match="emulate must be None, True or False, but got 'yes'"):
        mode("bf32", emulate="yes")
    with pytest.raises(ValueError, match="the real one is 'autocast-float16'"):
        mode("cuda-autocast-float16", emulate=False)


@pytest.mark.parametrize("name", NAMES)
def test_the_facts_describe_a_layer(name):
    with hw.enable(), mode(name) as entered:
        layer = torch.nn.Linear(32, 16)
        x = torch.randn(8, 32)
        y = layer(x)
    assert x.dtype is layer.weight.dtype is entered.input_dtype
    assert y.dtype is entered.dtype
    expected = x.double() @ layer.weight.double().T + layer.bias.double()
    assert torch.allclose(y.double(), expected, entered.rtol, entered.atol)
    assert not torch.allclose(y.double() * 1.2, expected, entered.rtol, entered.atol)


def test_every_pair_nests():
    outside = behaviour()
    for outer, inner in itertools.product(NAMES, repeat=2):
        with mode(outer):
            between = behaviour()
            with pytest.raises(KeyError), mode(inner):
                raise KeyError(behaviour())
            assert behaviour() == between, (outer, inner)
        assert behaviour() == outside, (outer, inner)


def test_modes_of_one_kind_replace_each_other_and_others_combine():
    with mode("autocast-bfloat16"):
        alone = behaviour()
    with mode("cuda-autocast-float16"), mode("autocast-bfloat16"):
        assert behaviour() == alone
    with mode("float16"), mode("tf32"):
        assert behaviour()[:3] == (torch.float16, torch.float32, 1 + 2**-9)


def test_autocast_sees_updated_weights():
    weight = torch.ones(2, 2, requires_grad=True)
    with mode("autocast-bfloat16"):
        assert (weight @ weight)[0, 0] == 2
        with torch.no_grad():
            weight += 1
        assert (weight @ weight)[0, 0] == 8


def test_a_decorated_function_may_recurse():
    @mode("bfloat16")
    def dtypes(depth):
        inner = dtypes(depth - 1) if depth else []
        return [*inner, (current().name, torch.get_default_dtype())]

    assert dtypes(2) == [("bfloat16", torch.bfloat16)] * 3
    assert dtypes.__name__ == "dtypes"
    assert current() is None
    assert torch.get_default_dtype() is torch.float32


def test_what_cannot_be_decorated():
    def generator():
        yield

    async def coroutine():
        pass

    for deferred in (generator, coroutine):
        with pytest.raises(TypeError, match="body runs after the call has returned"):
            mode("bf32")(deferred)
    with pytest.raises(TypeError, match="decorates a function"):
        mode("bf32")(dict)


def test_blocks_that_overlap_in_two_threads():
    before = behaviour()
    with mode("float16"):
        expected = behaviour()
    first, second = mode("bf32", emulate=True), mode("float16")
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
        assert behaviour() == expected
        with pytest.raises(RuntimeError, match="not entered in this thread"):
            second.__exit__()
        other.submit(second.__exit__).result()
    assert behaviour() == before


def test_the_hardware_trial_is_blind_to_its_surroundings():
    expected = mode("bf32").emulated
    _state._onednn_honours.cache_clear()
    random = torch.get_rng_state()
    with mode("tf32", emulate=True), mode("float16"), mode("autocast-bfloat16"):
        inside = behaviour()
        with torch.device("meta"):
            assert mode("bf32").emulated == expected
        assert behaviour() == inside
    assert torch.equal(torch.get_rng_state(), random)


def test_hardware_that_honours_the_flags_is_left_to_itself(monkeypatch):
    monkeypatch.setattr(_state, "_onednn_honours", lambda precision: True)
    assert not mode("bf32").emulated
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert mode("bf32").emulated
