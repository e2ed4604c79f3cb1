"""Every ATen operator that `enable()` serves, as one declaration each, and putting them in place."""

import functools
import itertools
from collections.abc import Callable
from functools import partial

import torch

from .. import _compile_cache
from .._backends.cpu import attention as flash
from .._backends.cpu import convolution
from .._backends.cpu.gemm import Form as Product
from .._backends.cpu.lines import reductions
from .._backends.cpu.lines import softmax as softmax_kernels
from .._backends.cpu.norms import channels, layer
from .._backends.cpu.recurrent.cells import Cell
from .._backends.cpu.resampling import launch as resampling
from .._backends.cpu.sums import embedding, indexing
from .._backends.cpu.sums import sparse as sparse_sums
from .._internals import dispatch, operators
from .._internals.operators import OpOverload, aten_operator
from . import (
    attention,
    backward,
    casts,
    channel_norms,
    declare,
    distributions,
    elementwise,
    functional,
    hooks,
    multihead,
    norms,
    optimizers,
    products,
    quantized,
    recurrent,
    refused,
    softmax,
    sparse,
    sums,
    traced_sums,
    training_tools,
    whole,
    widened,
)
from .declare import FLOAT8, HALF, HALF_OR_AUTOCAST
from .functional import Group, in_float32, outside_autocast
from .override import Form, Function, Out, Override, forms
from .whole import Widening

