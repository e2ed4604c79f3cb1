"""Clipping gradients and updating batch norms, against float64."""

import pytest
import torch

import halfwise as hw


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize(("order", "limit"), [(2, 1024.0), (1, 1024.0), (2, 0.5), (2, 1e6), ("inf", 8.0)])
@pytest.mark.parametrize("other", [torch.float16, torch.float32])
def test_clipping_float16_gradients_whose_norm_overflows(other, order, limit, foreach):
    found = [torch.zeros(size, dtype=kind) for size, kind in ((70_000, torch.float16), (9, other))]
    wanted = [x.double() for x in found]
    for x, wide in zip(found, wanted, strict=True):
        x.grad = (400 + 20 * torch.randn(x.shape)).to(x.dtype)
        wide.grad = x.grad.double()
    with hw.enable():
        norm = torch.nn.utils.clip_grad_norm_(iter(found), limit, order, True, foreach=foreach)
    exact = torch.nn.utils.clip_grad_norm_(wanted, limit, order)
    torch.testing.assert_close(norm, exact.to(other), rtol=2**-10, atol=0)
    for x, wide in zip(found, wanted, strict=True):
        torch.testing.assert_close(x.grad.double(), wide.grad, rtol=2**-10, atol=0)


def test_clipping_hides_no_overflow_from_the_scaler():
    weight = torch.zeros(3).half()
    weight.grad = torch.tensor([1, torch.inf, 1]).half()
    with hw.enable():
        with pytest.raises(RuntimeError, match="non-finite"):
            torch.nn.utils.clip_grad_norm_(weight, 1.0, error_if_nonfinite=True)
        torch.nn.utils.clip_grad_norm_(parameters=weight, max_norm=1.0)
    assert not weight.grad.isfinite().all()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch's own clipping breaks the graph")
def test_clipping_compiles_to_one_graph(fresh_compiler):
    weight = torch.zeros(16).half()
    weight.grad = torch.full_like(weight, 30_000)
    with hw.enable():
        torch.compile(
            lambda x: torch.nn.utils.clip_grad_norm_([x], 1.0), backend="aot_eager", fullgraph=True
        )(weight)
    assert weight.grad.unique().item() == 0.25


def test_a_small_limit_over_a_given_norm():
    weight = torch.zeros(16).half()
    weight.grad = torch.full_like(weight, 10_000)
    with hw.enable():
        torch.nn.utils.clip_grads_with_norm_(weight, 2**-10, torch.nn.utils.get_total_norm(weight.grad))
    assert weight.grad.unique().item() == 2**-12


@pytest.mark.parametrize("affine", [False, True])
def test_an_average_over_many_batches(affine, dtype):
    batches = [(torch.randn(16, 2) + i / 300).to(dtype) for i in range(600)]
    norm, wide = (torch.nn.BatchNorm1d(2, affine=affine, dtype=kind) for kind in (dtype, torch.float64))
    own = norm.state_dict(keep_vars=True)
    with hw.enable():
        torch.optim.swa_utils.update_bn(batches, norm)
    torch.optim.swa_utils.update_bn([x.double() for x in batches], wide)
    assert all(x is own[name] for name, x in norm.state_dict(keep_vars=True).items())
    torch.testing.assert_close(own, wide.state_dict(), rtol=torch.finfo(dtype).eps, atol=0, check_dtype=False)
