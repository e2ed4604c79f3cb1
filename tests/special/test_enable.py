"""PyTorch's own special functions under `enable()`."""

import mpmath as mp
import pytest
import torch

import halfwise as hw
from tests.fresh import run_python
from tests.gradients import gradient
from tests.oracle import assert_same_bits
from tests.special.names import BINARY, UNARY
from tests.special.rounding import is_correctly_rounded, ulps_from
from tests.tensors import every_value


@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_use_the_tables(name, dtype):
    theirs, ours = getattr(torch.special, name), getattr(hw.special, name)
    x = every_value(dtype)[::7]
    upstream = torch.randn_like(x)
    with hw.enable():
        assert_same_bits(theirs(x), ours(x))
        assert_same_bits(theirs(x, out=x.new_empty(0)), ours(x))
        assert_same_bits(gradient(theirs, x, upstream), gradient(ours, x, upstream))
        with torch.inference_mode():
            assert_same_bits(theirs(x.clone()), ours(x))


@hw.enable()
def test_every_spelling_of_i0(dtype):
    x, upstream = every_value(dtype), torch.randn(1 << 16).to(dtype)
    for spelling in (torch.i0, torch.Tensor.i0, lambda x: x.clone().i0_()):
        assert_same_bits(spelling(x), hw.special.i0(x))
        # Autograd adds a zero for the overwritten tensor, which turns −0 into +0.
        assert_same_bits(gradient(spelling, x, upstream) + 0, gradient(hw.special.i0, x, upstream) + 0)
        assert_same_bits(torch.func.jvp(spelling, (x,), (upstream,))[1], gradient(hw.special.i0, x, upstream))
        with torch.inference_mode():
            assert_same_bits(spelling(x.clone()), hw.special.i0(x))
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        x.clone().requires_grad_().i0_()


@hw.enable()
def test_in_place_on_a_dual_tensor(dtype):
    x, tangent = torch.randn(2, 9).to(dtype)
    with torch.autograd.forward_ad.dual_level():
        y = torch.autograd.forward_ad.make_dual(x.clone(), tangent.clone()).i0_()
        assert_same_bits(
            torch.autograd.forward_ad.unpack_dual(y).tangent, gradient(hw.special.i0, x, tangent)
        )


@hw.enable()
def test_transforms_and_compilation(dtype):
    x = torch.tensor([0.5, 100, 1000], dtype=dtype)
    ones = torch.ones_like(x)
    expected = gradient(hw.special.i0e, x, ones)
    assert_same_bits(torch.vmap(torch.func.grad(torch.special.i0e))(x), expected)
    compiled = torch.compile(lambda x: torch.special.i0e(x), fullgraph=True, backend="aot_eager")
    assert_same_bits(gradient(compiled, x, ones), expected)
    second = [torch.func.hessian(lambda x, f=f: f(x).sum())(x) for f in (torch.special.i1e, hw.special.i1e)]
    assert_same_bits(*second)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
@hw.enable()
def test_calls_that_are_handed_back_or_widened_still_compile(kind):
    def model(x):
        fixed = x.detach()
        terms = torch.special.zeta(2.5, x), torch.special.zeta(fixed, x), torch.special.zeta(fixed, 2.0)
        return torch.stack([*terms, torch.special.legendre_polynomial_p(x, 2), torch.i0(x), x.clone().i0_()])

    x, upstream = (torch.rand(4) + 1.5).to(kind), torch.randn(6, 4).to(kind)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x), model(x))
    assert_same_bits(gradient(compiled, x, upstream), gradient(model, x, upstream))


@hw.enable()
def test_inductor_uses_the_table_for_out():
    x = torch.tensor([0.5, 91], dtype=torch.bfloat16)
    out = torch.empty_like(x)
    torch.compile(lambda x, out: torch.i0(x, out=out), fullgraph=True)(x, out)
    assert_same_bits(out, hw.special.i0(x))


@hw.enable()
def test_out_refuses_derivatives_as_pytorch_does(dtype):
    x, out = torch.ones(2, dtype=dtype, requires_grad=True), torch.empty(2, dtype=dtype)
    with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
        torch.i0(x, out=out)
    with torch.no_grad():
        assert_same_bits(torch.i0(x, out=out), hw.special.i0(x))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="out= function"):
        torch.i0(torch.autograd.forward_ad.make_dual(x.detach(), out.clone()), out=out)


@pytest.mark.parametrize("name", BINARY[1:])
def test_polynomials_are_widened(name, dtype):
    function = getattr(torch.special, name)
    x, degrees = torch.rand(6, 1).to(dtype), torch.arange(5)
    for arguments in ((x, degrees), (x, degrees.to(dtype)), (x, 3), (0.3, degrees.to(dtype))):
        exact = function(*(a.double() if isinstance(a, torch.Tensor) else a for a in arguments))
        with hw.enable():
            result = function(*arguments)
            assert_same_bits(function(*arguments, out=x.new_empty(0)), result)
        assert (result.dtype, result.shape) == (dtype, exact.shape)
        for got, value in zip(result.flatten().tolist(), exact.flatten().tolist(), strict=True):
            assert is_correctly_rounded(got, mp.mpf(value), dtype)


