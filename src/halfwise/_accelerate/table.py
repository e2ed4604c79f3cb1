"""Every ATen operator that `enable()` serves, as one declaration each, and putting them in place."""

import functools
from collections.abc import Callable
from functools import partial

import torch

from .. import _compile_cache
from .._backends import tabulated
from .._backends.cpu import attention as flash
from .._backends.cpu import convolution
from .._backends.cpu.gemm import Form as Product
from .._backends.cpu.sums import embedding, indexing, layer_norm, sparse
from .._internals import dispatch
from .._internals.operators import OpOverload
from . import attention, elementwise, hooks, lstm, products, sums, widened
from .override import Form, Function, Out, Override, forms

HALF = frozenset((torch.bfloat16, torch.float16))
# Under autocast, a layer that is served above autograd gets float32, and does the casting.
HALF_OR_AUTOCAST = HALF | {torch.float32}


def _special(name: str) -> Override:
    """One of `hw.special`'s functions, whose derivative is ours too."""
    ours = name.removeprefix("special_")
    return Override(
        name, HALF, partial(tabulated.values, name=ours), partial(elementwise.recorded, ours), Out.CAST
    )


def _in_float64(name: str, above_autograd: Function | None = None) -> Override:
    return Override(name, HALF, partial(widened.in_float64, name), above_autograd, Out.CAST, promotes=True)


def _in_float32(name: str, only: Callable[..., bool] | None = None, batched: bool = True) -> Override:
    return Override(name, HALF, partial(widened.in_float32, name, only, batched))