# By what computes them, as the manual lists them.
OVERRIDES = {
    "the [product kernels](acceleration.md#who-computes-a-product)": [
        declare.product("mm", partial(products.product, Product.MM)),
        declare.product("bmm", partial(products.product, Product.BMM)),
        declare.product("mv", partial(products.product, Product.MV)),
        declare.product("addmm", partial(products.added, Product.MM)),
        Override("baddbmm", HALF | FLOAT8, partial(products.added, Product.BMM), out=Out.PASSED),
        declare.product("addmv", partial(products.added, Product.MV)),
        Override("addbmm", HALF, products.addbmm),
        Override("_weight_int8pack_mm", HALF, products.int8_product),
        Override("_scaled_mm", FLOAT8, products.scaled_mm),
    ],
    "the [8-bit casts](acceleration.md#8-bit-types)": [
        Override("_to_copy", FLOAT8 | {torch.int8}, casts.to_copy, backend=hooks.OUTERMOST),
    ],
    "the [convolution kernels](acceleration.md#who-computes-a-convolution)": [
        Override("_convolution", HALF, convolution.forward),
        Override("convolution_backward", HALF, convolution.backward),
    ],
    "the [attention kernels](acceleration.md#attention)": [
        Override(
            "scaled_dot_product_attention", HALF, above_autograd=attention.attend, unrecorded=attention.infer
        ),
        Override("_scaled_dot_product_flash_attention_for_cpu", HALF, flash.forward),
        Override("_scaled_dot_product_flash_attention_for_cpu_backward", HALF, flash.backward),
        Override("_native_multi_head_attention", HALF, multihead.fast_path, backend="CPU NestedTensorCPU"),
    ],
    "[a product and one fused pass a step](acceleration.md#recurrent-layers)": [
        declare.on_both_levels(name, partial(recurrent.serve, aten_operator(name)), HALF_OR_AUTOCAST)
        for name in (f"{cell.value}.{form}" for cell in Cell for form in ("input", "data"))
    ],
    "the [softmax kernels](numerics.md#softmax-and-cross-entropy)": [
        Override("_softmax", HALF, softmax_kernels.softmax, large_only=True),
        Override("_softmax_backward_data", HALF, softmax_kernels.softmax_backward, softmax.traced_backward),
        Override("_log_softmax", HALF, softmax_kernels.log_softmax, softmax.log_softmax),
        declare.on_both_levels("cross_entropy_loss", softmax.cross_entropy),
    ],
    "the [norm kernels](numerics.md#norms)": [
        declare.norm("native_layer_norm", layer.layer_norm)._replace(large_only=True),
        Override("native_layer_norm_backward", HALF, layer.backward),
        declare.on_both_levels("rms_norm", norms.rms_norm),
        Override("group_norm", HALF, above_autograd=channel_norms.group_norm),
        Override("batch_norm", HALF, above_autograd=channel_norms.batch_norm),
        declare.norm("native_group_norm", channels.group_norm),
        Override("native_group_norm_backward", HALF, channels.group_norm_backward),
        declare.norm("native_batch_norm"),
        declare.norm("_native_batch_norm_legit"),
        declare.norm("_native_batch_norm_legit.no_stats"),
        declare.norm("_batch_norm_with_update"),
        Override("native_batch_norm_backward", HALF, channels.batch_norm_backward),
        Override("batch_norm_backward", HALF, channels.batch_norm_backward),
    ],
    "reduction and resampling kernels, from 16,384 elements up": [
        Override("sum.dim_IntList", HALF, reductions.total, out=Out.LEFT),
        Override("dot", HALF, reductions.dot),
        Override(
            "linalg_vector_norm",
            HALF,
            reductions.vector_norm,
            declare.whole_call("linalg_vector_norm", declare.is_other_norm),
        ),
        Override("argmax", HALF, partial(reductions.place_of_extreme, True)),
        Override("argmin", HALF, partial(reductions.place_of_extreme, False)),
        Override("upsample_bilinear2d", HALF, resampling.bilinear),
        Override("upsample_bilinear2d_backward", HALF, resampling.bilinear_backward),
        Override("avg_pool2d", HALF, resampling.average_pool),
        declare.first_of(
            resampling.average_pool_backward,
            declare.in_float32("avg_pool2d_backward", partial(widened.windows_overlap, 2)),
        ),
        Override("_adaptive_avg_pool2d", HALF, resampling.adaptive_pool),
        declare.first_of(
            resampling.adaptive_pool_backward,
            declare.in_float32("_adaptive_avg_pool2d_backward", partial(widened.pooled_upward, 2)),
        ),
    ],
    "tables, from 16,384 elements up": [
        declare.table("gelu", elementwise.gelu),
        declare.table("gelu_backward", elementwise.gelu_backward),
        declare.table("silu", partial(elementwise.values, elementwise.SILU)),
        declare.table("silu_backward", partial(elementwise.gradient, elementwise.SILU)),
        declare.table("mish", partial(elementwise.values, elementwise.MISH)),
        declare.table("mish_backward", partial(elementwise.gradient, elementwise.MISH)),
        declare.saturating("sigmoid", elementwise.SIGMOID),
        declare.saturating("tanh", elementwise.TANH),
        declare.table("erf", partial(elementwise.values, elementwise.ERF)),
        Override("pow.Tensor_Scalar", {torch.float16}, elementwise.power, large_only=True),
    ],
    "[correctly rounded tables](api/special.md)": [
        declare.special("i0"),
        declare.special("special_i0e"),
        declare.special("special_i1"),
        declare.special("special_i1e"),
        declare.special("special_airy_ai"),
        declare.special("special_bessel_j0"),
        declare.special("special_bessel_j1"),
        declare.special("special_bessel_y0"),
        declare.special("special_bessel_y1"),
        declare.special("special_erfcx"),
        declare.special("special_log_ndtr"),
        declare.special("special_ndtri"),
        declare.special("special_modified_bessel_i0"),
        declare.special("special_modified_bessel_i1"),
        declare.special("special_modified_bessel_k0"),
        declare.special("special_modified_bessel_k1"),
        declare.special("special_scaled_modified_bessel_k0"),
        declare.special("special_scaled_modified_bessel_k1"),
        declare.special("special_spherical_bessel_j0"),
    ],
    "PyTorch's float64 kernels, [rounded once](api/special.md)": [
        declare.in_float64("special_zeta", widened.recorded_zeta),
        Override("div.Tensor_mode", HALF, widened.truncated_quotient, out=Out.CAST, promotes=True),
        Override("special_zeta.self_scalar", HALF, above_autograd=widened.recorded_zeta, promotes=True),
        declare.in_float64("special_chebyshev_polynomial_t"),
        declare.in_float64("special_chebyshev_polynomial_u"),
        declare.in_float64("special_chebyshev_polynomial_v"),
        declare.in_float64("special_chebyshev_polynomial_w"),
        declare.in_float64("special_shifted_chebyshev_polynomial_t"),
        declare.in_float64("special_shifted_chebyshev_polynomial_u"),
        declare.in_float64("special_shifted_chebyshev_polynomial_v"),
        declare.in_float64("special_shifted_chebyshev_polynomial_w"),
        declare.in_float64("special_hermite_polynomial_h"),
        declare.in_float64("special_hermite_polynomial_he"),
        declare.in_float64("special_laguerre_polynomial_l"),
        declare.in_float64("special_legendre_polynomial_p"),
    ],
    "kernels that [add in float32](numerics.md#long-sums)": [
        Override("embedding_dense_backward", HALF, embedding.embedding_backward),
        Override("_embedding_bag_dense_backward", HALF, embedding.bag_backward),
        Override("_index_put_impl_", HALF, indexing.index_put_),  # every form of `index_put` calls it
        Override("put_", HALF, indexing.put_),
        Override(
            "index_add",
            HALF,
            indexing.index_add,
            declare.whole_call("index_add", traced_sums.adds_float16),
            Out.PASSED,
        ),
        Override(
            "index_reduce",
            HALF,
            indexing.index_reduce,
            declare.whole_call("index_reduce", declare.needs_wide_reduction),
            Out.PASSED,
        ),
        Override("unfold_backward", HALF, sums.unfold_backward),
        declare.nll_loss("nll_loss_forward"),
        declare.nll_loss("nll_loss2d_forward"),
        Override("_coalesce", HALF, sparse=sparse_sums.coalesce),
        Override("_to_dense", HALF, sparse=sparse_sums.to_dense),
    ],
    "float32 operators, in what `torch.compile` traces": [
        *declare.above_autograd("index_put", traced_sums.accumulates),
        *declare.above_autograd("scatter_add _weight_norm", whole.is_traced),
        declare.in_place("index_put_", "index_put", traced_sums.accumulates, is_served=True),
        declare.in_place("index_add_", "index_add", traced_sums.adds_float16, is_served=True),
        *declare.above_autograd("put", traced_sums.accumulates),
        declare.in_place("put_", "put", traced_sums.accumulates, is_served=True),
        *map(declare.traced_pooling, ("avg_pool2d", "avg_pool3d")),
        # PyTorch's own kernel widens the whole target too.
        declare.in_place("scatter_add_", "scatter_add", whole.is_traced),
        declare.in_place("scatter_reduce_.two", "scatter_reduce.two", declare.is_long_reduction),
        declare.in_place("index_reduce_", "index_reduce", declare.needs_wide_reduction),
    ],
    "PyTorch's float32 kernels, [rounded once](numerics.md#long-sums)": [
        declare.in_float32("col2im"),
        declare.in_float32("glu_backward"),
        # Forward too, or the two passes could round a position to different pixels.
        declare.in_float32("grid_sampler_2d"),
        declare.in_float32("grid_sampler_2d_backward"),
        declare.in_float32("grid_sampler_3d"),
        declare.in_float32("grid_sampler_3d_backward"),
        declare.in_float32("histc", batched=False),
        declare.in_float32("segment_reduce", widened.adds_segments, batched=False),
        declare.in_float32(
            "_trilinear", widened.has_exact_products, batched=False
        ),  # `bilinear` and its backward
        declare.in_float32("replication_pad1d_backward"),
        declare.in_float32("replication_pad2d_backward"),
        declare.in_float32("replication_pad3d_backward"),
        declare.in_float32("max_pool2d_with_indices_backward", partial(widened.dilated_windows_overlap, 2)),
        declare.in_float32("max_pool3d_with_indices_backward", partial(widened.dilated_windows_overlap, 3)),
        declare.in_float32("_adaptive_avg_pool3d"),
        declare.in_float32("_adaptive_avg_pool3d_backward", partial(widened.pooled_upward, 3)),
        declare.in_float32("adaptive_max_pool2d_backward", partial(widened.pooled_upward, 2)),
        declare.in_float32("adaptive_max_pool3d_backward", partial(widened.pooled_upward, 3)),
        Override(
            "_sparse_sparse_matmul",
            HALF,
            sparse=declare.sparse_product("_sparse_sparse_matmul"),
        ),
        Override("hspmm", HALF, sparse=declare.sparse_product("hspmm")),
        Override("add.out", HALF, sparse.add, backend="SparseCPU SparseCsrCPU"),
    ],
    "PyTorch's float32 or float64 operators, [as a whole](numerics.md#calls-that-are-widened)": [
        *declare.as_a_whole(
            "logsumexp prod prod.dim_int cumprod nanmean dist linalg_cross linalg_vecdot addr"
        ),
        *declare.as_a_whole(
            "trapezoid.x trapezoid.dx cumulative_trapezoid.x cumulative_trapezoid.dx mvlgamma"
        ),
        *declare.as_a_whole("gradient.scalarint gradient.scalararray gradient.array gradient.scalarrayint"),
        *declare.as_a_whole("gradient.scalarrayarray gradient.tensorarrayint gradient.tensorarray"),
        *declare.as_a_whole("trapz.x trapz.dx renorm special_ndtr"),
        *declare.as_a_whole("linalg_norm", declare.is_other_norm),
        *declare.as_a_whole("cosine_similarity pairwise_distance nansum"),
        *declare.as_a_whole("cov affine_grid_generator", declare.keeps_its_dtype),
        # In float64, since its derivative cancels where a correlation is near 1.
        *declare.as_a_whole("corrcoef", declare.keeps_its_dtype, torch.float64),
        *declare.as_a_whole("histogram.bins_tensor _histogramdd_from_bin_tensors"),
        *declare.as_a_whole(
            "kl_div mse_loss l1_loss huber_loss smooth_l1_loss soft_margin_loss poisson_nll_loss"
        ),
        *declare.as_a_whole("binary_cross_entropy binary_cross_entropy_with_logits margin_ranking_loss"),
        *declare.as_a_whole("hinge_embedding_loss cosine_embedding_loss triplet_margin_loss"),
        *declare.as_a_whole("scatter_reduce.two", declare.is_long_reduction),
        # In float64, since it cancels, and the precision flags may round the factors of a float32 product.
        *declare.as_a_whole("linalg_matrix_exp", wide=torch.float64),
        *declare.each_whole("cdist", Widening(around=widened.distances)),
        Override("linspace.out", HALF, partial(widened.spaced, torch.linspace), backend="CPU"),
        Override("logspace.out", HALF, partial(widened.spaced, torch.logspace), backend="CPU"),
        *declare.factories("hamming_window hamming_window.periodic hamming_window.periodic_alpha"),
        *declare.factories("hamming_window.periodic_alpha_beta hann_window hann_window.periodic"),
        *declare.factories(
            "bartlett_window bartlett_window.periodic blackman_window blackman_window.periodic"
        ),
        *declare.factories("kaiser_window kaiser_window.periodic kaiser_window.beta"),
    ],
    "the same, where a derivative is taken": [
        *declare.above_autograd("xlogy.Tensor special_xlog1py"),
        *declare.above_autograd("var.correction std.correction var_mean.correction std_mean.correction"),
        *declare.above_autograd("reciprocal pow.Tensor_Tensor tan atan2 acosh erfinv logit sinc expm1"),
        *declare.above_autograd(
            "polygamma digamma logaddexp logaddexp2 logcumsumexp asinh atanh erfc exp2 log10"
        ),
    ],
    "linear algebra, in float32": refused.LINEAR_ALGEBRA,
    "transforms and complex numbers, in float32": refused.TRANSFORMS,
    "layers and losses, in float32": refused.LAYERS,
    "statistics and quantizing, in float32": refused.STATISTICS,
    "sparse operators, in float32": refused.SPARSE,
    "random samples, in float32": refused.SAMPLING,
    "an error that says what to use": [refused.VIEW_AS_COMPLEX],
}

