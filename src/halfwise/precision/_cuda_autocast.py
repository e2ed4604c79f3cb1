"""CUDA's autocast rules for CPU tensors.

The kernels sit on a key of their own, just above the CPU's autocast, and follow that one's switch and
dtype. They are above autograd, which therefore sees the casts, and they see inside composite operators.
"""

import enum
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compile_cache
from .._containers import tensors_in
from .._internals import autocast, dispatch, operators


class Rule(enum.Enum):
    LOWER = "cast the inputs to the region's dtype"
    FLOAT16 = "cast the inputs to float16"
    FLOAT32 = "cast the inputs to float32"
    FLOAT32_RESULT = "pass dtype=float32, unless the caller gave a dtype"
    NORM = "call the overload that takes a dtype, with float32"
    PROMOTE = "cast the inputs to the widest of their dtypes"
    REFUSE = "raise"
    NONE = "cast nothing, though the CPU's autocast would"


# The installed PyTorch says which operators have a rule, but not what it is. The tests compare every entry
# with what that PyTorch does to fake CUDA tensors, and fail if it has a rule that is missing here.
_OPERATORS = {
    Rule.LOWER: """
        addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul
        mm mv prelu
        _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d.input conv_transpose3d.input convolution cudnn_convolution
        cudnn_convolution_transpose
        _thnn_fused_gru_cell _thnn_fused_lstm_cell gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell
        _scaled_dot_product_flash_attention scaled_dot_product_attention
    """,
    Rule.FLOAT32: """
        acos asin cosh erfinv exp expm1 log log10 log1p log2 logsumexp pow.Scalar pow.Tensor_Scalar
        pow.Tensor_Tensor reciprocal rsqrt sinh softplus tan
        group_norm layer_norm native_layer_norm rms_norm
        cdist cosine_similarity dist frobenius_norm.dim nuclear_norm nuclear_norm.dim pdist renorm
        linalg_matrix_sqrth
        binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div l1_loss
        margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d
        poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
        _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
        upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    """,
    Rule.FLOAT32_RESULT: """
        cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int prod
        prod.dim_int softmax.int sum sum.dim_IntList
        cumprod.dimname cumsum.dimname log_softmax.Dimname prod.dim_Dimname softmax.Dimname
        sum.dim_DimnameList
    """,
    Rule.NORM: "norm.Scalar norm.ScalarOpt_dim norm.names_ScalarOpt_dim",
    Rule.PROMOTE: """
        addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
    """,
    Rule.REFUSE: "binary_cross_entropy",
}

RULES = {name: rule for rule, names in _OPERATORS.items() for name in names.split()}

NORMS_WITH_DTYPE = {
    "norm.Scalar": "norm.ScalarOpt_dtype",
    "norm.ScalarOpt_dim": "norm.ScalarOpt_dim_dtype",
    "norm.names_ScalarOpt_dim": "norm.names_ScalarOpt_dim_dtype",
}

# Only builds for a GPU have rules for these, and no CPU tensor reaches them.
GPU_ONLY = frozenset({"_cudnn_rnn", "miopen_rnn"})

# On a GPU these become one cuDNN call, which a CPU never reaches. Autocast casts it to float16, whatever the
# region's dtype: see aten/src/ATen/cudnn/AutocastRNN.cpp.
RECURRENT_LAYERS = tuple(
    f"{layer}.{form}" for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
)


def installed_rules() -> dict[str, Rule]:
    """A rule for each operator that either autocast of this PyTorch touches."""
    on_cuda, on_cpu = map(operators.aten_names_registered_for, ("AutocastCUDA", "AutocastCPU"))
    if unknown := sorted(on_cuda - RULES.keys() - GPU_ONLY):
        warnings.warn(
            f"halfwise does not know CUDA's autocast rule for {', '.join(unknown)} in PyTorch "
            f"{torch.__version__}, and leaves that to the CPU's autocast",
            stacklevel=2,
        )
    return {
        **dict.fromkeys(on_cpu - on_cuda, Rule.NONE),
        **dict.fromkeys(RECURRENT_LAYERS, Rule.FLOAT16),
        **{name: RULES[name] for name in on_cuda & RULES.keys()},
    }


