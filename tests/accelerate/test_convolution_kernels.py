"""The convolution kernels, for each instruction set. Integer operands must give exact, once-rounded sums."""

import random

import pytest
import torch

from halfwise._backends.cpu import convolution
from halfwise._backends.cpu.convolution import passes, route
from halfwise._backends.cpu.convolution.shapes import Settings, dense, describe
from halfwise._backends.cpu.jit import Kernel
from tests.accelerate.convolutions import Layer, assert_bounded, assert_exact, in_float64
from tests.guarded import guard_scratch, guarded
from tests.oracle import assert_equal

pytestmark = pytest.mark.usefixtures("own_kernels")

# Each is large enough for several blocks or tasks of the kernel that it goes to.
LARGE = [
    Layer((2, 45, 19, 19), (140, 45, 3, 3), padding=1),
    Layer((1, 17, 70), (530, 17, 3), stride=2),
    Layer((3, 400, 9, 9), (20, 400, 1, 1)),
    Layer((2, 16, 21, 21), (18, 16, 1, 1), stride=2),
    Layer((2, 3, 64, 48), (20, 3, 16, 16), stride=16),
    Layer((1, 2, 900), (3, 2, 500), stride=7, padding=30),
    Layer((2, 40, 3, 3), (9, 40, 3, 3)),
    Layer((2, 70, 30, 37), (70, 1, 3, 3), padding=1, groups=70),
    Layer((2, 9, 41, 41), (9, 1, 7, 5), stride=2, padding=3, groups=9),
    Layer((1, 9, 5, 34, 35), (9, 1, 3, 3, 3), padding=1, groups=9),
    Layer((2, 9, 20, 20), (9, 1, 3, 3), padding=12, dilation=12, groups=9),
    Layer((1, 3, 150, 150), (12, 3, 7, 7), stride=2, padding=3),
    Layer((2, 24, 70, 66), (3, 24, 3, 2), padding=[2, 1], dilation=[2, 1]),
    Layer((9, 400, 6), (400, 1, 900), stride=256, transposed=True),
    Layer((3, 20, 1, 1), (20, 150, 4, 4), transposed=True),
    Layer((2, 32, 9, 9), (32, 17, 3, 2), stride=3, dilation=2, transposed=True, output_padding=2, groups=2),
]
HUGE = [
    Layer((256, 4096, 128, 128), (4096, 4096, 3, 3)),
    Layer((8, 3, 8192, 8192), (64, 3, 7, 7), stride=2),
    Layer((8, 1, 512, 512, 512), (32, 1, 5, 5, 5)),
    Layer((8, 1024, 256, 256, 256), (1024, 1, 7, 7, 7), groups=1024),
    Layer((8, 1024, 4096, 4096), (1024, 1, 31, 31), groups=1024),
    Layer((4096, 4096, 1, 1), (4096, 1, 3, 3), padding=1, groups=4096),
    Layer((8, 64, 1 << 24), (64, 1, 1 << 20), groups=64),
]


def ours(layer, x, weight, bias, grad):
    gradients = convolution.backward(grad, x, weight, None, *layer.settings, [True] * 3)
    return convolution.forward(x, weight, bias, *layer.settings), *gradients


