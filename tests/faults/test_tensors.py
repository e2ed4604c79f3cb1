"""Every call, with each of its tensors spoilt in turn: the right result or a clear error, and no crash."""

import importlib
import re
import traceback

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves

import halfwise as hw
from tests.faults.calls import CALLS, DISTINCT, HALF, OURS, SERVED, WRITING, assert_right, exact, run
from tests.faults.spoilt import FOREIGN, READABLE, UNREADABLE, Subclass

pytestmark = [pytest.mark.usefixtures("own_kernels"), pytest.mark.filterwarnings("ignore")]


# Our words, and PyTorch's where it takes a view first.
LOST = "freed or resized|out of bounds for storage"

# These read no tensor's values, except for the window's beta, which has tests of its own.
OUTSIDE_THE_MATRIX = {
    *("enable", "disable", "is_enabled", "keep_fp32", "special", "special.kaiser_window"),
    *("compat.fbgemm.kt_regroup_arguments", "nn.unwrap_quantized"),
    *("check", "CheckError", "Finding", "Report", "Thresholds"),
}


def assert_clear(error):
    """PyTorch's fake and jagged tensors raise errors of their own, of any type."""
    origin = traceback.extract_tb(error.__traceback__)[-1].filename
    if not re.search(r"torch.(nested|_subclasses)", origin):
        assert isinstance(error, RuntimeError | TypeError | ValueError), repr(error)
        assert not re.search("INTERNAL ASSERT|Could not run 'halfwise::", str(error))


def spoilt_in_turn(name, spoil, floats_only=False):
    """Ordinary tensors, and the same with one of them spoilt, and its position."""
    for position in range(len(CALLS[name].arguments)):
        tensors = CALLS[name].tensors(HALF)
        if floats_only and not tensors[position].is_floating_point():
            continue
        spoilt = [x.clone() for x in tensors]
        spoilt[position] = spoil(spoilt[position])
        if spoilt[position] is not None:
            yield tensors, spoilt, position


def with_gradients(name):
    """A function of the call's tensors and then of an upstream gradient for its first result."""

    def function(*tensors):
        *tensors, upstream = tensors
        leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
        output = tree_leaves(CALLS[name].function(*tensors))[0]
        return torch.autograd.grad(output, leaves, upstream, materialize_grads=True)

    return function


def upstream_for(name, tensors):
    return (torch.rand(run(name, tensors)[0].shape) + 0.5).to(HALF)


def test_nothing_is_left_out():
    public = set(hw.__all__)
    for module in ("special", "nn", *(f"compat.{name}" for name in hw.compat.__all__)):
        public |= {f"{module}.{name}" for name in importlib.import_module(f"halfwise.{module}").__all__}
    registered = torch._C._dispatch_get_all_op_names()
    public |= {name.replace("halfwise::", "ops.") for name in registered if name.startswith("halfwise::")}
    assert public - OUTSIDE_THE_MATRIX == {name.split()[0] for name in OURS}


@pytest.mark.parametrize("name", [*DISTINCT, *SERVED, *WRITING])
@pytest.mark.parametrize("kind", READABLE)
def test_a_readable_tensor_gives_the_right_result(kind, name):
    changes_values = kind in ("expanded", "zero")
    for tensors, spoilt, position in spoilt_in_turn(name, READABLE[kind], floats_only=changes_values):
        if name in WRITING and position == len(spoilt) - 1 and (changes_values or kind == "inference"):
            continue  # PyTorch does not let these be written
        if (kind, name, position) in (("zero", "torch.lstm", 2), ("zero", "torch.group_norm", 0)):
            continue  # PyTorch's own kernel takes the call, and refuses it
        expected = exact(name, spoilt if changes_values else tensors)
        assert_right(run(name, spoilt), expected)


@pytest.mark.parametrize("name", WRITING)
def test_writing_leaves_a_lazy_clones_original_alone(name):
    *tensors, original = CALLS[name].tensors(HALF)
    before = original.clone()
    run(name, [*tensors, torch._lazy_clone(original)])
    assert torch.equal(original, before)


@pytest.mark.parametrize("name", ["special.i0 out", "torch.mm out", "torch.i0 out"])
def test_an_empty_out_of_a_subclass_is_resized(name):
    tensors = CALLS[name].tensors(HALF)
    out = torch.empty(0, dtype=HALF).as_subclass(Subclass)
    assert_right(run(name, [*tensors[:-1], out]), exact(name, tensors))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", UNREADABLE)
