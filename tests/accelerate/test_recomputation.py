"""A checkpointed region is recomputed with the kernels of its forward pass."""

import contextlib
import functools
import threading

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import halfwise as hw
from tests.fresh import run_python
from tests.spies import Operators

pytestmark = pytest.mark.usefixtures("own_kernels")

BF16 = torch.bfloat16
checkpointed = functools.partial(checkpoint, use_reentrant=False)
LAYERS = {
    "transformer": lambda: torch.nn.TransformerEncoderLayer(16, 2, 32).to(BF16),
    "lstm": lambda: torch.nn.LSTM(16, 16, 2).to(BF16),
}


def inputs():
    return torch.randn(9, 3, 16).to(BF16).requires_grad_()


def recording(function, results):
    """Its last step saves a tensor, so that no recomputation stops short of the result."""

    def recorded(x):
        results.append(tree_leaves(function(x))[0])
        return results[-1].sin()

    return recorded


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("forward", [hw.enable, hw.disable])
def test_recomputed_values_are_forwards_bit_for_bit(layer, forward):
    """Other roundings could change a data-dependent shape, as of the tokens that go to an expert."""
    results = []
    with forward():
        output = checkpointed(recording(LAYERS[layer](), results), inputs())
    for backward in (hw.disable, hw.enable):
        for mode in (contextlib.nullcontext(), FlopCounterMode(display=False)):
            with backward(), mode:
                output.sum().backward(retain_graph=True)
    assert len(results) == 5
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_switch_inside_the_region_or_in_another_thread():
    switches = iter([hw.enable, hw.disable])

    def region(x):
        with hw.enable():
            x = torch.special.i0e(x)
        x = torch.special.i0e(x)
        with hw.disable():  # which withdraws nothing of the other thread's
            thread = threading.Thread(target=lambda: requests.append(next(switches)()))
            thread.start()
            thread.join()
        return torch.special.i0e(x)

    requests, results = [], []
    try:
        checkpointed(recording(region, results), inputs()).sum().backward()
    finally:
        for request in requests[::-1]:
            request(print)  # as a decorator, it withdraws its request
    assert torch.equal(*results)


def test_an_operator_that_stock_lacks_is_recomputed_after_the_block():
    x = inputs()
    with hw.enable():
        output = checkpointed(lambda x: torch.special.erfcx(x).sin(), x)
        [expected] = torch.autograd.grad(torch.special.erfcx(x).sin().sum(), x)
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], expected)


@pytest.mark.parametrize("layer", LAYERS)
def test_nested_and_selective_regions(layer):
    model, x = LAYERS[layer](), inputs()

    def first(x):
        return tree_leaves(model(x))[0]

    selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    for run in (
        lambda: checkpointed(lambda x: first(checkpointed(first, first(x))), x),
        lambda: checkpointed(first, x, context_fn=selective),
    ):
        gradients = []
        for backward in (hw.enable, hw.disable):
            torch.manual_seed(1)
            output = hw.enable()(run)()
            with backward():
                gradients += torch.autograd.grad(output, x, torch.randn_like(output))
        assert (gradients[0] - gradients[1]).norm() < 4 * torch.finfo(BF16).eps * gradients[0].norm()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("wrap", [checkpointed, lambda model, x: model(x)], ids=["checkpointed", "plain"])
def test_a_counter_around_backward_alone_counts_as_in_stock(layer, wrap):
    model, counts = LAYERS[layer](), []
    state = torch.zeros(2, 3, 16, dtype=BF16, requires_grad=True)
    run = (lambda x: model(x, (state, state))[0].sin()) if layer == "lstm" else model
    for switch in (hw.disable, hw.enable):
        with switch():
            output = wrap(run, inputs())
            with FlopCounterMode(display=False) as counter:
                output.sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[1] == counts[0] > 0


def test_a_forward_pass_from_before_the_first_enable():
    run_python("""
        import torch, halfwise as hw
        from torch.utils.checkpoint import checkpoint

        layer = torch.nn.TransformerEncoderLayer(16, 2, 32).bfloat16()
        output = checkpoint(layer, torch.randn(9, 3, 16).bfloat16(), use_reentrant=False)
        hw.enable()
        output.sum().backward()
        assert layer.linear1.weight.grad.isfinite().all()
    """)


def test_a_switch_between_two_calls_that_save_nothing():
    def region(x):
        with torch.no_grad():
            with hw.disable():
                theirs = torch.i0(x)
            ours = torch.i0(x)
        assert ours.lt(theirs).all()  # PyTorch's overflows early
        return (x * 0 + theirs.isinf() - ours.isinf().long()).sin()

    x, results = torch.full((4,), 90.0, dtype=BF16, requires_grad=True), []
    with hw.enable():
        checkpointed(recording(region, results), x).sum().backward()
    assert torch.equal(*results)


@pytest.mark.parametrize("inside", ["a region", "a hook"])
@pytest.mark.parametrize("counted", [False, True])
def test_what_is_nested_in_a_region_is_recomputed_alike_too(inside, counted):
    lstm, results = LAYERS["lstm"](), []

    def region(x):
        if inside == "a region":
            return checkpointed(lstm, x)
        with torch.autograd.graph.save_on_cpu():
            return lstm(x)

    with hw.enable():
        output = checkpointed(recording(region, results), inputs())
    with FlopCounterMode(display=False) if counted else contextlib.nullcontext():
        output.sum().backward()
    assert torch.equal(*results)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_gradient_taken_inside_a_region(layer):
    model, results = LAYERS[layer](), []

    def region(x):
        return x * torch.autograd.grad(tree_leaves(model(x))[0].square().sum(), x)[0]

    with hw.enable():
        output = checkpointed(recording(region, results), inputs())
        with Operators():
            output.sum().backward()
    assert torch.equal(results[0], results[-1])


@hw.enable()
def test_hooks_that_compiled_code_has_inlined_are_left_alone(fresh_compiler):
    hooks = [torch.fx.symbolic_trace(lambda x: x * 1) for _ in range(2)]
    x, compiled = inputs(), torch.compile(lambda x: (x @ x.mT).sin(), backend="aot_eager")
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert torch.equal(compiled(x), (x @ x.mT).sin())