def random_layer(rng):
    rank, groups, transposed = rng.randint(1, 3), rng.choice([1, 1, 1, 2, 3, 9, 35]), rng.random() < 0.35
    reads, writes = (1, 1) if groups > 3 else (rng.choice([1, 2, 3, 8, 17, 33]), rng.choice([1, 2, 7, 9, 20]))
    taps, stride, padding, dilation = (
        rng.choices(values, k=rank)
        for values in ([1, 1, 2, 3, 4], [1, 1, 2, 3], [0, 0, 1, 3], [1, 1, 1, 2, 3])
    )
    sizes = []
    for count, step, pad, gap in zip(taps, stride, padding, dilation, strict=True):
        excess = (count - 1) * gap - 2 * pad
        least = 1 + max(-(excess // step) if transposed else excess, 0)
        sizes.append(least + rng.randrange((80, 12, 3)[rank - 1]))
    extra = [rng.randrange(step) if transposed else 0 for step in stride]
    channels = (reads * groups, writes) if transposed else (writes * groups, reads)
    shape = (rng.randint(1, 3), reads * groups, *sizes)
    return Layer(shape, (*channels, *taps), stride, padding, dilation, transposed, extra, groups)


@pytest.fixture
def guarded_scratch(monkeypatch):
    guard_scratch(monkeypatch, "end")


@pytest.fixture(params=["start", "end"])
def guard(request, monkeypatch):
    """Results are guarded too, and start as NaN, so that an element that is not written shows."""

    def result(shape, strides, dtype):
        return guarded(torch.empty_strided(shape, strides, dtype=dtype).fill_(torch.nan), request.param)

    monkeypatch.setattr(convolution.launch, "empty_on_cpu", result)
    return lambda tensors: [
        tensor if tensor is None else guarded(tensor, request.param) for tensor in tensors
    ]


@pytest.fixture
def row_dtype(isa):
    """Only widening and rounding depend on the dtype, so each row compiles one."""
    return torch.bfloat16 if isa.name in ("avx2", "neon") else torch.float16


@pytest.fixture
def without_gemm(monkeypatch):
    """Its many variants are slow to compile, and have their own tests for each instruction set."""
    monkeypatch.setattr(route, "plan_product", lambda *arguments: None)
    monkeypatch.setattr(convolution.launch, "_plans", {})


def test_random_layers(row_dtype, guard, guarded_scratch, without_gemm, request):
    rng = random.Random(request.node.name)
    for _ in range(100):
        layer = random_layer(rng)
        tensors = layer.tensors(row_dtype, rng.choices("NNLLRS", k=3), integers=True)
        if rng.random() < 0.3:
            tensors[2] = None
        assert_exact(ours(layer, *guard(tensors)), layer, *tensors)


@pytest.mark.parametrize("layouts", ["NNN", "LLL"])
def test_large_layers(row_dtype, layouts, guarded_scratch, without_gemm):
    for layer in LARGE:
        tensors = layer.tensors(row_dtype, layouts, integers=True)
        assert_exact(ours(layer, *(guarded(tensor, "end") for tensor in tensors)), layer, *tensors)


@pytest.mark.parametrize(
    ("layer", "layouts"),
    [
        (Layer((2, 40, 5, 5), (24, 40, 1, 1)), "LLL"),
        (Layer((2, 40, 1, 1), (24, 40, 1, 1)), "NNN"),
        (Layer((2, 40, 3, 3), (24, 40, 3, 3)), "NNN"),
        (Layer((2, 40, 3, 3), (24, 40, 3, 3)), "LLL"),
    ],
)
def test_matrices_go_to_the_product_kernels(layer, layouts, guard, monkeypatch):
    plans, plan_product = [], route.plan_product
    monkeypatch.setattr(route, "plan_product", lambda *given: plans.append(plan_product(*given)) or plans[-1])
    monkeypatch.setattr(convolution.launch, "_plans", {})
    tensors = layer.tensors(torch.float16, layouts, integers=True)
    assert_exact(ours(layer, *guard(tensors)), layer, *tensors)
    assert plans[-1] is not None


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("layouts", ["NNN", "LLL"])
def test_gradients_are_summed_over_the_whole_batch(dtype, groups, layouts):
    """Each term is 1. A sum kept in half would stall at 256 or 2,048."""
    layer = Layer((1500, 8, 4, 4), (8, 8 // groups, 2, 2), groups=groups)
    _, _, weight, bias = ours(layer, *(tensor.fill_(1) for tensor in layer.tensors(dtype, layouts)))
    expected = torch.tensor(1500 * 9).to(dtype)
    assert (weight == expected).all()
    assert (bias == expected).all()


def test_expanded_tensors(dtype):
    """As the gradient of a plain sum is."""
    for layer in LARGE[0], LARGE[2], LARGE[7], LARGE[11]:
        tensors = [t.as_strided(t.shape, [0] * t.dim()) for t in layer.tensors(dtype)]
        assert_bounded(ours(layer, *tensors), layer, *tensors)


@pytest.mark.parametrize("layouts", ["NNN", "LLL"])
def test_threads_change_no_bit(layouts, set_threads):
    for layer in LARGE:
        tensors = layer.tensors(torch.float16, layouts)
        set_threads(1)
        alone = ours(layer, *tensors)
        set_threads(3)
        assert all(map(torch.equal, ours(layer, *tensors), alone)), layer


@pytest.mark.parametrize("groups", [1, 9])
@pytest.mark.parametrize("layouts", ["NNN", "LLL"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_reaches_only_its_own_sums(dtype, groups, layouts, value):
    layer = Layer((2, 9, 6, 7), (9, 9 // groups, 3, 3), groups=groups)
    for poisoned in (0, 3):
        tensors = layer.tensors(dtype, layouts, integers=True)
        tensors[poisoned][1, 4, 1, -1] = value
        for result, exact in zip(ours(layer, *tensors), in_float64(layer, *tensors), strict=True):
            assert_equal(result, exact.to(dtype), equal_nan=True)


def test_scratch_is_bounded_whatever_the_shape(isa, monkeypatch):
    """Planned, but neither compiled nor run."""
    schedules = []
    monkeypatch.setattr(Kernel, "bind", lambda kernel, schedule, *rest: schedules.append(schedule))
    target = route.Target(torch.float16, isa, 1)
    for layer in HUGE:
        out, settings = describe(layer.input, layer.weight, Settings(*layer.settings))
        for channels_last in (False, True):
            image, weight, features = (
                dense(shape, channels_last) for shape in (layer.input, layer.weight, out)
            )
            passes.correlate(image, weight, features, settings, target)
            passes.spread(features, weight, image, settings, target)
            passes.weight_gradient(image, features, weight, settings, target)
            passes.bias_gradient(features, target)
    assert len(schedules) >= 8 * len(HUGE)
    assert max(4 * sum(schedule.scratch.values()) for schedule in schedules) < 6 << 20


def test_the_judges_reject_a_second_rounding():
    layer = LARGE[0]
    for judge, integers in ((assert_bounded, False), (assert_exact, True)):
        x, weight, bias, grad = layer.tensors(torch.bfloat16, integers=integers)
        y, *gradients = ours(layer, x, weight, None, grad)
        with pytest.raises(AssertionError):
            judge((y + bias[:, None, None], *gradients), layer, x, weight, bias, grad)
