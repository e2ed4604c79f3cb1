"""PyTorch's own products under `enable()`."""

import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import halfwise as hw
from halfwise._backends.cpu.jit import Launch
from tests.oracle import assert_product
from tests.spies import calls_to
from tests.tensors import laid_out

pytestmark = pytest.mark.usefixtures("own_kernels")

SHAPES = {"mm": ((19, 40), (40, 21)), "bmm": ((3, 19, 40), (3, 40, 21)), "mv": ((19, 40), (40,))}
ADDING = {"mm": "addmm", "bmm": "baddbmm", "mv": "addmv"}
each_product = pytest.mark.parametrize("name", SHAPES)


@pytest.fixture
def launches(monkeypatch):
    """Grows by one whenever a kernel of ours runs."""
    return calls_to(monkeypatch, Launch, "run")


def inputs(name, dtype):
    a, b = (torch.randn(shape).to(dtype) for shape in SHAPES[name])
    return a, b, torch.randn((a.to("meta") @ b.to("meta")).shape).to(dtype)


@each_product
def test_every_form_is_served(name, dtype, launches):
    a, b, c = inputs(name, dtype)
    plain, adding = getattr(torch, name), getattr(torch, ADDING[name])
    with hw.enable():
        assert_product(plain(a, b), a, b)
        assert_product(adding(c, a, b), a, b, c)
        assert_product(adding(c[0], a, b, beta=-2, alpha=0.1), a, b, c[0], 0.1, -2)
        for make_out in (lambda: torch.full_like(c, torch.nan), lambda: c.new_empty(0)):
            out = make_out()
            assert plain(a, b, out=out) is out
            assert_product(out, a, b)
            out = make_out()
            assert adding(c, a, b, beta=3, out=out) is out
            assert_product(out, a, b, c, 1, 3)
        target = c.clone()
        assert getattr(target, ADDING[name] + "_")(a, b, alpha=2) is target
        assert_product(target, a, b, c, 2)
        assert target._version == 1
        assert_product(adding(torch.full_like(c, torch.nan), a, b, beta=0), a, b)
    assert len(launches) == 9


@each_product
@pytest.mark.parametrize("other", [torch.float32, torch.float64, torch.complex64, torch.int64])
def test_other_dtypes_are_untouched(name, other, launches):
    a, b, c = inputs(name, other)

    def results():
        adding = getattr(torch, ADDING[name])
        return [
            getattr(torch, name)(a.conj(), b),
            adding(c, a, b, beta=2, alpha=3),
            adding(c, a, b, out=c.clone()),
        ]

    before = results()
    with hw.enable():
        assert all(map(torch.equal, results(), before))
    assert not launches


def half(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "call",
    [
        lambda out: torch.mm(half(3, 4), half(5, 3), out=out),
        lambda out: torch.mm(half(1, 3, 4), half(4, 3), out=out),
        lambda out: torch.mm(half(3, 4), half(4, 3).half(), out=out),
        lambda out: torch.mm(half(3, 4).half(), half(4, 3).half(), out=out),
        lambda out: torch.bmm(half(1, 3, 4), half(2, 4, 3)),
        lambda out: torch.mv(half(3, 4), half(5)),
        lambda out: torch.addmm(half(2, 3), half(3, 4), half(4, 3), out=out),
        lambda out: torch.addmm(half(2, 3), half(3, 4), half(4, 3), beta=0),
        lambda out: torch.addmm(half(1, 3, 3), half(3, 4), half(4, 3)),
        lambda out: torch.addmm(half(3, 3).float(), half(3, 4), half(4, 3), out=out),
        lambda out: torch.addmm(out, half(3, 4), half(4, 3), alpha=1j),
        lambda out: torch.addmm(out, half(3, 4), half(4, 3), beta=1e300),
        lambda out: torch.addmv(half(3).half(), half(3, 4).half(), half(4).half(), alpha=1e5),
        lambda out: torch.addmv(half(3, 1), half(3, 4), half(4)),
        lambda out: out[:1].addmm_(half(3, 4), half(4, 3)),
        lambda out: out[0].addmm_(half(3, 4), half(4, 3)),
        lambda out: torch.addmm(half(3), half(3, 4), half(4, 3), out=out[:1].expand(3, 3)),
    ],
)
def test_errors_are_pytorchs_and_write_nothing(call, launches):
    out = half(3, 3)
    with pytest.raises(RuntimeError) as stock:
        call(out.clone())
    with hw.enable(), pytest.raises(RuntimeError, match=re.escape(str(stock.value))):
        call(out)
    assert torch.equal(out, half(3, 3))
    assert not launches


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.mm(x[:12], x[12:24], out=x[:12]),
        lambda x: torch.mm(x[:12], x[12:24], out=x[18:30]),
        lambda x: x[:12].addmm_(x[:12], x[12:24]),
        lambda x: x[24:].fill_(torch.nan).addmm_(x[:12], x[12:24], beta=1e-60),
        lambda x: torch.addmm(x[24:36].t(), x[:12], x[12:24], out=x[24:36]),
        lambda x: torch.addmm(x[24], x[:12], x[12:24], out=x[24:36]),
        lambda x: torch.addmm(x[:12], x[12:24].fill_(torch.nan), x[:12], alpha=0, out=x[24:36]),
    ],
)
def test_overlaps_and_vanishing_scales_are_left_to_pytorch(call, launches):
    def outcome():
        x = torch.arange(36 * 12).reshape(36, 12).remainder(5).bfloat16()
        try:
            call(x)
        except RuntimeError as error:
            return str(error)
        return x.view(torch.int16).tolist()

    stock = outcome()
    with hw.enable():
        assert outcome() == stock
    assert not launches


