"""The operators that PyTorch refuses in half, as one line for each group that is served alike."""

from functools import partial
from typing import Any

import torch

from .._internals.dispatch import without_autocast
from .._internals.operators import aten_operator
from . import batches, declare, sampling, tolerances, whole, widened
from .declare import HALF, HALF_OR_AUTOCAST
from .override import Function, Out, Override
from .whole import Widening

_MATRIX, _VECTOR = 2, 1
# `torch.complex` makes complex32 of float16.
_OR_COMPLEX = HALF | {torch.complex32}


def _served(names: str, batched: Any = None, dtypes: Any = HALF, **settings: Any) -> list[Override]:
    return declare.each_whole(names, Widening(batched=batched, is_refused=True, **settings), dtypes)


def _of_several(names: str, batched: Any = None, **settings: Any) -> list[Override]:
    """Under autocast, the first operand may be float32 beside a half one."""
    return _served(names, batched, HALF_OR_AUTOCAST, only=_may_have_half, **settings)


def _may_have_half(x: torch.Tensor, *others: Any, **keywords: Any) -> bool:
    return x.dtype in HALF or torch.is_autocast_enabled("cpu")


def _pinv(half: Function, x: torch.Tensor, **keywords: Any) -> Any:
    """Autocast gives a float32 matrix a half inverse, and PyTorch's backward then raises."""
    if x.dtype in HALF:
        return half(x, **keywords)
    if not (torch.is_autocast_enabled("cpu") and whole.is_differentiated(x)):
        return None
    with without_autocast():
        return torch.linalg.pinv(x, **keywords).to(torch.get_autocast_dtype("cpu"))


def _needs_singular_values(x: torch.Tensor, order: Any = "fro", *others: Any, **keywords: Any) -> bool:
    return order in (2, -2, "nuc") or declare.is_other_norm(x, order)


def _is_no_single_product(x: torch.Tensor, power: int) -> bool:
    return power < 0 or (power > 2 and declare.keeps_its_dtype(x))


def _refuse_view(x: torch.Tensor) -> None:
    raise RuntimeError(
        "halfwise: view_as_complex cannot view a bfloat16 tensor, since no complex dtype has bfloat16 parts. "
        "Use torch.view_as_complex(x.float()), or torch.complex(x[..., 0], x[..., 1])."
    )


_WITH_TOLERANCE = Widening(
    batched=batches.of_ranks(_MATRIX), around=tolerances.pinv_or_rank, is_refused=True, follows_first=True
)
_PINV = partial(_pinv, partial(_WITH_TOLERANCE.call, aten_operator("linalg_pinv.atol_rtol_tensor")))

LINEAR_ALGEBRA = [
    *_served("linalg_inv_ex linalg_cholesky_ex cholesky cholesky_inverse", batches.of_ranks(_MATRIX)),
    *_served("linalg_det linalg_slogdet logdet linalg_cond linalg_cond.p_str", batches.of_ranks(_MATRIX)),
    *_served("linalg_lu linalg_lu_factor_ex linalg_ldl_factor_ex linalg_qr geqrf", batches.of_ranks(_MATRIX)),
    *_served("_linalg_svd _linalg_eigh linalg_eig linalg_eigvals", batches.of_ranks(_MATRIX)),
    *_served("linalg_polar linalg_matrix_sqrth", batches.of_ranks(_MATRIX)),
    *_of_several(
        "cholesky_solve triangular_solve linalg_solve_triangular", batches.of_ranks(_MATRIX, _MATRIX)
    ),
    *_of_several("linalg_solve_ex", batches.of_solutions),
    *_of_several("linalg_lu_solve linalg_ldl_solve ormqr", batches.of_ranks(_MATRIX, _VECTOR, _MATRIX)),
    *_of_several("linalg_householder_product", batches.of_ranks(_MATRIX, _VECTOR)),
    *_served("linalg_vander", batches.of_ranks(_VECTOR)),
    *_of_several("linalg_lstsq", batches.of_solutions, around=tolerances.lstsq),
    *declare.each_whole("linalg_pinv.atol_rtol_float", _WITH_TOLERANCE),
    Override("linalg_pinv.atol_rtol_tensor", HALF_OR_AUTOCAST, _PINV, _PINV, Out.WHOLE),
    *declare.each_whole(
        "linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor", _WITH_TOLERANCE
    ),
    *_served("linalg_matrix_rank linalg_matrix_rank.tol_tensor", follows_first=True),
    *_served("linalg_matrix_norm linalg_matrix_norm.str_ord", only=_needs_singular_values),
    *_served("linalg_matrix_power", batches.of_ranks(_MATRIX), only=_is_no_single_product),
]

TRANSFORMS = [
    *(
        each
        for suffix, count in (("", 1), ("2", 2), ("n", None))
        for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
        for each in _served(f"fft_{kind}{suffix}", batches.transformed(count), _OR_COMPLEX)
    ),
    *_served("stft stft.center", batches.of_signals, follows_first=True),
    *_served("istft", dtypes={torch.complex32}, follows_first=True),
    *_of_several("polar"),
    *_served("complex", dtypes={torch.bfloat16}),
]

_ANTIALIASED = [f"_upsample_{mode}2d_aa" for mode in ("bilinear", "bicubic", "lanczos")]

LAYERS = [
    *map(declare.in_float32, ["avg_pool3d", "avg_pool3d_backward", "_upsample_inter_area2d", *_ANTIALIASED]),
    *(
        Override(f"{name}_backward", HALF, partial(widened.resized_backward, f"{name}_backward"))
        for name in _ANTIALIASED
    ),
    *_served(
        "ctc_loss.IntList ctc_loss.Tensor multi_margin_loss multilabel_margin_loss_forward _pdist_forward"
    ),
    *_served("rrelu", dtypes={torch.float16}),
]

STATISTICS = [
    *_served(
        "quantile quantile.scalar nanquantile nanquantile.scalar", batches.of_quantiles, follows_first=True
    ),
    *_served("histogram.bin_ct _histogramdd_bin_edges _histogramdd_from_bin_cts"),
    *_served("trace"),  # only older releases refuse it
    *_served("quantize_per_tensor quantize_per_tensor_dynamic quantize_per_channel", follows_first=True),
]

SPARSE = [
    *_of_several("sparse_sampled_addmm"),
    *_served("smm sspaddmm _sparse_softmax _sparse_log_softmax"),
]

SAMPLING = [
    *_served("_standard_gamma", around=sampling.positive),
    *_served("_sample_dirichlet", around=sampling.on_the_simplex),
    *_served("_dirichlet_grad _standard_gamma_grad binomial"),
]

VIEW_AS_COMPLEX = Override("view_as_complex", {torch.bfloat16}, _refuse_view)

ALL = [*LINEAR_ALGEBRA, *TRANSFORMS, *LAYERS, *STATISTICS, *SPARSE, *SAMPLING, VIEW_AS_COMPLEX]
