"""A layer with 8-bit weights in plain tensors, and putting it in place of torchao's."""

from typing import Any

import torch
from torch import Tensor, nn

from .._formats import name_of
from .._internals import torchao
from .._internals.modules import Conversion, OwnConversion, has_hooks
from .._ops.layer import linear


class ScaledLinear(OwnConversion):
    """`halfwise.linear` with frozen 8-bit weights, as a module.

    Its checkpoint keys are `qdata`, `scale` and `bias`. A cast such as `.half()` changes only the bias.

    Args:
        qdata: The weights, `[out, in]`, as `int8`, `float8_e4m3fn` or `float8_e5m2`. They are not copied.
        scale: One factor for all of them, or one for each output channel, as `[out]` or `[out, 1]`.
        bias: A parameter, `[out]`, in the activations' dtype.
        dtype: The activations' dtype, which `weight` has.

    Raises:
        TypeError: `qdata` has another dtype.
        ValueError: The shapes do not fit.
    """

    qdata: Tensor
    scale: Tensor

    def __init__(
        self,
        qdata: Tensor,
        scale: Tensor | float,
        bias: nn.Parameter | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        if not isinstance(scale, Tensor):
            scale = torch.tensor(float(scale), dtype=torch.float32, device=qdata.device)
        linear(
            qdata.new_empty((0, *qdata.shape[-1:]), dtype=dtype), qdata, bias, scale=scale
        )  # for its errors
        self.out_features, self.in_features = qdata.shape
        self.register_buffer("qdata", qdata.detach())
        self.register_buffer("scale", scale.detach().flatten())
        self.register_parameter("bias", bias)
        self.dtype = dtype

    @property
    def weight(self) -> Tensor:
        """A dequantized copy, for code that reads a layer's weight itself.

        T5 reads it at each call, so unwrap such a model only if you compile it.
        """
        return (self.qdata.float() * self.scale[:, None]).to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer to `x`, which is `[..., in]`."""
        return linear(x, self.qdata, self.bias, scale=self.scale)  # type: ignore[arg-type]

    def _conversion(self, convert: Conversion) -> Conversion:
        """The weights and scales follow a move, but no cast."""

        def converted(tensor: Tensor) -> Tensor:
            if tensor is not self.qdata and tensor is not self.scale:
                return convert(tensor)
            sample = convert(tensor.new_empty(0))
            return convert(tensor) if sample.dtype is tensor.dtype else tensor.to(sample.device)

        self.dtype = convert(self.scale.new_empty(0, dtype=self.dtype)).dtype
        return converted

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, qdata={name_of(self.qdata.dtype)}"


def unwrap_quantized(model: nn.Module) -> list[str]:
    """Replace each `nn.Linear` that torchao has quantized with a `ScaledLinear` on the same memory.

    torchao keeps a weight in a tensor subclass. PyTorch handles that in Python at each call, even under
    `torch.compile`, which takes much of a small model's time. Plain tensors are quicker.

    It takes the layers of `Int8WeightOnlyConfig` and `Float8WeightOnlyConfig`, with a scale for the tensor or
    for each row. It leaves every other layer as it is, and any that has hooks or a `forward` of its own.

    Args:
        model: It is changed in place, and so are its checkpoint keys. Save it with torchao first.

    Returns:
        The names of the layers that were replaced.

    Raises:
        ValueError: The model has no such layer inside it.
    """
    layers = {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if name and _is_weight_only(layer)
    }
    if not layers:
        raise ValueError(
            "unwrap_quantized: no submodule is an nn.Linear with 8-bit weights. First call torchao's "
            "quantize_, with Int8WeightOnlyConfig() or Float8WeightOnlyConfig()."
        )
    for name, layer in layers.items():
        weight = layer.weight
        model.set_submodule(
            name,
            ScaledLinear(weight.qdata, weight.scale, layer.bias, dtype=weight.dtype).train(layer.training),
        )
    return list(layers)


def _is_weight_only(layer: Any) -> bool:
    is_plain_layer = getattr(layer.forward, "__func__", None) is nn.Linear.forward and not has_hooks(layer)
    return is_plain_layer and torchao.is_weight_only(layer.weight)
