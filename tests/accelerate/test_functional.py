"""PyTorch's functions that are written in Python, which `enable()` gives new code."""

import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from tests.fresh import run_python


def rows():
    """Their squares add up past float16's range."""
    return torch.full((2, 70_000), 300.0, dtype=torch.float16)


def test_an_earlier_import_is_served_and_the_function_looks_the_same():
    run_python("""
        import inspect, torch, halfwise as hw
        from torch.nn.functional import normalize

        def looks():
            return inspect.signature(normalize), inspect.getsource(normalize), normalize.__doc__

        x, before = torch.full((2, 70_000), 300.0, dtype=torch.float16), looks()
        with hw.enable():
            assert normalize(input=x).min() > 0 and looks() == before
        assert normalize is torch.nn.functional.normalize and not normalize(x).any()
    """)


@hw.enable()
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_tools_that_know_the_function_still_do():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            seen.append(function)
            return super().__torch_function__(function, types, arguments, keywords)

    x, loss = torch.rand(3, 4).log_softmax(1), torch.nn.KLDivLoss(reduction="batchmean", log_target=True)
    F.kl_div(x.half().as_subclass(Watched), x.half(), reduction="sum")
    assert seen[0] is F.kl_div is pickle.loads(pickle.dumps(F.kl_div))
    if hasattr(torch.jit, "script"):  # PyTorch 2.16 has no TorchScript
        assert torch.jit.script(loss)(x, x.flip(1)) == loss(x, x.flip(1))
    assert F.normalize in [
        node.target for node in torch.fx.symbolic_trace(lambda x: F.normalize(x)).graph.nodes
    ]
    assert "reduction" in inspect.signature(F.kl_div).parameters


@hw.enable()
@pytest.mark.parametrize("backend", ["aot_eager", "halfwise"])
def test_it_compiles_as_one_graph(backend, fresh_compiler):
    def both(x):
        return F.normalize(x), F.lp_pool1d(x, 2, 4), F.tanhshrink(x.float())

    for result, expected in zip(
        torch.compile(both, backend=backend, fullgraph=True)(rows()), both(rows()), strict=True
    ):
        torch.testing.assert_close(result, expected)
        assert result.isfinite().all()
        assert result.all()


def test_other_dtypes_out_and_autocast_are_pytorchs():
    x, out = torch.randn(3, 8), torch.empty(3, 8).half()

    def results():
        with torch.autocast("cpu"):
            under_autocast = F.kl_div(x.bfloat16(), x.bfloat16().abs(), reduction="batchmean")
        return F.normalize(x), under_autocast, F.normalize(x.half(), out=out).clone()

    assert all(map(torch.equal, hw.enable()(results)(), results()))


@hw.enable()
def test_an_out_by_position_is_written():
    x, out = torch.randn(3, 8).half(), torch.zeros(3, 8).half()
    assert F.normalize(x, 2, 1, 1e-6, out) is out
    assert out.all()


@hw.enable()
def test_a_function_mode_sees_the_callers_tensor_and_the_call_is_still_served():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append((function, arguments[0].dtype))
            return function(*arguments, **keywords or {})

    x = rows()
    with Watching():
        result = F.normalize(x)
    assert seen == [(F.normalize, torch.float16)]
    assert result.all()
    assert inspect.getfullargspec(F.normalize).args[0] == "input"
