"""What CUDA's autocast does to each ATen operator.

The installed PyTorch says which operators have a rule, but not what it is. The tests compare every entry
with what that PyTorch does to fake CUDA tensors, and fail if it has a rule that is missing here.
"""

import enum


class Rule(enum.Enum):
    LOWER = "cast the inputs to the region's dtype"
    FLOAT32 = "cast the inputs to float32"
    FLOAT32_RESULT = "pass dtype=float32, unless the caller gave a dtype"
    NORM = "call the overload that takes a dtype, with float32"
    PROMOTE = "cast the inputs to the widest of their dtypes"
    REFUSE = "raise"
    NONE = "cast nothing, though the CPU's autocast would"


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

# On a GPU these become one cuDNN call, which autocast lowers as a whole. A CPU never reaches that call.
RECURRENT_LAYERS = tuple(
    f"{layer}.{form}" for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
)
