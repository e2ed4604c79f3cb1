"""The choices that come with serving a refused operator: tolerances, supports, dtypes and errors."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributions

import halfwise as hw
from halfwise._accelerate import pieces
from tests.coverage.calls import assert_rounded_once

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _enabled():
    with hw.enable():
        yield


def of_rank(rank, rows, columns):
    return torch.randn(rows, rank, dtype=torch.float64) @ torch.randn(rank, columns, dtype=torch.float64)


def assert_near(found, wanted, ulps):
    assert (found.double() - wanted).abs().max() <= ulps * torch.finfo(found.dtype).eps * wanted.abs().max()


@pytest.mark.parametrize(("rank", "rows", "columns"), [(1, 3, 3), (3, 8, 5), (10, 40, 300), (20, 600, 600)])
def test_rounding_adds_no_rank(rank, rows, columns, dtype):
    exact = of_rank(rank, rows, columns)
    a, b = exact.to(dtype), (exact @ torch.randn(columns, 2).double()).to(dtype)
    assert torch.linalg.matrix_rank(a.float()) > rank or rows == 600  # float32's default takes it for signal
    assert torch.linalg.matrix_rank(a) == rank
    inverse = torch.from_numpy(np.linalg.pinv(exact.numpy(), 1e-10))
    assert_near(torch.linalg.pinv(a), inverse, 8)
    for driver in ("gelsd", "gelsy"):
        found = torch.linalg.lstsq(a, b, driver=driver)
        assert found.rank == rank
        assert_near(found.solution, inverse @ b.double(), 8)


def test_a_large_matrix_keeps_its_rank(dtype):
    """PyTorch's formula, `eps` times the longer side, is above 1 here."""
    assert torch.linalg.matrix_rank(torch.randn(1500, 300).to(dtype)) == 300


@pytest.mark.parametrize("transform", [lambda function: function, torch.vmap], ids=["plain", "vmap"])
def test_small_columns_are_no_rounding_error(transform, dtype):
    line = torch.stack([torch.linspace(0, 8000, 50), torch.ones(50)], 1).to(dtype)
    batch = torch.stack([line, of_rank(1, 50, 2).to(dtype)])
    assert transform(torch.linalg.matrix_rank)(batch).tolist() == [2, 1]
    assert transform(torch.linalg.matrix_rank)(batch.mT).tolist() == [2, 1]
    assert_rounded_once([transform(torch.linalg.pinv)(batch)[0]], [torch.linalg.pinv(line.float())], dtype)
    target = (line.double() @ torch.tensor([0.01, 50.0]).double()).to(dtype)
    found = torch.linalg.lstsq(batch, target.expand(2, -1))
    assert found.rank.tolist() == [2, 1]
    assert_near(found.solution[0], torch.tensor([0.01, 50.0]), 2)


@pytest.mark.parametrize("spare", [torch.zeros(200), torch.ones(200) / 3], ids=["zero", "dependent"])
def test_a_spare_column_costs_no_other(spare, dtype):
    a = torch.stack([torch.ones(200), torch.linspace(0, 8000, 200), spare], 1).to(dtype)
    b = (500 + 0.1 * a[:, 1].double()).to(dtype)
    assert torch.linalg.matrix_rank(a) == 2
    wanted = torch.from_numpy(np.linalg.pinv(a.double().numpy(), 1e-10))
    assert_near(torch.linalg.pinv(a), wanted, 1)
    for driver in ("gelsd", "gelsy"):
        assert_near(torch.linalg.lstsq(a, b, driver=driver).solution, wanted @ b.double(), 1)