# By what computes them, as the manual lists them.
OVERRIDES = {
    "the [product kernels](#who-computes-a-product)": [
        Override("mm", HALF, partial(products.product, Product.MM), out=Out.PASSED),
        Override("bmm", HALF, partial(products.product, Product.BMM), out=Out.PASSED),
        Override("mv", HALF, partial(products.product, Product.MV), out=Out.PASSED),
        Override("addmm", HALF, partial(products.added, Product.MM), out=Out.PASSED),
        Override("baddbmm", HALF, partial(products.added, Product.BMM), out=Out.PASSED),
        Override("addmv", HALF, partial(products.added, Product.MV), out=Out.PASSED),
        Override("addbmm", HALF, products.addbmm),
    ],
    "the [convolution kernels](#who-computes-a-convolution)": [
        Override("_convolution", HALF, convolution.forward),
        Override("convolution_backward", HALF, convolution.backward),
    ],
    "the [attention kernels](#attention)": [
        Override("scaled_dot_product_attention", HALF, above_autograd=attention.with_dropout),
        Override("_scaled_dot_product_flash_attention_for_cpu", HALF, flash.forward),
        Override("_scaled_dot_product_flash_attention_for_cpu_backward", HALF, flash.backward),
    ],
    "[a product and one fused pass a step](#lstm)": [
        # On both levels, since inference mode passes autograd by.
        Override("lstm.input", HALF_OR_AUTOCAST, lstm.padded, lstm.padded),
        Override("lstm.data", HALF_OR_AUTOCAST, lstm.packed, lstm.packed),
    ],
    "tables, from 16,384 elements up": [
        Override("gelu", HALF, elementwise.gelu),
        Override("gelu_backward", HALF, elementwise.gelu_backward),
        Override("silu", HALF, partial(elementwise.values, elementwise.SILU)),
        Override("silu_backward", HALF, partial(elementwise.gradient, elementwise.SILU)),
        Override("mish", HALF, partial(elementwise.values, elementwise.MISH)),
        Override("mish_backward", HALF, partial(elementwise.gradient, elementwise.MISH)),
        Override("sigmoid", HALF, partial(elementwise.values, elementwise.SIGMOID)),
        Override("tanh", HALF, partial(elementwise.values, elementwise.TANH)),
        Override("erf", HALF, partial(elementwise.values, elementwise.ERF)),
        Override("pow.Tensor_Scalar", {torch.float16}, elementwise.power),
    ],
    "[correctly rounded tables](special.md)": [
        _special("i0"),
        _special("special_i0e"),
        _special("special_i1"),
        _special("special_i1e"),
        _special("special_airy_ai"),
        _special("special_bessel_j0"),
        _special("special_bessel_j1"),
        _special("special_bessel_y0"),
        _special("special_bessel_y1"),
        _special("special_erfcx"),
        _special("special_log_ndtr"),
        _special("special_ndtri"),
        _special("special_modified_bessel_i0"),
        _special("special_modified_bessel_i1"),
        _special("special_modified_bessel_k0"),
        _special("special_modified_bessel_k1"),
        _special("special_scaled_modified_bessel_k0"),
        _special("special_scaled_modified_bessel_k1"),
        _special("special_spherical_bessel_j0"),
    ],
    "PyTorch's float64 kernels, [rounded once](special.md)": [
        _in_float64("special_zeta", widened.recorded_zeta),
        Override("special_zeta.self_scalar", HALF, above_autograd=widened.recorded_zeta, promotes=True),
        _in_float64("special_chebyshev_polynomial_t"),
        _in_float64("special_chebyshev_polynomial_u"),
        _in_float64("special_chebyshev_polynomial_v"),
        _in_float64("special_chebyshev_polynomial_w"),
        _in_float64("special_shifted_chebyshev_polynomial_t"),
        _in_float64("special_shifted_chebyshev_polynomial_u"),
        _in_float64("special_shifted_chebyshev_polynomial_v"),
        _in_float64("special_shifted_chebyshev_polynomial_w"),
        _in_float64("special_hermite_polynomial_h"),
        _in_float64("special_hermite_polynomial_he"),
        _in_float64("special_laguerre_polynomial_l"),
        _in_float64("special_legendre_polynomial_p"),
    ],
    "kernels that [add in float32](numerics.md#long-sums)": [
        Override("native_layer_norm_backward", HALF, layer_norm.layer_norm_backward),
        Override("embedding_dense_backward", HALF, embedding.embedding_backward),
        Override("_embedding_bag_dense_backward", HALF, embedding.bag_backward),
        Override("_index_put_impl_", HALF, indexing.index_put_),  # every form of `index_put` calls it
        Override("put_", HALF, indexing.put_),
        Override("index_add", HALF, indexing.index_add, sums.traced_index_add, Out.PASSED),
        Override("index_reduce", HALF, indexing.index_reduce, out=Out.PASSED),
        Override("unfold_backward", HALF, sums.unfold_backward),
        Override("nll_loss_forward", HALF, partial(sums.nll_loss, "nll_loss_forward")),
        Override("nll_loss2d_forward", HALF, partial(sums.nll_loss, "nll_loss2d_forward")),
        Override("_coalesce", HALF, sparse.coalesce, sparse=True),
        Override("_to_dense", HALF, sparse.to_dense, sparse=True),
    ],
    "float32 operators, in what `torch.compile` traces": [
        Override("index_put", HALF, above_autograd=sums.traced_index_put),
        Override("scatter_add", HALF, above_autograd=sums.traced_scatter_add),
        Override("scatter_add_", HALF, above_autograd=sums.traced_scatter_add_),
    ],
    "PyTorch's float32 kernels, [rounded once](numerics.md#long-sums)": [
        _in_float32("col2im"),
        # Forward too, or the two passes could round a position to different pixels.
        _in_float32("grid_sampler_2d"),
        _in_float32("grid_sampler_2d_backward"),
        _in_float32("grid_sampler_3d"),
        _in_float32("grid_sampler_3d_backward"),
        _in_float32("histc", batched=False),
        _in_float32("segment_reduce", widened.adds_segments, batched=False),
        _in_float32("_trilinear", widened.has_exact_products, batched=False),  # `bilinear` and its backward
        _in_float32("replication_pad1d_backward"),
        _in_float32("replication_pad2d_backward"),
        _in_float32("replication_pad3d_backward"),
        _in_float32("avg_pool2d_backward", partial(widened.windows_overlap, 2)),
        _in_float32("max_pool2d_with_indices_backward", partial(widened.dilated_windows_overlap, 2)),
        _in_float32("max_pool3d_with_indices_backward", partial(widened.dilated_windows_overlap, 3)),
        _in_float32("_adaptive_avg_pool3d"),
        _in_float32("_adaptive_avg_pool2d_backward", partial(widened.pooled_upward, 2)),
        _in_float32("_adaptive_avg_pool3d_backward", partial(widened.pooled_upward, 3)),
        _in_float32("adaptive_max_pool2d_backward", partial(widened.pooled_upward, 2)),
        _in_float32("adaptive_max_pool3d_backward", partial(widened.pooled_upward, 3)),
    ],
}

is_installed = False


@functools.cache
def served() -> dict[OpOverload, tuple[Override, Form]]:
    """Every overload that is served, with its declaration."""
    overrides = [override for group in OVERRIDES.values() for override in group]
    return {form.op: (each, form) for each in overrides for form in forms(each) if any(form[1:])}


def install(wrap: Callable[[OpOverload, Function], Function] = lambda op, function: function) -> None:
    """Hook every operator. It is put off until needed, so that importing halfwise changes nothing."""
    global is_installed
    for op, (override, form) in served().items():
        keys = dispatch.SPARSE_CPU_KEYS if override.sparse else dispatch.DENSE_CPU_KEYS
        levels = (
            (hooks.BELOW_AUTOGRAD, form.function, keys),
            (hooks.ABOVE_AUTOGRAD, form.above_autograd, None),
        )
        for key, function, wanted in levels:
            if function is not None:
                handler = hooks.Handler(wrap(op, function), wanted)
                hooks.set_handler(op, key, override.dtypes, handler, override.promotes)
    _compile_cache.depend_on("enabled", lambda: hooks.active)
    is_installed = True
