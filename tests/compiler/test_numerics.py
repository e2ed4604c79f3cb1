"""Where a compiled graph rounds, and where it must not."""

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from tests.compiler.harness import compiled, doubled, error
from tests.fresh import run_python


def test_a_chain_stays_in_float32(dtype):
    x = torch.rand(100).to(dtype)
    assert torch.equal(compiled(lambda x: (x * 1024 + 2048) / 1024 - 2)(x + 1), x + 1)


def test_a_cast_that_is_asked_for_rounds(dtype):
    x = torch.randn(100)
    assert torch.equal(compiled(lambda x: x.to(dtype).float() - x)(x), x.to(dtype).float() - x)


def test_a_jump_sees_the_rounded_value(dtype):
    def function(x):
        y = x * 1.37
        return y == y.amax(1, keepdim=True), y.floor(), y.long(), y > 100.1, (y * 1000).isinf(), y >= x

    x = (100 * torch.randn(50, 70)).to(dtype)
    torch.testing.assert_close(compiled(function)(x)[:4], function(x)[:4], rtol=0, atol=0)
    assert torch.equal(compiled(lambda x: (x * 1000).isinf())(x), (x * 1000).isinf())


def test_the_derivative_of_a_maximum_finds_it(dtype):
    def function(x, y):
        product = x * y
        return (product * 1.1 + x).amax(1).sum() + (product @ product.t()).sum() * 0

    x, y = (torch.rand(40, 30).to(dtype).requires_grad_() for _ in range(2))
    compiled(function)(x, y).backward()
    assert x.grad.isfinite().all()
    assert (x.grad != 0).any(1).all()


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)], ids=str)
def test_a_long_sum_is_rounded_once(dims):
    x = torch.rand((3, 1_000_003) if dims == (1,) else (1_000_000, 3))
    torch.testing.assert_close(
        compiled(lambda x: x.sum(dims))(x), x.double().sum(dims).float(), rtol=2**-23, atol=0
    )


@pytest.mark.parametrize(
    "lookup",
    [lambda table, i: F.embedding(i, table), lambda table, i: table[i], lambda t, i: t.index_select(0, i)],
)
def test_the_sums_of_enable_hold_without_it(lookup):
    table = torch.zeros(3, 8, dtype=torch.bfloat16, requires_grad=True)
    compiled(lookup)(table, torch.ones(2000, dtype=torch.long)).sum().backward()
    assert table.grad[1].tolist() == [2000] * 8
    assert not hw.is_enabled()


def test_so_do_its_special_functions(dtype):
    x = torch.linspace(0.1, 5, 50).to(dtype).requires_grad_()
    found = compiled(lambda x: torch.special.i1(x))(x)
    with hw.enable():
        wanted = torch.special.i1(x)
        assert torch.equal(found, wanted)
        assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (found, wanted)))


NORMS = {
    "layer": lambda x, weight, bias: F.layer_norm(x.movedim(1, -1), [8], weight, bias).movedim(-1, 1),
    "group": lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
    "batch": lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_keeps_its_statistics_wide_for_backward(name, dtype):
    inputs = [each.to(dtype).requires_grad_() for each in (torch.randn(64, 8, 50) + 9, *torch.randn(2, 8))]
    upstream, wide = torch.rand(64, 8, 50).to(dtype), doubled(inputs)
    found = torch.autograd.grad(compiled(NORMS[name])(*inputs), inputs, upstream)
    for ours, exact in zip(
        found, torch.autograd.grad(NORMS[name](*wide), wide, upstream.double()), strict=True
    ):
        assert error(ours, exact) < torch.finfo(dtype).eps / 2


def test_threads_change_no_bit(set_threads, dtype):
    def function(x, weight):
        hidden = F.silu(F.layer_norm(x, [96]) @ weight).view(3, -1, 4, 24).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(hidden, hidden[:, :2], hidden[:, 2:], enable_gqa=True)
        return mixed.softmax(0), mixed.float().sum() / 1024, mixed.float().mean((0, 2))

    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((3, 300, 96), (96, 96))]
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        outputs = compiled(function)(*inputs)
        results.append((*outputs, *torch.autograd.grad(outputs, inputs, [x / 1024 for x in outputs])))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_the_first_graph_of_a_process_is_served_too():
    """Dynamo traces it before the back end has installed the hooks."""
    run_python("""
        import torch, torch.nn.functional as F

        torch.manual_seed(0)
        x, weight = (torch.randn(3000, 8) + 9).bfloat16(), torch.ones(8).bfloat16().requires_grad_()
        wide = weight.double()
        ours = torch.compile(lambda x, weight: F.layer_norm(x, [8], weight), backend="halfwise")(x, weight)
        [found] = torch.autograd.grad(ours.sum(), weight)
        [exact] = torch.autograd.grad(F.layer_norm(x.double(), [8], wide).sum(), wide)
        assert (found - exact).norm() < torch.finfo(torch.bfloat16).eps / 2 * exact.norm()
    """)