# Served as a whole too. PyTorch writes them in Python.
FUNCTIONS = [
    Group(
        torch.nn.functional,
        "kl_div gaussian_nll_loss multilabel_soft_margin_loss normalize tanhshrink softsign",
    ),
    Group(torch.nn.functional, "lp_pool1d lp_pool2d lp_pool3d local_response_norm"),
    Group(torch.masked, "sum prod mean var std normalize"),
    Group(torch.nn.functional, "multi_head_attention_forward", multihead.with_weights),
    Group(torch.nn.utils, "clip_grad_norm_", training_tools.clip_grad_norm),
    Group(torch.nn.utils, "clip_grads_with_norm_", training_tools.clip_grads_with_norm),
    Group(torch.optim.swa_utils, "update_bn", training_tools.update_bn),
    Group(torch.Tensor, "__rdiv__"),  # `2 / x`
    Group(torch, "svd_lowrank pca_lowrank", in_float32(Widening(outside_autocast, is_refused=True))),
    Group(torch, "lobpcg", in_float32(Widening(is_refused=True))),
    Group(torch, "stft", in_float32(Widening(whole.is_differentiated))),  # the padding's backward adds
    Group(torch.distributions.utils, "probs_to_logits", distributions.logits),
    # The other windows call these.
    Group(
        torch.signal.windows,
        "general_cosine bartlett blackman cosine exponential gaussian kaiser",
        functional.made_in_float32,
    ),
]

