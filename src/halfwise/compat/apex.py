"""A replacement for `apex.mlp`.

As in apex, the activation follows every layer, including the last. Unlike apex, it also supports CPUs,
bfloat16, inputs of any shape, and double backward.
"""

import math
from collections.abc import Sequence

import torch

from .._ops.mlp import mlp
from ..nn._mlp import Layers

__all__ = ["MLP", "mlp_function"]

_ACTIVATIONS = ("none", "relu", "sigmoid")


def mlp_function(bias: int, activation: int, input: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
    """Run a stack of linear layers, each followed by the activation, as `apex.mlp.mlp_function` does.

    Args:
        bias: 1 if the layers have biases, and 0 if not.
        activation: 0 for none, 1 for ReLU, or 2 for sigmoid.
        input: `[..., in]`.
        *parameters: All the weights, each `[out, in]`. If `bias` is 1, all the biases follow.

    Returns:
        The last layer's output, `[..., out]`.

    Raises:
        TypeError: `activation` is not 0, 1 or 2.
        ValueError: `bias` is 1 but the number of parameters is odd, or `halfwise.mlp` raises it.
        RuntimeError: The tensors are on different devices, or have different dtypes outside autocast.
    """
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
    """A replacement for `apex.mlp.MLP`, with the same attributes, initialisation and checkpoint keys.

    Args:
        mlp_sizes: The input's width, and then each layer's output width.
        bias: Whether the layers have biases. The attribute `bias` holds it as 0 or 1.
        activation: `"none"`, `"relu"` or `"sigmoid"`. The attribute `activation` holds it as 0, 1 or 2.

    Raises:
        TypeError: The activation is unknown, or `bias` is a string.
        ValueError: There are fewer than two sizes, or a size is not a positive integer.
    """

    def __init__(self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu") -> None:
        if activation not in _ACTIVATIONS:
            raise TypeError(f"MLP: unknown activation {activation!r}; choose from {', '.join(_ACTIVATIONS)}")
        super().__init__(mlp_sizes, bias)
        self.bias = int(bool(bias))
        self.activation = _ACTIVATIONS.index(activation)
        self.reset_parameters()

    @property
    def biases(self) -> list[torch.Tensor]:
        """Each layer's bias, or an empty list if there are none. Like `weights`, it is a new list."""
        return super().biases if self.bias else []

    def reset_parameters(self) -> None:
        """Draw new weights and biases, from the normal distributions that apex uses."""
        for weight in self.weights:
            torch.nn.init.normal_(weight, std=math.sqrt(2 / sum(weight.shape)))
        for bias in self.biases:
            torch.nn.init.normal_(bias, std=math.sqrt(1 / len(bias)))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Map `[..., mlp_sizes[0]]` to `[..., mlp_sizes[-1]]`. The errors are those of `mlp_function`."""
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={_ACTIVATIONS[self.activation]!r}"