@hw.enable()
def test_a_degree_is_not_rounded_to_half():
    assert torch.special.chebyshev_polynomial_t(torch.tensor([-1.0], dtype=torch.bfloat16), 257).item() == -1


@hw.enable()
def test_zeta_and_its_gradient(dtype):
    x = (torch.rand(10) * 3 + 1.1).to(dtype)
    q = (torch.rand(10) * 20 + 0.5).to(dtype).requires_grad_()
    for exponent, exponents in ((x, x.tolist()), (2.3, [2.3] * 10)):
        y = torch.special.zeta(exponent, q)
        assert_same_bits(y.detach(), torch.special.zeta(exponent, q.detach()))
        (grad,) = torch.autograd.grad(y.sum(), q)
        for s, at, value, slope in zip(exponents, q.tolist(), y.tolist(), grad.tolist(), strict=True):
            assert is_correctly_rounded(value, mp.zeta(s, at), dtype)
            assert ulps_from(slope, -s * mp.zeta(s + 1, at), dtype) <= 1


# In a process of its own, since only there can PyTorch be seen before the first enable().
UNCHANGED = """
import itertools, torch, halfwise as hw
from tests.special.names import BINARY, UNARY

def outcome(function, *arguments):
    try:
        y = function(*arguments)
        leaves = [a for a in arguments if isinstance(a, torch.Tensor) and a.requires_grad]
        grads = torch.autograd.grad(y.sum(), leaves) if y.requires_grad else ()
        return repr([y.dtype, type(y.grad_fn), *(t.tolist() for t in (y, *grads) if not t.is_meta)])
    except RuntimeError as error:
        return repr(error)

def outcomes(dtypes, device="cpu"):
    numbers, modes = (3, 300, -7, 0.1, 2**40 + 1, True), ("trunc", "floor", None)
    for dtype, values, number, mode in itertools.product(dtypes, (77, [1, 77, 200]), numbers, modes):
        x = torch.tensor(values, device=device).to(dtype)
        for call in ((x, number), (number, x)):
            yield outcome(lambda *a: torch.div(*a, rounding_mode=mode), *call)
        yield outcome(lambda x: x.div_(number, rounding_mode=mode), x)
    for dtype, name in itertools.product(dtypes, [*UNARY, *BINARY]):
        function, x = getattr(torch.special, name), torch.tensor([0.3, 2.7, 90], device=device).to(dtype)
        leaf = x.clone().requires_grad_(dtype.is_floating_point)
        if name in UNARY:
            calls = [(leaf,)]
            yield outcome(lambda x: x.clone().i0_(), leaf)
        else:
            calls = [(x, leaf), (leaf, 2), (x, 1.3), (1.7, leaf), (x[1], 300), (x, True), (x, 1j)]
            calls += [(2**63, x)]
        for call in calls:
            yield outcome(function, *call)
            yield outcome(lambda *a: function(*a, out=torch.empty(0, device=device)), *call)

others, halves = [torch.float32, torch.float64, torch.uint8, torch.complex64], [torch.float16, torch.bfloat16]
def unserved():
    return [*outcomes(others), *outcomes([torch.float16], "meta")]
stock, stock_half = unserved(), list(outcomes(halves))
with hw.enable():
    assert list(outcomes(halves)) != stock_half
    pairs = list(zip(unserved(), stock))
pairs += zip([*unserved(), *outcomes(halves)], stock + stock_half)
assert not (changed := [pair for pair in pairs if pair[0] != pair[1]]), changed[:3]
"""


def test_other_dtypes_and_disabled_calls_are_pytorchs_to_the_bit_and_the_error():
    run_python(UNCHANGED)


@hw.enable()
def test_an_exported_program_needs_no_halfwise():
    class Bessel(torch.nn.Module):
        def forward(self, x):
            return torch.i0(x)

    program = torch.export.export(Bessel(), (torch.ones(4).bfloat16(),)).run_decompositions()
    called = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert called == [torch.ops.aten.i0.default]


@hw.enable()
def test_compiled_backward_with_an_expanded_gradient_and_a_transposed_input(fresh_compiler):
    def summed(x):
        return torch.special.i0e(x).sum(1)

    x, upstream = torch.randn(5, 3).bfloat16().t(), torch.randn(3).bfloat16()
    assert_same_bits(gradient(torch.compile(summed), x, upstream), gradient(summed, x, upstream))


def test_a_sparse_gradient_stays_sparse():
    def look_up(table):
        return torch.nn.functional.embedding(torch.tensor([1, 3]), torch.i0(table), sparse=True)

    table, upstream = torch.randn(5, 3).bfloat16(), torch.ones(2, 3).bfloat16()
    stock, ours = gradient(look_up, table, upstream), hw.enable()(gradient)(look_up, table, upstream)
    assert ours.layout == stock.layout
    exact = gradient(look_up, table.double(), upstream.double())
    assert_same_bits(ours.to_dense(), exact.to_dense().bfloat16())
