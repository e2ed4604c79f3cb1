"""What `enable()` corrects in autograd's graph: sums over many uses, and float16 arithmetic's derivatives."""

import threading

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

import halfwise as hw

USES = 2500  # past the integers that float16 holds
RIGHT = {torch.bfloat16: 2496, torch.float16: 2500}


def reused(weight, uses=USES):
    return torch.stack([weight * 1 for _ in range(uses)]).float().sum()


def by_backward(weight):
    reused(weight).backward()
    return weight.grad


def by_hook(weight):
    seen = []
    weight.register_hook(seen.append)
    reused(weight).backward()
    (grad,) = seen
    return grad


def in_the_middle(weight):
    return torch.autograd.grad(reused(middle := weight + 0), middle)[0]


def checkpointed(weight, use_reentrant):
    checkpoint(reused, weight, use_reentrant=use_reentrant).backward()
    return weight.grad


WAYS = {
    "backward": by_backward,
    "a tensor's hook": by_hook,
    "a tensor that is no leaf": in_the_middle,
    "recorded": lambda weight: torch.autograd.grad(reused(weight), weight, create_graph=True)[0],
    "batched": lambda weight: torch.autograd.grad(
        reused(weight), weight, torch.ones(2), is_grads_batched=True
    )[0],
    "torch.func": torch.func.grad(reused),
    "vmap": torch.vmap(torch.func.grad(reused)),
    "reentrant checkpoint": lambda weight: checkpointed(weight, True),
    "checkpoint": lambda weight: checkpointed(weight, False),
    "a leaf's edge": lambda weight: torch.autograd.grad(reused(weight), get_gradient_edge(weight))[0],
    "one node": lambda weight: torch.autograd.grad(torch.stack([weight] * USES).float().sum(), weight)[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_sum_over_many_uses_is_rounded_once(way, dtype):
    with hw.enable():
        assert WAYS[way](torch.ones(3, dtype=dtype, requires_grad=True)).unique().tolist() == [RIGHT[dtype]]


def test_the_hooks_last_one_pass(dtype):
    weight = torch.ones(3, dtype=dtype, requires_grad=True)
    loss = reused(weight)
    for _ in range(2):
        with hw.enable():
            assert torch.autograd.grad(loss, weight, retain_graph=True)[0][0] == RIGHT[dtype]
        assert torch.autograd.grad(loss, weight, retain_graph=True)[0][0] == 2 / torch.finfo(dtype).eps


def test_a_weight_that_autocast_has_cached():
    layer, x = torch.nn.Linear(1, 1), torch.ones(1, 1)
    with hw.enable():
        with torch.autocast("cpu"):
            loss = sum(layer(x).float() for _ in range(400))
        loss.backward()
    assert layer.weight.grad == layer.bias.grad == 400


def test_second_derivatives(dtype):
    weight = torch.full((3,), 2.0, dtype=dtype, requires_grad=True)
    with hw.enable():
        loss = torch.stack([weight**2 for _ in range(400)]).float().sum()
        (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), weight)
    assert (slope[0].item(), curvature[0].item()) == (1600, 800)


class _Gives(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gradient, x):
        ctx.gradient = gradient
        return x.sum()

    @staticmethod
    def backward(ctx, upstream):
        return None, ctx.gradient


@pytest.mark.parametrize("place", [0, 300, 600])
@pytest.mark.parametrize("kind", ["absent", "sparse", "infinite"])
def test_unusual_terms(kind, place):
    one = torch.ones(3, dtype=torch.bfloat16)
    term, added = {
        "absent": (None, 0),
        "sparse": (one.to_sparse() * 64, 64),
        "infinite": (one / 0, torch.inf),
    }[kind]
    terms, weight = [one] * 600, one.clone().requires_grad_()
    terms.insert(place, term)
    with hw.enable():
        torch.stack([_Gives.apply(each, weight) for each in terms]).sum().backward()
    assert weight.grad[0].item() == pytest.approx(600 + added, abs=8)
    assert one.tolist() == [1] * 3


def test_threads_that_share_a_graph():
    weight, found = torch.ones(3, dtype=torch.bfloat16, requires_grad=True), []
    loss = reused(weight)

    def run(scale):
        found.append(torch.autograd.grad(loss, weight, torch.tensor(scale), retain_graph=True)[0][0] / scale)

    # The second pass runs while the first one's hooks are in place.
    other = threading.Thread(target=run, args=(4.0,))
    loss.register_hook(lambda grad: None if grad == 4 else (other.start(), other.join())[0])
    with hw.enable():
        run(1.0)
    assert found == [2496, 2496]


# Each has a derivative by `x` that fits float16, and a step on the way that does not.
ARITHMETIC = {
    "div": lambda x: torch.ones_like(x) / x,
    "addcdiv": lambda x: x.addcdiv(torch.ones_like(x), x),
    "remainder": lambda x: torch.full_like(x, 100) % x,
    "rsqrt": lambda x: (x / 8).rsqrt(),
    "pow": lambda x: x**-1.5,
}


def _slopes(function, x, order=1):
    x = x.clone().requires_grad_()
    y = function(x)
    for _ in range(order):
        (y,) = torch.autograd.grad(y, x, torch.full_like(y, 2**-12), create_graph=order > 1)
    return y


@pytest.mark.parametrize("wrap", ["plain", "checkpoint"])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_does_not_overflow_in_backward(name, wrap):
    x, plain = torch.tensor([1.0, 1.25, 1.5]).half() / 1024, ARITHMETIC[name]
    function = plain if wrap == "plain" else lambda x: checkpoint(plain, x, use_reentrant=False)
    assert not _slopes(function, x).isfinite().all()
    with hw.enable():
        torch.testing.assert_close(_slopes(function, x), _slopes(plain, x.double()).half(), rtol=2e-3, atol=0)


@pytest.mark.parametrize("function", [ARITHMETIC["div"], lambda x: torch.addmm(x, x, x, alpha=512)])
def test_widened_derivatives_are_differentiable(function):
    x = torch.tensor([[0.01, 0.02], [0.03, 0.04]]).half()
    with hw.enable():
        torch.testing.assert_close(
            _slopes(function, x, 2), _slopes(function, x.double(), 2).half(), rtol=2e-3, atol=0
        )


IN_PLACE = {
    "div": lambda x, view: view.fill_(1).div_(x),
    "addcdiv": lambda x, view: view.addcdiv_(torch.ones_like(x), x),
    "remainder": lambda x, view: view.fill_(100).remainder_(x),
    "rsqrt": lambda x, view: view.copy_(x / 8).rsqrt_(),
    "pow": lambda x, view: view.copy_(x).pow_(-1.5),
}


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("name", IN_PLACE)
def test_nor_does_arithmetic_in_place_on_a_view(name, backend, fresh_compiler):
    def plain(x):
        return IN_PLACE[name](x, x.new_zeros(5)[1:4]).clone()

    x = torch.tensor([1.0, 1.25, 1.5]).half() / 1024
    assert not _slopes(plain, x).isfinite().all()
    with hw.enable():
        found = _slopes(torch.compile(plain, backend=backend) if backend else plain, x)
    torch.testing.assert_close(found, _slopes(plain, x.double()).half(), rtol=2e-3, atol=0)


def test_a_custom_function_on_a_view_sees_float16_and_its_own_edits():
    class Edits(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, upstream):
            doubled = upstream * 2
            doubled.numpy().view("uint16")[0] = 0x4500  # 5, out of PyTorch's sight
            return doubled * 3

    x = torch.ones(3, dtype=torch.float16, requires_grad=True)
    with hw.enable():
        Edits.apply(x.clone()[:2]).sum().backward()
    assert x.grad.tolist() == [15, 6, 0]


def test_a_recorded_product_is_scaled_before_it_is_rounded():
    x, other = torch.ones(1, 2).half().requires_grad_(), torch.full((2, 2), 60000.0).half()
    with hw.enable():
        y = torch.addmm(x.detach(), x, other, alpha=0.25)
        assert torch.autograd.grad(y.sum(), x, create_graph=True)[0].tolist() == [[30000] * 2]


@pytest.mark.parametrize(
    ("kind", "uses", "is_compiled"),
    [(torch.bfloat16, 300, False), (torch.bfloat16, 3, True), (torch.float32, 12, True)],
)
def test_compiled_autograd_takes_the_passes_that_need_no_correction(kind, uses, is_compiled, fresh_compiler):
    if kind is torch.float32 and torch.__version__ < "2.13":
        pytest.skip("this PyTorch does not safely tell a node's dtype")
    weight, graphs = torch.ones(3, dtype=kind, requires_grad=True), []
    with hw.enable(), torch._dynamo.compiled_autograd._enable(lambda graph: graphs.append(graph) or graph):
        reused(weight, uses).double().backward()
        assert (weight.grad[0].item(), bool(graphs)) == (uses, is_compiled)


def test_the_checker_finds_a_sum_that_overflows_on_its_way():
    def function(weight):
        return torch.stack([weight * scale for scale in (-40000, 40000, 40000)]).float().sum()

    with hw.enable():
        report = hw.check(function, torch.full((3,), 0.5, requires_grad=True), modes="float16")
    assert [(each.kind, each.phase) for each in report.errors] == [("overflow", "backward")]


def test_a_nodes_own_hook_and_an_error_leave_no_mode():
    x = torch.ones(3, dtype=torch.float16, requires_grad=True)
    with hw.enable():
        y = x / x.clone()
        y.grad_fn.register_hook(lambda gradients, upstream: (gradients[0] * 3, gradients[1]))
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2] * 3
        y = x / (divisor := x.clone())
        divisor += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        assert (x * x).dtype is torch.float16


@pytest.mark.parametrize("backend", ["aot_eager", "halfwise"])
def test_compiled_graphs_have_both_corrections(backend, fresh_compiler):
    def function(weight, x):
        return reused(weight, 300) + (torch.ones_like(x) / x).float().sum() / 4096

    weight, x = torch.ones(3).bfloat16().requires_grad_(), torch.full((3,), 2.0**-10).half().requires_grad_()
    with hw.enable():
        torch.compile(function, backend=backend)(weight, x).backward()
    assert (weight.grad[0].item(), x.grad[0].item()) == (300, -256)


@pytest.mark.filterwarnings("ignore")
def test_a_nested_tensor_with_many_uses(dtype):
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], dtype=dtype, requires_grad=True)
    with hw.enable():
        sum(x.to_padded_tensor(0).sum() for _ in range(9)).backward()
    assert x.grad[1].tolist() == [[9] * 3]
