"""The functions that refuse a mix of float32 and half, by kind. All others promote by themselves."""

import enum
from typing import Any

import torch
from torch.nn import functional

from .._ops.matmul import linear_op, matmul_op
from .._ops.mlp import mlp_op


class Rule(enum.Enum):
    LAYER = "the weight, which is the second argument, decides"
    PRODUCT = "the parameters among the operands decide; without any, float32"
    ATTENTION = "float32, except that a CPU takes a float32 mask as it is"
    NORM = "computed in float32, where the input fits, and returned in the dtype of the weight"
    UPDATE = "the destination, which is the first argument, decides"
    PROMOTE = "float32"


_NAMES = {
    Rule.LAYER: "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc "
    "convolution",
    Rule.PRODUCT: "matmul __matmul__ __rmatmul__ mm bmm addmm baddbmm addbmm einsum tensordot bilinear "
    "multi_head_attention_forward lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell "
    "grouped_mm _grouped_mm",
    Rule.ATTENTION: "scaled_dot_product_attention",
    Rule.NORM: "layer_norm group_norm rms_norm batch_norm instance_norm",
    Rule.UPDATE: "__setitem__ index_put_ index_add_ index_copy_ index_reduce_ scatter_ scatter_add_ "
    "scatter_reduce_ masked_scatter_ put_ lerp_ addmm_ baddbmm_ addbmm_ addmv_",
    Rule.PROMOTE: "mv addmv dot vdot inner vecdot multi_dot cross lerp prelu embedding_bag grid_sample cdist "
    "complex polar heaviside index_put index_add index_copy index_reduce scatter scatter_add scatter_reduce "
    "masked_scatter put meshgrid isclose allclose binary_cross_entropy binary_cross_entropy_with_logits "
    "cross_entropy nll_loss mse_loss smooth_l1_loss huber_loss",
}

RULES: dict[Any, Rule] = {
    getattr(home, name): rule
    for rule, names in _NAMES.items()
    for name in names.split()
    for home in (torch, torch.Tensor, functional, torch.linalg)
    if hasattr(home, name)
} | {linear_op: Rule.LAYER, matmul_op: Rule.PRODUCT, mlp_op: Rule.PRODUCT}
