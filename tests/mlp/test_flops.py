"""`FlopCounterMode` counts halfwise's operators as it counts PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import halfwise as hw
from tests.fresh import run_python


def flops(function, shapes, dtype):
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        function(*tensors).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (hw.matmul, torch.matmul, [(2, 3, 4), (2, 4, 5)]),
        (hw.linear, F.linear, [(2, 3, 4), (5, 4), (5,)]),
        (
            lambda x, *weights: hw.mlp(x, weights),
            lambda x, first, second: F.linear(F.linear(x, first).relu(), second),
            [(2, 3, 4), (5, 4), (7, 5)],
        ),
    ],
    ids=["matmul", "linear", "mlp"],
)
def test_forward_and_backward(ours, theirs, shapes):
    assert flops(ours, shapes, torch.bfloat16) == flops(theirs, shapes, torch.float32) > 0


def test_with_the_counter_imported_first():
    run_python("""
        import torch.utils.flop_counter, halfwise
        formula = torch.utils.flop_counter.flop_registry[torch.ops.halfwise.matmul]
        assert formula(torch.ones(2, 3), torch.ones(3, 4), out_val=torch.ones(2, 4)) == 48
    """)
