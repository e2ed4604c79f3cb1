"""PyTorch's own samples of operators (`op_db`) and modules (`module_db`), and which reach what we serve."""

import functools
import itertools
import math
import random

import hypothesis
import torch

_UNARY = ["i0e", "i1", "i1e", "airy_ai", "ndtri", "log_ndtr", "erfcx", "spherical_bessel_j0"]
_UNARY += [f"bessel_{kind}{order}" for kind in "jy" for order in "01"]
_UNARY += [f"modified_bessel_{kind}{order}" for kind in "ik" for order in "01"]
_UNARY += [f"scaled_modified_bessel_k{order}" for order in "01"]
_BINARY = ["zeta", "hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l"]
_BINARY += ["legendre_polynomial_p"]
_BINARY += [f"{shifted}chebyshev_polynomial_{kind}" for shifted in ("", "shifted_") for kind in "tuvw"]

# By a name in op_db, with all its variants: the ATen operators that its samples must reach, forward or
# backward. An operator's name stands for its `out` and in-place forms too.
SAMPLES = {
    **{name: name for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "addbmm", "i0")},
    **{f"special.{name}": f"special_{name}" for name in (*_UNARY, *_BINARY)},
    "matmul": "",
    "einsum": "",
    "nn.functional.linear": "",
    "nn.functional.bilinear": "_trilinear",
    "nn.functional.scaled_dot_product_attention": (
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"
    ),
    **{f"nn.functional.{name}": f"{name} {name}_backward" for name in ("gelu", "silu", "mish")},
    **{name: name for name in ("sigmoid", "tanh", "erf")},
    "square": "pow",
    **{f"nn.functional.conv{form}{n}d": "convolution_backward" for form in ("", "_transpose") for n in "123"},
    "native_layer_norm": "native_layer_norm_backward",
    "nn.functional.embedding": "embedding_dense_backward",
    "nn.functional.embedding_bag": "_embedding_bag_dense_backward",
    "__getitem__": "_index_put_impl",
    "index_put": "index_put _index_put_impl",
    "scatter_add": "scatter_add",
    "index_add": "index_add",
    "index_select": "index_add",
    "index_reduce": "index_reduce",
    "put": "put",
    "take": "put",
    "unfold": "unfold_backward",
    "histc": "histc",
    "_segment_reduce": "segment_reduce",
    "nn.functional.unfold": "col2im",
    "nn.functional.nll_loss": "nll_loss_forward nll_loss2d_forward",
    "nn.functional.pad": "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
    "nn.functional.grid_sample": (
        "grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward"
    ),
    "nn.functional.avg_pool2d": "avg_pool2d_backward",
    "nn.functional.max_pool2d": "max_pool2d_with_indices_backward",
    "nn.functional.max_pool3d": "max_pool3d_with_indices_backward",
    "nn.functional.adaptive_avg_pool2d": "_adaptive_avg_pool2d_backward",
    "nn.functional.adaptive_avg_pool3d": "_adaptive_avg_pool3d _adaptive_avg_pool3d_backward",
    "nn.functional.adaptive_max_pool2d": "adaptive_max_pool2d_backward",
    "nn.functional.adaptive_max_pool3d": "adaptive_max_pool3d_backward",
}

# Operators, or single overloads, that no sample in op_db reaches: the file that tests each.
ELSEWHERE = {
    "_convolution": "tests/accelerate/test_convolution.py",  # the samples reach it where no mode sees it
    "lstm": "tests/accelerate/test_lstm.py",
    "scaled_dot_product_attention": "tests/accelerate/test_attention.py",  # with dropout
    "_coalesce": "tests/accelerate/test_sums_others.py",
    "_to_dense": "tests/accelerate/test_sums_others.py",
    "special_zeta.self_scalar": "tests/special/test_enable.py",
}


@functools.cache
def _databases():
    """Imported late, since it takes seconds. It freezes PyTorch's flags and loads a Hypothesis profile."""
    flags = torch.backends.flags_frozen.__globals__
    unfrozen = flags["__allow_nonbracketed_mutation_flag"]
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    flags["__allow_nonbracketed_mutation_flag"] = unfrozen
    hypothesis.settings.load_profile("seeded")
    return op_db, module_db


def modules():
    return _databases()[1]


def variants(name):
    found = [info for info in _databases()[0] if info.name == name]
    assert found, f"op_db has no {name}"
    return found


def samples(info, dtype, most):
    """A seeded choice, or with `most` 0 all. Every other one has gaps between its elements."""
    made = info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd)
    everything = list(itertools.islice(made, 20 * most or None))
    chosen = random.Random(0).sample(everything, min(len(everything), most or math.inf))
    return [sample.noncontiguous() if number % 2 else sample for number, sample in enumerate(chosen)]
