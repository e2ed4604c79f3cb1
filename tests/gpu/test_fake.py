"""Shapes and dtypes on fake CUDA tensors, under CUDA's autocast.

No fake CUDA tensor here requires grad: in a CPU build of PyTorch, that aborts the process.
"""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import halfwise as hw
from tests.amp.policies import autocast_without_hardware
from tests.regroup.oracle import SMALL
from tests.tensors import OTHER_HALF

FP32 = torch.float32
OPS = torch.ops.halfwise


@pytest.fixture
def other(dtype):
    return OTHER_HALF[dtype]


def empty(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def by_table(values):
    tables = [empty(8, 6, dtype=torch.int32), empty(2, dtype=torch.int32), empty(3, dtype=torch.int32)]
    return hw.compat.fbgemm.permute_multi_embedding(values, *tables, [60, 0, 49])


def embeddings(kind):
    return [empty(5, sum(row), dtype=kind) for row in SMALL.lengths]


# By operator: a call on tensors of one dtype, its results' shapes, and whether autocast casts for it.
CALLS = {
    "matmul": (lambda k: hw.matmul(empty(2, 3, 4, dtype=k), empty(4, 5)), [(2, 3, 5)], True),
    "linear": (lambda k: hw.linear(empty(3, 4, dtype=k), empty(5, 4), empty(5)), [(3, 5)], True),
    "mlp": (
        lambda k: OPS.mlp(
            empty(3, 4, dtype=k), [empty(6, 4), empty(2, 6)], [empty(6), None], "gelu", False, True
        ),
        [(3, 2), (3, 6), (3, 6)],
        True,
    ),
    "scaled_linear": (
        lambda k: hw.linear(empty(3, 4, dtype=k), empty(5, 4, dtype=torch.int8), empty(5), scale=empty(5)),
        [(3, 5)],
        True,
    ),
    "activation_backward": (
        lambda k: OPS.activation_backward(empty(2, 3, 4, dtype=k), empty(2, 3, 4, dtype=k), "silu"),
        [(2, 3, 4), (4,)],
        False,
    ),
    "tabulate": (lambda k: hw.special.i0(empty(3, 4, dtype=k)), [(3, 4)], False),
    "tabulate_backward": (
        lambda k: OPS.tabulate_backward(empty(3, dtype=k), empty(3, dtype=k), "i0", 1),
        [(3,)],
        False,
    ),
    "regroup": (lambda k: hw.regroup(embeddings(k), *SMALL), [(5, 60), (5, 0), (5, 49)], False),
    "regroup_by_table": (lambda k: by_table(embeddings(k)), [(5, 60), (5, 0), (5, 49)], False),
}


def facts(results):
    return [(x.shape, x.dtype, x.device.type) for x in (results if isinstance(results, list) else [results])]


def test_no_operator_is_left_out():
    hw.regroup, hw.mlp, hw.special.i0, hw.compat.fbgemm  # noqa: B018 (they load on first use)
    registered = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("halfwise::")]
    assert {name.removeprefix("halfwise::") for name in registered} == set(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_every_operator(name, dtype, other):
    call, shapes, casts = CALLS[name]
    with FakeTensorMode(), autocast_without_hardware("cuda", dtype):
        for given in (FP32, dtype, other):
            assert facts(call(given)) == [(shape, dtype if casts else given, "cuda") for shape in shapes]


@pytest.mark.parametrize("name", CALLS)
def test_the_cpus_autocast_does_not_apply(name, dtype):
    call, shapes, _ = CALLS[name]
    with FakeTensorMode(), torch.autocast("cpu", dtype):
        assert facts(call(FP32)) == [(shape, FP32, "cuda") for shape in shapes]


@pytest.mark.parametrize("bias", [True, False])
def test_apexs_mlp(dtype, bias):
    model = hw.compat.apex.MLP([8, 16, 4], bias, "sigmoid")
    with FakeTensorMode():
        parameters = {name: empty(*value.shape) for name, value in model.named_parameters()}
        assert facts(torch.func.functional_call(model, parameters, empty(3, 8))) == [((3, 4), FP32, "cuda")]
        with autocast_without_hardware("cuda", dtype):
            output = torch.func.functional_call(model, parameters, empty(3, 8))
    assert facts(output) == [((3, 4), dtype, "cuda")]


@pytest.mark.parametrize("cast_inputs", [None, FP32, "active"], ids=str)
@pytest.mark.parametrize("around_backward", [False, True])
def test_custom_bwd_restores_what_custom_fwd_recorded(dtype, other, cast_inputs, around_backward):
    seen = []

    def note(matrix):
        """The argument's dtype, the state, and what that state makes of a float32 product."""
        product = hw.matmul(empty(2, 2), empty(2, 2))
        seen.append((matrix.dtype, torch.is_autocast_enabled("cuda"), product.dtype))

    class Probe(torch.autograd.Function):
        """The gradient flows through a CPU tensor, and the CUDA tensor comes along."""

        @staticmethod
        @hw.amp.custom_fwd(cast_inputs=cast_inputs)
        def forward(ctx, carrier, matrix):
            ctx.save_for_backward(matrix)
            note(matrix)
            return carrier.clone()

        @staticmethod
        @hw.amp.custom_bwd
        def backward(ctx, grad):
            note(*ctx.saved_tensors)
            return grad, None

    with FakeTensorMode():
        with autocast_without_hardware("cuda", dtype):
            output = Probe.apply(torch.empty((), requires_grad=True), empty(2, 2))
        with autocast_without_hardware("cuda", other):
            torch.set_autocast_enabled("cuda", around_backward)
            output.backward()
            after = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    expected = {None: (FP32, True, dtype), FP32: (FP32, False, FP32), "active": (dtype, False, FP32)}
    assert seen == [expected[cast_inputs]] * 2
    assert after == (around_backward, other)
