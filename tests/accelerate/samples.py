"""PyTorch's own samples of operators (`op_db`) and modules (`module_db`), and which reach what we serve."""

import functools
import itertools
import math
import random

import hypothesis
import torch

from halfwise._accelerate import refused, table
from halfwise._backends.cpu.recurrent.cells import Cell
from halfwise._internals.operators import has_kernel

# An override is tested on op_db's samples of its name, forward or backward. These have other names there.
_NAMES_IN_OP_DB = {
    "convolution_backward": " ".join(f"conv{form}{n}d" for form in ("", "_transpose") for n in "123"),
    "_scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
    "pow.Tensor_Scalar": "square",
    "embedding_dense_backward": "embedding",
    "_embedding_bag_dense_backward": "embedding_bag",
    "_index_put_impl_": "__getitem__ index_put",
    "put_": "put take",
    "index_add": "index_add index_select",
    "unfold_backward": "unfold",
    "col2im": "nn.functional.unfold",
    "segment_reduce": "_segment_reduce",
    "_trilinear": "bilinear",
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), "nll_loss"),
    **{f"grid_sampler_{n}d": "grid_sample" for n in "23"},
    **{f"replication_pad{n}d_backward": "pad" for n in "123"},
    "_softmax_backward_data": "softmax",
    "cross_entropy_loss": "cross_entropy",
    "_native_batch_norm_legit": "_native_batch_norm_legit",
    "_batch_norm_with_update": "_batch_norm_with_update",
    "batch_norm_backward": "_batch_norm_with_update",
    "native_group_norm": "group_norm",
    "upsample_bilinear2d": "upsample_bilinear",
    "_histogramdd_from_bin_tensors": "histogramdd",
    "linalg_matrix_exp": "matrix_exp",
    **{f"max_pool{n}d_with_indices_backward": f"max_pool{n}d" for n in "23"},
}
# Overrides that no sample in op_db reaches: the file that tests each.
ELSEWHERE = {
    "_native_multi_head_attention": "tests/accelerate/test_multihead.py",
    "_convolution": "tests/accelerate/test_convolution.py",  # the samples reach it where no mode sees it
    **{
        f"{cell.value}.{form}": "tests/accelerate/test_recurrent.py"
        for cell in Cell
        for form in ("input", "data")
    },
    **dict.fromkeys(
        (
            *("_sparse_sparse_matmul", "hspmm", "add.out", "affine_grid_generator", "_weight_norm"),
            *(override.name for override, _ in table.served().values() if "_window" in override.name),
        ),
        "tests/sweep/layers.py",
    ),
    "scaled_dot_product_attention": "tests/accelerate/test_attention.py",  # with dropout
    **dict.fromkeys(("_weight_int8pack_mm", "_scaled_mm", "_to_copy"), "tests/quantized/test_enable.py"),
    "_coalesce": "tests/accelerate/test_sums_others.py",
    "_to_dense": "tests/accelerate/test_sums_others.py",
    "special_zeta.self_scalar": "tests/special/test_enable.py",
    **dict.fromkeys((override.name for override in refused.ALL), "tests/coverage/test_everything.py"),
}


def _names_in_op_db(name):
    stem = name.partition(".")[0].removesuffix("_backward")
    usual = stem.strip("_").replace("special_", "special.").replace("linalg_", "linalg.")
    return _NAMES_IN_OP_DB.get(name, _NAMES_IN_OP_DB.get(stem, usual)).split()


def _overloads_by_sample():
    overloads = {"matmul": set(), "einsum": set(), "linear": set()}  # composites of products
    for op, (override, form) in table.served().items():
        for name in () if override.name in ELSEWHERE else _names_in_op_db(override.name):
            required = overloads.setdefault(name, set())
            # No dispatch mode sees a composite operator, nor what a factory calls.
            if form.function and not (has_kernel(op, "CompositeImplicitAutograd") or override.backend):
                required.add(op.name().removeprefix("aten::"))
    return overloads


# By a name in op_db, with all its variants: the overloads, as `mm.out`, that its samples must reach.
SAMPLES = _overloads_by_sample()


@functools.cache
def databases():
    """Imported late, since it takes seconds. It freezes PyTorch's flags and loads a Hypothesis profile."""
    flags = torch.backends.flags_frozen.__globals__
    unfrozen = flags["__allow_nonbracketed_mutation_flag"]
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    flags["__allow_nonbracketed_mutation_flag"] = unfrozen
    hypothesis.settings.load_profile("seeded")
    return op_db, module_db


def modules():
    return databases()[1]


def variants(name):
    for full_name in (name, f"nn.functional.{name}"):
        if found := [info for info in databases()[0] if info.name == full_name]:
            return found
    raise AssertionError(f"op_db has no {name}: add its name there to _NAMES_IN_OP_DB")


def samples(info, dtype, most):
    """A seeded choice, or with `most` 0 all. Every other one has gaps between its elements."""
    made = info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd)
    everything = list(itertools.islice(made, 20 * most or None))
    chosen = random.Random(0).sample(everything, min(len(everything), most or math.inf))
    return [sample.noncontiguous() if number % 2 else sample for number, sample in enumerate(chosen)]
