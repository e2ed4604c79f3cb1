"""A drop-in for `apex.mlp`. As there, the activation follows every layer, the last included."""

import math
from collections.abc import Sequence

import torch

from .._ops.mlp import mlp
from ..nn._mlp import Layers

__all__ = ["MLP", "mlp_function"]

_ACTIVATIONS = ("none", "relu", "sigmoid")


def mlp_function(bias: int, activation: int, input: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
    """`parameters` are the weights and then, if `bias`, the biases. `activation` is 0, 1 or 2."""
    if activation not in range(len(_ACTIVATIONS)):
        raise TypeError(
            f"mlp_function: activation is {activation!r}, but must be 0 (none), 1 (relu) or 2 (sigmoid)"
        )
    if bias and len(parameters) % 2:
        raise ValueError(
            f"mlp_function: with bias there is one for each weight, but {len(parameters)} tensors were given"
        )
    layers = len(parameters) // 2 if bias else len(parameters)
    biases = parameters[layers:] if bias else None
    return mlp(input, parameters[:layers], biases, _ACTIVATIONS[activation], activate_last=True)


class MLP(Layers):
    """`apex.mlp.MLP`, with its attributes, initialisation and checkpoint keys."""

    def __init__(self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu") -> None:
        if activation not in _ACTIVATIONS:
            raise TypeError(f"MLP: unknown activation {activation!r}; choose from {', '.join(_ACTIVATIONS)}")
        super().__init__(mlp_sizes, bias)
        self.bias = int(bool(bias))
        self.activation = _ACTIVATIONS.index(activation)
        self.reset_parameters()

    @property
    def biases(self) -> list[torch.Tensor]:
        return super().biases if self.bias else []

    def reset_parameters(self) -> None:
        for weight in self.weights:
            torch.nn.init.normal_(weight, std=math.sqrt(2 / sum(weight.shape)))
        for bias in self.biases:
            torch.nn.init.normal_(bias, std=math.sqrt(1 / len(bias)))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={_ACTIVATIONS[self.activation]!r}"