@pytest.mark.parametrize("rcond", [None, 1e-3])
def test_each_matrix_of_a_batch_has_its_own_pivots(rcond, dtype):
    """PyTorch's default driver keeps the columns of the second in place, and stops at the one of zeros."""
    a, b = torch.randn(2, 20, 3).to(dtype), torch.randn(2, 20, 1).to(dtype)
    a[1, :, 0] = 0
    found = torch.linalg.lstsq(a, b, rcond)
    assert found.rank.tolist() == [3, 2]
    assert_near(found.solution, torch.from_numpy(np.linalg.pinv(a.double().numpy())) @ b.double(), 1)
    assert found.residuals.shape == found.singular_values.shape == (0,)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_trace_with_a_number_is_checked_as_before():
    assert torch.jit.trace(lambda x: x * 2 // 3, torch.ones(2))(torch.full((2,), 3.0)).tolist() == [2, 2]


def test_a_sparse_embedding_that_is_used_twice(dtype):
    table, rows = torch.nn.Embedding(3, 2, sparse=True, dtype=dtype), torch.tensor([0, 2, 2])
    (table(rows).sum() + table(rows).sum()).backward()
    assert table.weight.grad.to_dense()[:, 0].tolist() == [2, 0, 4]


def test_a_given_tolerance_is_float32s(dtype):
    a = of_rank(2, 6, 5).to(dtype)
    for given in ({"rtol": 0.0}, {"atol": 1e-9}, {"rtol": torch.tensor(1e-9, dtype=torch.float64)}):
        assert torch.linalg.matrix_rank(a, **given) == 5
        assert_rounded_once([torch.linalg.pinv(a, **given)], [torch.linalg.pinv(a.float(), **given)], dtype)
    assert torch.linalg.lstsq(a, a, 1e-9).rank == 5


def test_only_the_lower_triangle_of_a_hermitian_matrix_counts(dtype):
    a = torch.tensor([[4000.0, 1e4], [0, 1]]).to(dtype)
    assert torch.linalg.matrix_rank(a, hermitian=True) == 2
    assert torch.linalg.pinv(a, hermitian=True)[1, 1] == 1


def test_solve_starts_from_float32_factors(dtype):
    a, b = (torch.randn(64, 64).to(dtype).requires_grad_() for _ in range(2))
    wide = [x.detach().double().requires_grad_() for x in (a, b)]
    found, exact = torch.linalg.solve(a, b), torch.linalg.solve(*wide)
    upstream = torch.randn_like(found)
    assert_near(found, exact, 1)
    for pair in zip(
        torch.autograd.grad(found, (a, b), upstream),
        torch.autograd.grad(exact, wide, upstream.double()),
        strict=True,
    ):
        assert_near(*pair, 1)


@pytest.mark.parametrize("concentration", [0.01, 1.0, 3000.0, 60_000.0])
def test_samples_stay_inside_their_support(concentration, dtype):
    given = torch.tensor([concentration, concentration, 0.5]).to(dtype)
    kinds = distributions.Gamma(given, torch.ones_like(given)), distributions.Beta(given, given.flip(0))
    for made in (
        *kinds,
        distributions.Dirichlet(given),
        distributions.Binomial(given.ceil(), logits=given * 0),
    ):
        drawn = made.sample([4000])
        assert drawn.dtype is dtype
        assert made.support.check(drawn).all()
        assert drawn.isfinite().all()
        assert isinstance(made, distributions.Binomial) or drawn.min() > 0
        assert not isinstance(made, distributions.Beta | distributions.Dirichlet) or drawn.max() < 1


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: distributions.Gamma(x, 1, validate_args=False).sample([50]),
        lambda x: distributions.Dirichlet(x).sample([50]),
        lambda x: torch.binomial(x * 8, x / 16),
        lambda x: torch.nn.functional.rrelu(-x, training=True, inplace=True),
    ],
)
def test_a_seed_draws_what_float32_draws(draw):
    found = []
    for dtype in (torch.float16, torch.float32):
        torch.manual_seed(0)
        found.append((draw(torch.tensor([2.0, 3, 8], dtype=dtype)), torch.get_rng_state()))
    assert_near(found[0][0], found[1][0], 1)
    assert torch.equal(found[0][1], found[1][1])


@pytest.mark.parametrize("elements", [1, 1 << 20])
@pytest.mark.parametrize(
    "call",
    [
        torch.linalg.inv,
        torch.linalg.cholesky,
        lambda a: torch.linalg.inv_ex(a, check_errors=True),
        lambda a: torch.linalg.solve(a, a),
        lambda a: torch.linalg.solve(a, a[:, :2]),
        lambda a: torch.linalg.det(a[:, :2]),
        lambda a: torch.fft.rfft(a, n=0),
        lambda a: a.quantile(2.0),
    ],
)
def test_a_bad_call_gets_float32s_error(call, elements, monkeypatch):
    monkeypatch.setattr(pieces, "ELEMENTS", elements)
    a = torch.eye(3).repeat(40, 1, 1)
    a[33] = 0
    errors = []
    for x in (a, a.bfloat16()):
        with pytest.raises(RuntimeError) as error:
            call(x)
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


def test_dtypes(dtype):
    x = torch.rand(4, 4).to(dtype)
    assert (
        torch.fft.rfft(x).dtype is torch.polar(x, x).dtype is torch.linalg.eigvals(x).dtype is torch.complex64
    )
    assert torch.complex(x, x).dtype is (torch.complex32 if dtype is torch.float16 else torch.complex64)
    assert [y.dtype for y in torch.linalg.lu_factor_ex(x)] == [dtype, torch.int32, torch.int32]
    assert x.quantile(torch.tensor([0.3])).dtype is dtype
    assert torch.linalg.matrix_norm(x, 2, dtype=torch.float64).dtype is torch.float64
    with pytest.raises(RuntimeError, match="same dtype"):
        torch.linalg.solve(x, x.float())
    with torch.autocast("cpu", dtype):
        for operands in ((x.triu() + 1, x.float()), (x.triu().float() + 1, x)):
            assert torch.linalg.solve_triangular(*operands, upper=True).dtype is torch.float32


