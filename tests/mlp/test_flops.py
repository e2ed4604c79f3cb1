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


@pytest.mark.parametrize("imports", ["torch.utils.flop_counter, halfwise", "halfwise"])
def test_the_first_call_counts_whichever_is_imported_first(imports):
    """In inference mode and through `torch.ops`, as in an exported graph, no public function is called."""
    run_python(f"""
        import {imports}, torch
        from torch.utils.flop_counter import FlopCounterMode, flop_registry
        a, b = torch.ones(2, 3), torch.ones(3, 4)
        with torch.inference_mode(), FlopCounterMode(display=False) as outer:
            with FlopCounterMode(display=False) as inner:
                torch.ops.halfwise.matmul(a, b)
        assert outer.get_total_flops() == inner.get_total_flops() == 48
        assert torch.ops.halfwise.matmul in flop_registry  # where Inductor's estimates look
    """)


def test_the_users_own_formula_wins():
    mapping = {torch.ops.halfwise.matmul: lambda *shapes, out_shape: 7}
    with FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        hw.matmul(torch.ones(2, 3), torch.ones(3, 4))
    assert counter.get_total_flops() == 7


def test_importing_halfwise_adds_no_import_hook_and_nothing_slow():
    run_python("""
        import sys, torch
        finders, modules = list(sys.meta_path), set(sys.modules)
        import halfwise
        assert sys.meta_path == finders
        assert not {"triton", "torch._dynamo", "torch.utils.flop_counter"} & (set(sys.modules) - modules)
    """)
