"""Operators that PyTorch refuses in half, and that `enable()` computes in float32."""

import functools

import torch
import torch.nn.functional as F
from torch import fft, linalg

from ..audit import peak_allocated
from ..case import DTYPES, OURS, Case, Table
from ..processes import enabled, never_enabled
from .sums import FLOAT32

normal = torch.randn


def positive_definite(*shape):
    x = normal(shape)
    return x @ x.mT / shape[-1] + torch.eye(shape[-1])


def above_one(*shape):
    return torch.rand(shape) + 1


def ctc(x):
    steps, batch, classes = x.shape
    targets = torch.arange(batch * 40).view(batch, 40) % (classes - 1) + 1
    return F.ctc_loss(x, targets, [steps] * batch, [40] * batch)


def spectrogram(x):
    return torch.stft(x, 400, 160, window=torch.hann_window(400, dtype=x.dtype), return_complex=True)


def resized(x):
    return F.interpolate(x, (224, 224), mode="bilinear", antialias=True)


def sampled(x):
    return torch.sparse.sampled_addmm(_band(len(x), x.dtype), x, x.mT)


@functools.cache
def _band(size, dtype):
    return torch.ones(size, size, dtype=dtype).triu().tril(64).to_sparse_csr()


# Each row is a function, what makes its input, and that input's shape.
FAMILIES = {
    "Linear algebra": {
        "inv": (linalg.inv, positive_definite, (512, 512)),
        "inv of a batch": (linalg.inv, positive_definite, (4096, 32, 32)),
        "solve": (lambda a: linalg.solve(a, a[..., :16]), positive_definite, (1024, 1024)),
        "cholesky": (linalg.cholesky, positive_definite, (1024, 1024)),
        "cholesky of a batch": (linalg.cholesky, positive_definite, (1024, 64, 64)),
        "slogdet of a batch": (linalg.slogdet, positive_definite, (4096, 32, 32)),
        "QR": (linalg.qr, normal, (1024, 256)),
        "SVD": (functools.partial(linalg.svd, full_matrices=False), normal, (512, 256)),
        "eigh": (linalg.eigh, positive_definite, (256, 256)),
        "pinv": (linalg.pinv, normal, (512, 256)),
        "pinv, of low rank": (
            linalg.pinv,
            lambda rows, columns: normal(rows, 16) @ normal(16, columns),
            (512, 256),
        ),
        "lstsq": (lambda a: linalg.lstsq(a[:, 1:], a[:, :1]), normal, (4096, 128)),
    },
    "Transforms": {
        "rfft": (fft.rfft, normal, (2048, 1024)),
        "rfft of a large batch": (fft.rfft, normal, (16384, 1024)),
        "fft2": (fft.fft2, normal, (64, 256, 256)),
        "stft": (spectrogram, normal, (32, 160_000)),
        "polar": (lambda x: torch.polar(x, x), normal, (1024, 1024)),
        "Kaiser window": (lambda x: torch.signal.windows.kaiser(len(x), dtype=x.dtype), normal, (1 << 20,)),
    },
    "Layers and losses": {
        "antialiased resizing": (resized, normal, (16, 3, 512, 512)),
        "avg_pool3d": (lambda x: F.avg_pool3d(x, 2), normal, (8, 16, 32, 32, 32)),
        "ctc_loss": (ctc, lambda *shape: normal(shape).log_softmax(-1), (200, 32, 64)),
        "multi_margin_loss": (lambda x: F.multi_margin_loss(x, torch.arange(len(x))), normal, (2048, 2048)),
        "cdist": (lambda x: torch.cdist(x, x), normal, (1024, 256)),
        "pdist": (F.pdist, normal, (512, 256)),
    },
    "Statistics and sampling": {
        "quantile": (lambda x: x.quantile(0.9, -1), normal, (4096, 1024)),
        "histogram": (lambda x: torch.histogram(x, 100), normal, (1 << 20,)),
        "sampled_addmm": (sampled, normal, (2048, 256)),
        "Gamma": (lambda x: torch.distributions.Gamma(x, x).sample(), above_one, (1 << 16,)),
        "Dirichlet": (lambda x: torch.distributions.Dirichlet(x).sample(), above_one, (4096, 16)),
    },
}
ROWS = {name: row for family in FAMILIES.values() for name, row in family.items()}
TRAINED = [
    "solve",
    "inv of a batch",
    "cholesky",
    "rfft",
    "stft",
    "antialiased resizing",
    "avg_pool3d",
    "ctc_loss",
]
BATCHED = [
    "inv of a batch",
    "cholesky of a batch",
    "slogdet of a batch",
    "rfft of a large batch",
    "fft2",
    "stft",
]
BATCHED += ["antialiased resizing", "avg_pool3d", "quantile"]


def both_passes(function, x):
    y = function(x)
    return torch.autograd.grad(y, x, torch.ones_like(y))


def calls(name, dtype, with_backward=False):
    """Its title, and the call in `dtype` and in float32, on the same values."""
    function, make, shape = ROWS[name]
    torch.manual_seed(0)
    x = make(*shape).to(dtype)
    function = functools.partial(both_passes, function) if with_backward else function
    inputs = (each.requires_grad_(with_backward) for each in (x, x.float()))
    return f"{name}, {'×'.join(map(str, shape))}", *(functools.partial(function, each) for each in inputs)


def timed(names, with_backward=False):
    for name in names:
        for dtype_name, dtype in DTYPES.items():
            title, half, single = calls(name, dtype, with_backward)
            yield Case(f"{title}, {dtype_name}", {OURS: enabled(half), FLOAT32: single})


def _peak_mebibytes(call):
    return (call.args[-1].nbytes + peak_allocated(call)[1]) / 2**20


def peaks(names, with_backward=False):
    for name in names:
        title, half, single = calls(name, torch.bfloat16, with_backward)
        children = {OURS: enabled(half), FLOAT32: never_enabled(single)}
        yield Case(title, {}, measured={who: each.apply(_peak_mebibytes) for who, each in children.items()})


def tables():
    for family, names in FAMILIES.items():
        yield Table(family, timed(names), {FLOAT32: 0.85})
    yield Table("Forward and backward", timed(TRAINED, True), {FLOAT32: 0.85})
    yield Table("Peak memory of a batch, its input included", peaks(BATCHED), {FLOAT32: 1.0}, unit="MiB")
    trained = [name for name in TRAINED if name in BATCHED]
    yield Table("Peak memory of a batch, with backward", peaks(trained, True), {FLOAT32: 1.0}, unit="MiB")
