"""Each lowered operator on PyTorch's own samples, forward and backward."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.accelerate.samples import databases
from tests.compiler.harness import compiled, doubled, guard_buffers
from tests.scale.full import IS_FULL_SCALE

VIEWS = """
    view expand permute t transpose narrow select squeeze unsqueeze split unbind diagonal unfold as_strided
""".split()
FUNCTIONS = """
    add sub rsub mul div.no_rounding_mode square reciprocal rsqrt neg abs sqrt exp expm1 log log1p sin cos
    erf sigmoid tanh maximum minimum clamp clamp_min clamp_max round floor ceil trunc sign sgn eq ne lt le
    gt ge isnan isinf isposinf isneginf logical_and logical_or logical_xor logical_not bitwise_and
    bitwise_or bitwise_xor bitwise_not where clone half int bool zeros_like ones_like full_like new_zeros
    new_ones new_full fill zeros ones full scalar_tensor arange sum mean amax amin max.reduction_no_dim
    min.reduction_no_dim any all var var_mean __getitem__ index_select gather index_put index_copy
    slice_scatter select_scatter cat stack constant_pad_nd mm bmm addmm baddbmm matmul softmax log_softmax
    logsumexp masked_fill tril triu nan_to_num addcmul addcdiv repeat mv
""".split()
LAYERS = """
    relu silu gelu threshold hardtanh hardswish hardsigmoid leaky_relu elu softplus glu mse_loss embedding
    linear layer_norm group_norm batch_norm rms_norm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    scaled_dot_product_attention
""".split()
NAMES = [*FUNCTIONS, *VIEWS, *(f"nn.functional.{name}" for name in LAYERS)]
SAMPLES = 12 if IS_FULL_SCALE else 3


@functools.cache
def entries():
    return {op.full_name: op for op in databases()[0]}


def outcomes(function, samples):
    outputs = tree_leaves(function(samples))
    leaves = [x for x in tree_leaves(samples) if getattr(x, "requires_grad", False)]
    roots = [x for x in outputs if x.requires_grad]
    upstream = [(torch.arange(x.numel()) % 7 - 2).view(x.shape).to(x.dtype) / 4 for x in roots]
    gradients = torch.autograd.grad(roots, leaves, upstream, materialize_grads=True) if roots else ()
    return [x.detach() for x in (*outputs, *gradients)]


def fresh(samples):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), samples)


@pytest.mark.parametrize("name", NAMES)
def test_an_operator_is_as_close_to_float64_as_in_eager(name, monkeypatch, graphs):
    entry, number = entries()[name], NAMES.index(name)
    dtype = torch.int32 if "bitwise" in name else (torch.bfloat16, torch.float16)[number % 2]
    drawn = entry.sample_inputs("cpu", dtype, requires_grad=entry.supports_autograd and "bitwise" not in name)
    samples = [((each.input, *each.args), each.kwargs) for each in itertools.islice(drawn, 200)]
    samples = [each for each in samples if is_usable(name, *each)]
    samples = samples[:: -max(1, len(samples) // SAMPLES)][:SAMPLES]
    operator = (
        F.scaled_dot_product_attention if "attention" in name else entry.op
    )  # which Dynamo cannot trace

    def function(samples):
        if name in VIEWS:  # of a formula, and into another
            return [
                [-x for x in tree_leaves(operator(x * 2, *rest, **named))] for (x, *rest), named in samples
            ]
        return [operator(*arguments, **options) for arguments, options in samples]

    guard_buffers(monkeypatch, ("start", "end")[number // 2 % 2])
    found = outcomes(compiled(function, fullgraph=False), fresh(samples))
    eager, exact = outcomes(function, fresh(samples)), outcomes(function, doubled(samples))
    assert any(graphs.runs), "nothing ran natively"
    for ours, theirs, wanted in zip(found, eager, exact, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs)
            continue
        is_finite = wanted.to(ours.dtype).isfinite() & theirs.isfinite()
        agrees = (ours == theirs) | (ours.isnan() & theirs.isnan()) | (ours == wanted.to(ours.dtype))
        assert (agrees | is_finite | (ours.isfinite() & wanted.isfinite())).all()
        ours, theirs, wanted = (x.double()[is_finite] for x in (ours, theirs, wanted))
        # Beyond eager's own error: one rounding, and float32's error where terms of size 1 cancel.
        rounding = torch.finfo(dtype).eps * wanted.norm() + 2**-16 * len(wanted) ** 0.5
        assert (ours - wanted).norm() <= (theirs - wanted).norm() + rounding


def is_usable(name, arguments, options):
    """Not one that is random, that rewrites its input, or that Dynamo cannot capture."""
    tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
    if name in ("__getitem__", "index_put") and any(x.dtype is torch.bool for x in tensors):
        return False
    if any(type(x) is not torch.Tensor for x in tensors) or (name == "narrow" and tensors[1:]):
        return False
    return not (options.get("dropout_p") or options.get("max_norm") or options.get("sparse"))