is_installed = False


@functools.cache
def served() -> dict[OpOverload, tuple[Override, Form]]:
    """Every overload that is served, with its declaration. Those that this PyTorch lacks are left out."""
    found: dict[OpOverload, tuple[Override, Form]] = {}
    for override in itertools.chain(*OVERRIDES.values()):
        for form in forms(override) if operators.exists(override.name) else ():
            if form.op in found:  # each declaration serves it on a level of its own
                first, earlier = found[form.op]
                found[form.op] = (
                    first,
                    Form._make(one or other for one, other in zip(earlier, form, strict=True)),
                )
            elif any(form[1:]):
                found[form.op] = override, form
    return found


@hooks.setting_handlers()
def install(wrap: Callable[[OpOverload, Function], Function] = lambda op, function: function) -> None:
    """Hook every operator. It is put off until needed, so that importing halfwise changes nothing."""
    global is_installed
    for op, (override, form) in served().items():
        below, above, on_sparse = (function and wrap(op, function) for function in form[1:])
        unrecorded = override.unrecorded and wrap(op, override.unrecorded)
        upper = hooks.Handler(above, None, large_only=override.large_only, unrecorded=unrecorded)
        handlers = {hooks.ABOVE_AUTOGRAD: upper}
        if override.backend:
            keys = dispatch.OUTERMOST_CAST_KEYS if override.backend == hooks.OUTERMOST else None
            handlers |= dict.fromkeys(override.backend.split(), hooks.Handler(below, keys))
        else:
            keys = None if override.out is Out.WHOLE else dispatch.DENSE_CPU_KEYS
            handlers[hooks.BELOW_AUTOGRAD] = hooks.Handler(
                below, keys, sparse=on_sparse, large_only=override.large_only
            )
        if above and override.function is override.above_autograd and operators.is_decomposed_by_vmap(op):
            handlers[hooks.IN_VMAP] = hooks.Handler(above, None)
        for key, handler in handlers.items():
            if handler.function or handler.sparse:
                hooks.set_handler(op, key, override.dtypes, handler, override.promotes)
    if not is_installed:
        for group in FUNCTIONS:
            group.install()
        backward.install()
        distributions.install()
        optimizers.install()
        quantized.install()
    _compile_cache.depend_on("enabled", lambda: hooks.active)
    is_installed = True
