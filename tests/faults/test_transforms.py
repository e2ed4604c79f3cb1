"""Every call under `vmap`, forward mode and `__torch_function__`: no derivative is lost or gained."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

import halfwise as hw
from halfwise._ops import define
from tests.faults.calls import CALLS, DISTINCT, HALF, OPERATORS, SERVED, assert_right, exact, run

pytestmark = [pytest.mark.usefixtures("own_kernels"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _no_earlier_trace(monkeypatch):
    monkeypatch.setattr(define, "_has_traced_forward_mode", False)


def with_one_free(name, position):
    return lambda *tensors: lambda x: CALLS[name].function(*tensors[:position], x, *tensors[position + 1 :])


def float_positions(name):
    return [i for i, x in enumerate(CALLS[name].arguments) if isinstance(x, tuple)]


# Dropout draws other numbers for a batch, and PyTorch cannot map over the others.
NOT_MAPPED = ("torch.attention dropout", "torch.lstm", "torch.gru", "torch.layer_norm_backward")


@pytest.mark.parametrize("name", [name for name in [*DISTINCT, *SERVED] if name not in NOT_MAPPED])
def test_vmap_over_each_argument(name):
    for position in float_positions(name):
        tensors, other = CALLS[name].tensors(HALF), CALLS[name].tensors(HALF)[position]
        bind = with_one_free(name, position)

        def mapped(*tensors, bind=bind, position=position):
            return torch.vmap(bind(*tensors[:-1]), -1)(torch.stack([tensors[position], tensors[-1]], -1))

        first = exact(name, tensors)
        second = exact(name, [*tensors[:position], other, *tensors[position + 1 :]])
        assert_right(run(name, [*tensors, other], mapped), map(torch.stack, zip(first, second, strict=True)))


def by_func(function, x, tangent):
    return torch.func.jvp(function, (x,), (tangent,))[1]


def by_dual(function, x, tangent):
    with forward_ad.dual_level():
        outputs = tree_leaves(function(forward_ad.make_dual(x, tangent)))
        return [torch.zeros_like(y) if dy is None else dy for y, dy in map(forward_ad.unpack_dual, outputs)]


@pytest.mark.parametrize("name", [*DISTINCT, *SERVED])
@pytest.mark.parametrize("differentiate", [by_func, by_dual])
def test_forward_mode_by_each_argument_agrees_with_differences(differentiate, name):
    for position in float_positions(name):
        tensors, tangent = CALLS[name].tensors(HALF), CALLS[name].tensors(HALF)[position]
        bind = with_one_free(name, position)

        def derivative(*tensors, bind=bind, position=position):
            return differentiate(bind(*tensors[:-1]), tensors[position], tensors[-1])

        def shifted(step, tensors=tensors, tangent=tangent, position=position):
            moved = tensors[position].double() + step * tangent.double()
            return exact(name, [*tensors[:position], moved, *tensors[position + 1 :]])

        try:
            results = run(name, [*tensors, tangent], derivative)
        except RuntimeError:
            assert name in SERVED
            with pytest.raises(RuntimeError):  # PyTorch has no such derivative either
                derivative(*tensors, tangent)
            continue
        if name == "torch.layer_norm_backward":  # PyTorch's formula, which cancels in half
            assert_right(results, [x.double() for x in tree_leaves(derivative(*tensors, tangent))])
        else:
            assert_right(
                results, [(a - b) / 2e-5 for a, b in zip(shifted(1e-5), shifted(-1e-5), strict=True)]
            )


@pytest.mark.parametrize("name", ["matmul", "mlp", "regroup", "special.i0", "torch.i0"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("differentiate", [by_func, by_dual])
def test_forward_mode_inside_compiled_code(differentiate, backend, name):
    tensors = CALLS[name].tensors(HALF)

    def derivative(*tensors):
        return differentiate(with_one_free(name, 0)(*tensors), tensors[0], tensors[0] * 2)

    torch.compiler.reset()
    found = run(name, tensors, torch.compile(derivative, backend=backend, fullgraph=True))
    assert_right(found, exact(name, tensors, derivative))


@pytest.mark.parametrize("name", [*OPERATORS, "torch.i0", "torch.lstm", "torch.attention dropout"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_forward_mode_that_python_does_not_know_of(requires_grad, name):
    """As in an exported graph, which calls operators in a dual level that it has opened in C++."""
    x, *others = CALLS[name].tensors(HALF)

    def in_graph(x):
        level = torch._C._enter_dual_level()
        try:
            outputs = tree_leaves(CALLS[name].function(torch._make_dual(x, x * 2, level), *others))
            return [torch._unpack_dual(y, level).tangent for y in outputs]
        finally:
            torch._C._exit_dual_level(level=level)

    expected = run(name, [x], lambda x: by_dual(with_one_free(name, 0)(x, *others), x, x * 2))
    assert_right(run(name, [x.requires_grad_(requires_grad)], in_graph), [y.double() for y in expected])


@pytest.mark.parametrize("differentiate", [by_func, by_dual])
def test_a_windows_beta_has_no_silent_zero_for_a_derivative(differentiate):
    with pytest.raises(TypeError, match="no derivative by beta"):
        differentiate(lambda beta: hw.special.kaiser_window(5, beta=beta), torch.tensor(2.0), torch.ones(()))


@pytest.mark.parametrize("name", ["matmul", "mlp", "regroup", "special.i0"])
def test_forward_mode_around_a_function_that_a_graph_calls_whole(name):
    tensors = CALLS[name].tensors(HALF)
    whole = torch.compiler.allow_in_graph(lambda *tensors: tree_leaves(CALLS[name].function(*tensors))[0])

    def derivative(x, *others):
        return by_dual(lambda x: whole(x, *others), x, x * 2)

    torch.compiler.reset()
    found = run(name, tensors, torch.compile(derivative, backend="eager", fullgraph=True))
    assert_right(found, exact(name, tensors, derivative))


@pytest.mark.parametrize("name", [*DISTINCT, "torch.i0", "torch.mm", "torch.gelu"])
def test_no_grad_holds_for_an_outer_transform(name):
    x, *others = CALLS[name].tensors(HALF)

    def constant(x):
        with torch.no_grad():
            output = tree_leaves(CALLS[name].function(x, *others))[0]
        return output.mean()

    def slope(x):
        return torch.func.grad(lambda x: constant(x) * x.mean())(x).sum()

    def tangent(x):
        return sum(torch.func.jvp(constant, (x,), (torch.ones_like(x),))) + 0 * x.mean()

    for inner in (slope, tangent):
        assert not run(name, [x], torch.func.grad(inner))[0].any()


@pytest.mark.parametrize("name", DISTINCT)
def test_forward_mode_under_no_grad_keeps_no_graph(name):
    x, *others = (each.requires_grad_(each.is_floating_point()) for each in CALLS[name].tensors(HALF))
    with torch.no_grad():
        results = torch.func.jvp(with_one_free(name, 0)(x, *others), (x.detach(),), (x.detach(),))
    assert not any(each.requires_grad for each in tree_leaves(results))


class Wrapper(torch.Tensor):
    """It requires no gradient, and stands for a tensor that does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return function(*tree_map_only(cls, lambda x: x.inner, args), **(kwargs or {}))


@pytest.mark.parametrize("name", ["matmul", "linear", "mlp", "regroup", "special.i0", "tabulate"])
def test_a_gradient_reaches_what_a_subclass_stands_for(name):
    def gradient(x, *others, wrapped=True):
        wrapper = x.detach().as_subclass(Wrapper)
        wrapper.inner = x.requires_grad_()
        output = tree_leaves(CALLS[name].function(wrapper if wrapped else x, *others))[0]
        return torch.autograd.grad(output.sum(), x)

    tensors = CALLS[name].tensors(HALF)
    assert_right(run(name, tensors, gradient), exact(name, tensors, lambda *x: gradient(*x, wrapped=False)))


@pytest.mark.parametrize("name", ["matmul", "linear", "special.i0"])
def test_a_gradient_reaches_what_a_function_mode_adds(name):
    term = torch.zeros((), requires_grad=True)

    class Adapter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result + term if getattr(function, "namespace", None) == "halfwise" else result

    tensors = CALLS[name].tensors(HALF)
    with Adapter():
        output = CALLS[name].function(*tensors)
    assert torch.autograd.grad(output.sum(), term)[0] == output.numel()
