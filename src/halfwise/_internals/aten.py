"""ATen's private operators that halfwise calls."""

import torch

_aten = torch.ops.aten

# Behind `scaled_dot_product_attention` on a CPU.
ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
ATTENTION_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
LOG_SOFTMAX = _aten._log_softmax.default
BAG_BACKWARD = _aten._embedding_bag_dense_backward.default


def stored_entries(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor that need not be coalesced."""
    return sparse._indices(), sparse._values()


def relu_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """cuBLASLt's fused product, of tensors that are not empty. Its gelu is the tanh form, and so not ours."""
    result = torch._addmm_activation(bias.contiguous(), x.reshape(-1, x.shape[-1]), weight.t())
    return result.view(*x.shape[:-1], -1)