@functools.cache
def install() -> None:
    """Register the kernels, for good. They do nothing in a thread that has not switched their key on."""
    rules = installed_rules()
    everything, aten = dispatch.lasting_library("_"), dispatch.lasting_library("aten")
    everything.fallback(torch.library.fallthrough_kernel, autocast.SPARE_AUTOCAST_KEY)
    for name, rule in rules.items():
        dispatch.register_kernel(
            aten, name, _kernel(name, rule), autocast.SPARE_AUTOCAST_KEY, with_keyset=True
        )
    _compile_cache.depend_on("cuda-autocast", autocast.uses_spare_autocast_key)


def _kernel(name: str, rule: Rule) -> Callable[..., Any]:
    op = operators.aten_operator(name)
    redispatch = dispatch.redispatcher(op)
    call = None if rule is Rule.NONE else _CALLS[rule](name)
    # The CPU's own kernel makes the same casts, through the weight cache that both devices share.
    is_shared = rule is Rule.LOWER and operators.has_kernel(op, "AutocastCPU")

    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        if call is None or not torch.is_autocast_enabled("cpu") or not _any_on_cpu(arguments):
            # Autocast stays on for the operators that this one is made of.
            return redispatch(autocast.below_cpu_autocast(keys), *arguments, **keywords)
        if is_shared and torch.is_autocast_cache_enabled():
            return redispatch(autocast.below_spare_key(keys), *arguments, **keywords)
        with autocast.skip_cpu_autocast():
            return call(*arguments, **keywords)

    return kernel


def _any_on_cpu(arguments: tuple[Any, ...]) -> bool:
    return any(tensor.is_cpu for tensor in tensors_in(arguments))


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_floating_point() and tensor.dtype is not torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if isinstance(value, Tensor) and _is_eligible(value) else value


def _casting(choose: Callable[[str, tuple[Any, ...]], torch.dtype], name: str) -> Callable[..., Any]:
    op = operators.aten_operator(name)

    def call(*arguments: Any, **keywords: Any) -> Any:
        return op(*_cast(list(arguments), choose(name, arguments)), **keywords)

    return call


def _widest(name: str, arguments: tuple[Any, ...]) -> torch.dtype:
    widest = lower = torch.get_autocast_dtype("cpu")
    for tensor in filter(_is_eligible, tensors_in(arguments)):
        if torch.float32 in (widest, tensor.dtype):
            widest = torch.float32
        elif tensor.dtype is not lower:
            raise RuntimeError(
                f"CUDA's autocast to {lower} refuses a {tensor.dtype} argument of {name} "
                "(Unexpected floating ScalarType in at::autocast::prioritize)"
            )
    return widest


def _with_float32_result(name: str) -> Callable[..., Any]:
    op = operators.aten_operator(name)
    position = operators.argument_names(op).index("dtype")

    # The dispatcher leaves out a keyword or a last argument that has its default value, here None.
    def call(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) <= position and keywords.get("dtype") is None and _is_eligible(arguments[0]):
            keywords["dtype"] = torch.float32
        return op(*arguments, **keywords)

    return call


def _norm(name: str) -> Callable[..., Any]:
    defaults = operators.argument_defaults(operators.aten_operator(name))
    op = operators.aten_operator(NORMS_WITH_DTYPE[name])

    def call(x: Tensor, *others: Any) -> Any:
        dtype = torch.float32 if _is_eligible(x) else x.dtype
        return op(x, *others, *defaults[1 + len(others) :], dtype=dtype)

    return call


def _refusing(name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        raise RuntimeError(
            f"{name} and BCELoss are unsafe to autocast, and CUDA's autocast refuses them; pass the logits "
            "to binary_cross_entropy_with_logits or BCEWithLogitsLoss"
        )

    return call


_CALLS: dict[Rule, Callable[[str], Callable[..., Any]]] = {
    Rule.LOWER: functools.partial(_casting, lambda *_: torch.get_autocast_dtype("cpu")),
    Rule.FLOAT16: functools.partial(_casting, lambda *_: torch.float16),
    Rule.FLOAT32: functools.partial(_casting, lambda *_: torch.float32),
    Rule.PROMOTE: functools.partial(_casting, _widest),
    Rule.FLOAT32_RESULT: _with_float32_result,
    Rule.NORM: _norm,
    Rule.REFUSE: _refusing,
}