def test_a_strided_out_keeps_its_strides(dtype):
    a, b, c = inputs("mm", dtype)
    for order in "TS":
        out = laid_out(c, order)
        strides = out.stride()
        with hw.enable():
            torch.mm(a, b, out=out)
        assert out.stride() == strides
        assert_product(out, a, b)


def test_empty_products(dtype):
    bias = torch.randn(4).to(dtype)
    with hw.enable():
        assert torch.equal(
            torch.addmm(bias, bias.new_ones(3, 0), bias.new_ones(0, 4), beta=2), 2 * bias.expand(3, 4)
        )
        assert torch.mm(bias.new_ones(0, 3), bias.new_ones(3, 4)).shape == (0, 4)


@pytest.mark.parametrize("autocast", [False, True])
def test_an_unmodified_layer_and_its_backward(dtype, autocast, launches):
    stored = torch.float32 if autocast else dtype
    layer = torch.nn.Linear(40, 21, dtype=stored)
    x = torch.randn(19, 40, dtype=stored, requires_grad=True)
    upstream = torch.randn(19, 21).to(dtype)
    with hw.enable():
        with torch.autocast("cpu", dtype, enabled=autocast):
            output = layer(x)
        output.backward(upstream)
    assert len(launches) == 3
    weight = layer.weight.to(dtype)
    assert_product(output, x.to(dtype), weight.t(), layer.bias.to(dtype))
    assert_product(x.grad.to(dtype), upstream, weight)
    assert_product(layer.weight.grad.to(dtype), upstream.t(), x.to(dtype))


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: FlopCounterMode(display=False), lambda: torch.device("meta")]
)
def test_inside_pytorchs_modes(context, launches):
    a, b, _ = inputs("mm", torch.bfloat16)
    with hw.enable(), context():
        result = a @ b
    assert_product(result, a, b)
    assert len(launches) == 1


def test_compiled_code_is_served(launches):
    a, b, c = inputs("mm", torch.float16)
    with hw.enable():
        assert_product(torch.compile(torch.addmm, fullgraph=True)(c, a, b), a, b, c)
    assert len(launches) == 1


def test_dynamo_does_not_follow_an_eager_call_into_halfwise():
    def step(x, weight):
        for _ in range(2):
            x = x @ weight
            if x.sum() > 1e30:  # a break in a loop, so the whole frame runs eagerly
                break
        return torch.autograd.grad(x.sum() + fused.sum(), weight)

    def frames_compiled():
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        torch.compile(step, backend="eager")(half(23, 17), weight)
        return torch._dynamo.utils.counters["frames"]["total"]

    weight = half(17, 17).requires_grad_()
    for _ in range(2):  # in PyTorch 2.10 the first compilation of a process meets more frames
        fused = weight * 2
        stock = frames_compiled()
    fused = hw.mlp(half(5, 17), [weight, weight])
    assert hw.enable()(frames_compiled)() <= stock


def test_a_weight_changed_in_place_is_seen(dtype):
    a, b, _ = inputs("mm", dtype)
    with hw.enable():
        a @ b
        b.data.neg_()
        assert_product(a @ b, a, b)