def test_view_as_complex_says_what_to_use():
    with pytest.raises(RuntimeError, match=r"Use torch.view_as_complex\(x.float\(\)\)"):
        torch.view_as_complex(torch.ones(3, 2).bfloat16())
    assert torch.view_as_complex(torch.ones(3, 2).half()).dtype is torch.complex32


def _orthogonal(x):
    weight = torch.nn.init.orthogonal_(x.clone()).float()
    return weight.mT @ weight - torch.eye(weight.shape[1])


BEYOND_THE_SAMPLES = {
    "orthogonal_": (_orthogonal, lambda x: torch.zeros(6, 6)),
    "pca_lowrank": (lambda x: torch.pca_lowrank(x, 6)[1], lambda x: torch.linalg.svdvals(x - x.mean(0))),
    "sparse svd_lowrank": (lambda x: torch.svd_lowrank(x.to_sparse(), 6)[1], torch.linalg.svdvals),
    "LocalResponseNorm": (lambda x: torch.nn.LocalResponseNorm(2)(x.view(1, 3, 4, 4)),) * 2,
    "LPPool3d": (lambda x: torch.nn.LPPool3d(2, 2)(x.view(1, 3, 4, 4)),) * 2,
    "CSR product": (lambda x: x.to_sparse_csr() @ x[:6],) * 2,
    "CSR sum": (lambda x: (x.to_sparse_csr() + x.relu().to_sparse_csr()).to_dense(),) * 2,
    "sparse softmax": (lambda x: torch.sparse.softmax(x.to_sparse(), 1).to_dense(),) * 2,
    "smm": (lambda x: torch.smm(x.to_sparse(), x[:6]).to_dense(),) * 2,
    "irfft of two parts": (lambda x: torch.fft.irfft(torch.complex(x, x.flip(0))),) * 2,
    "quantize": (lambda x: torch.quantize_per_tensor(x, 2**-12, 0, torch.qint32).dequantize(), lambda x: x),
    "lobpcg": (
        lambda x: torch.lobpcg(x[:, 0].abs().diag(), 1)[0],
        lambda x: x[:, 0].abs().max(),
    ),
    "istft": (
        lambda x: torch.istft(
            torch.stft(x.flatten(), 8, window=x[0, :1].abs().expand(8), return_complex=True),
            8,
            window=x[0, :1].abs().expand(8),
        ),
        torch.flatten,
    ),
    **{
        f"antialiased {mode}": (
            lambda x, mode=mode: torch.nn.functional.interpolate(x[None, None], 3, mode=mode, antialias=True),
        )
        * 2
        for mode in ("bilinear", "bicubic")
    },
}


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("name", BEYOND_THE_SAMPLES)
def test_beyond_the_samples(name, is_autocast, dtype):
    (function, oracle), x = BEYOND_THE_SAMPLES[name], torch.randn(8, 6).to(dtype)
    with torch.autocast("cpu", dtype, is_autocast):
        found = function(x)
    wanted = oracle(x.double())
    assert (found - wanted).abs().max() <= 4 * torch.finfo(dtype).eps * wanted.abs().max().clamp(min=1)


def test_a_multivariate_normal_under_autocast(dtype):
    layer, x = torch.nn.Linear(4, 3), torch.randn(5, 4)

    def loss():
        made = distributions.MultivariateNormal(layer(x), torch.eye(3) + 1)
        return made.log_prob(x[:, :3]).mean(), made.rsample()

    with torch.autocast("cpu", dtype):
        found, drawn = loss()
    (found + drawn.sum()).backward()
    assert found.item() == pytest.approx(loss()[0].item(), rel=4 * torch.finfo(dtype).eps)


def test_windows(dtype):
    window = torch.signal.windows.hann(70_000, dtype=dtype, requires_grad=True)
    assert window.is_leaf
    assert window.requires_grad
    assert_near(window.detach(), torch.from_numpy(np.hanning(70_000)), 0.51)


@pytest.mark.parametrize(
    "call",
    [
        torch.linalg.inv,
        torch.fft.fft,
        torch.vmap(torch.fft.fft),
        torch.pca_lowrank,
        lambda x: torch.signal.windows.hann(4, dtype=x.dtype),
    ],
)
def test_after_disable_pytorch_refuses_again(call, dtype):
    x = torch.eye(3, dtype=dtype)
    call(x)
    with hw.disable(), pytest.raises((RuntimeError, ValueError)):
        call(x)


def test_an_exported_program_runs(dtype):
    class Solver(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.inv(x) + torch.fft.fft(x).real

    x = (torch.eye(3) + 1).to(dtype)
    assert torch.equal(torch.export.export(Solver(), (x,)).module()(x), Solver()(x))


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "spectrogram.py"))
    assert capsys.readouterr().out == "440 Hz, amplitude 0.80\n1200 Hz, amplitude 0.30\n"