@pytest.mark.parametrize("of_type", [torch.Tensor, Subclass])
def test_a_storage_that_is_too_small_is_an_error(of_type, kind, name):
    for _, spoilt, _ in spoilt_in_turn(name, lambda x: UNREADABLE[kind](x.as_subclass(of_type))):
        with pytest.raises(RuntimeError, match=LOST):
            run(name, spoilt)


@pytest.mark.parametrize("name", [*DISTINCT, "special.i0 out"])
@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_tensor_gives_the_right_result_or_a_clear_error(kind, name):
    for tensors, spoilt, _ in spoilt_in_turn(name, FOREIGN[kind]):
        expected = exact(name, tensors)
        try:
            results = run(name, spoilt)
        except Exception as error:
            assert_clear(error)
            continue
        if all(x.is_meta or isinstance(x, FakeTensor) for x in results):
            assert [x.shape for x in results] == [x.shape for x in expected]
        else:
            assert_right(results, expected)


@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("torch.")])
@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_tensor_gets_pytorchs_own_answer(kind, name):
    if (kind, name) == ("mkldnn", "torch.index_add_"):
        pytest.skip("crashes PyTorch without halfwise")

    def outcome(call):
        try:
            return [(type(x), x.device, x.layout, x.dtype) for x in call()]
        except Exception as error:
            return type(error)

    for tensors, spoilt, _ in spoilt_in_turn(name, FOREIGN[kind]):
        stock = outcome(lambda: tree_leaves(CALLS[name].function(*spoilt)))  # noqa: B023
        results = []
        ours = outcome(lambda: results.extend(run(name, spoilt)) or results)  # noqa: B023
        if kind in ("sparse", "csr") and isinstance(stock, type) and not isinstance(ours, type):
            assert_right(results, exact(name, tensors))  # a product that only float32 has
        elif (kind, stock) == ("csr", NotImplementedError):
            assert issubclass(ours, RuntimeError)  # that one, or what float32 meets after the product
        else:
            assert ours == stock


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values_give_the_right_shapes(kind, name):
    tensors = CALLS[name].tensors(HALF)
    convert = FakeTensorMode().from_tensor if kind == "fake" else FOREIGN[kind]
    results = run(name, list(map(convert, tensors)))
    assert [x.shape for x in results] == [x.shape for x in run(name, tensors)]
    assert all(x.is_meta or isinstance(x, FakeTensor) for x in results)


DIFFERENTIATED = [
    *DISTINCT,
    "torch.attention",
    "torch.attention dropout",
    "torch.lstm",
    "torch.gelu",
    "torch.i0",
]


@pytest.mark.parametrize("name", DIFFERENTIATED)
@pytest.mark.parametrize("kind", READABLE)
def test_backward_with_a_readable_tensor(kind, name):
    tensors = CALLS[name].tensors(HALF)
    tensors.append(upstream_for(name, tensors))
    for position, tensor in enumerate(tensors):
        is_upstream = position == len(tensors) - 1
        if tensor.is_floating_point() and (is_upstream or kind not in ("inference", "zero")):
            spoilt = [x.clone() for x in tensors]
            spoilt[position] = READABLE[kind](spoilt[position])
            expected = exact(name, spoilt, with_gradients(name))
            assert_right(run(name, spoilt, with_gradients(name)), expected)


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_storage_that_is_lost_before_backward(kind, name):
    """An error, unless backward has no need of that tensor."""
    tensors = CALLS[name].tensors(HALF)
    tensors.append(upstream_for(name, tensors))
    expected = exact(name, tensors, with_gradients(name))
    for position in range(len(tensors)):
        *inputs, upstream = copies = [x.clone() for x in tensors]
        leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        output = run(name, inputs)[0]
        UNREADABLE[kind](copies[position])
        try:
            results = torch.autograd.grad(output, leaves, upstream, materialize_grads=True)
        except RuntimeError as error:
            assert re.search(LOST, str(error))  # noqa: PT017
        else:
            assert copies[position] is not upstream
            assert_right(results, expected)


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_windows_beta_with_too_small_a_storage(kind):
    with pytest.raises(RuntimeError, match=LOST):
        hw.special.kaiser_window(5, beta=UNREADABLE[kind](torch.tensor(2.0)))
