"""`MLP`, and the parameters that it shares with apex's."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._internals.modules import attributes, has_hooks
from .._ops.mlp import check_activation, mlp

_ACTIVATION_NAMES = {
    nn.ReLU: "relu",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
}


class Layers(nn.Module):
    """The parameters of a stack: `weight_0`, `bias_0`, `weight_1` and so on, not yet initialised.

    They are looked up by name at each use, since loading, `functional_call` and sharding replace them.
    """

    def __init__(self, mlp_sizes: Sequence[int], bias: bool, **factory: Any) -> None:
        super().__init__()
        if isinstance(bias, str):
            raise TypeError(
                f"MLP: bias is {bias!r}, but must be True or False; the activation comes after it"
            )
        self.mlp_sizes = list(mlp_sizes)
        if len(self.mlp_sizes) < 2:
            raise ValueError(
                f"MLP: the stack is empty: mlp_sizes needs the input's width and at least one more, "
                f"but is {self.mlp_sizes}"
            )
        for position, size in enumerate(self.mlp_sizes):
            if not hasattr(size, "__index__") or size < 1:
                raise ValueError(f"MLP: mlp_sizes[{position}] is {size!r}, but must be a positive integer")
        self.mlp_sizes = [int(size) for size in self.mlp_sizes]
        self.num_layers = len(self.mlp_sizes) - 1
        self._weight_names = [f"weight_{layer}" for layer in range(self.num_layers)]
        self._bias_names = [f"bias_{layer}" for layer in range(self.num_layers)]
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.mlp_sizes)):
            self.register_parameter(
                self._weight_names[layer], nn.Parameter(torch.empty(outputs, inputs, **factory))
            )
            self.register_parameter(
                self._bias_names[layer], nn.Parameter(torch.empty(outputs, **factory)) if bias else None
            )

    @property
    def weights(self) -> list[torch.Tensor]:
        """Each layer's weight, `[out, in]`.

        The list is made anew at each use, so assigning to an item has no effect. Assign to `weights[i].data`
        or to `weight_0` instead.
        """
        return attributes(self, self._weight_names)

    @property
    def biases(self) -> list[Any]:
        """Each layer's bias, `[out]`, or `None` if it has none. Like `weights`, it is a new list."""
        return attributes(self, self._bias_names)


class MLP(Layers):
    """A stack of linear layers with an activation between them: `halfwise.mlp` as a module.

    The parameters are initialised as those of `nn.Linear` are. The checkpoint keys are `weight_0`, `bias_0`,
    `weight_1` and so on.

    An `MLP` uses all its layers in one call, so FSDP2 gathers it as a whole. To gather less at a time, split
    it into several, with `activate_last=True` on all but the last.

    Args:
        mlp_sizes: The input's width, and then each layer's output width.
        bias: Whether the layers have biases.
        activation: Any activation that `halfwise.mlp` takes.
        activate_last: Whether the activation also follows the last layer.
        device: The parameters' device.
        dtype: The parameters' dtype.

    Raises:
        TypeError: `bias` is a string, as happens when the activation is given in its place.
        ValueError: The activation is unknown, there are fewer than two sizes, or a size is not a positive
            integer.
    """

    def __init__(
        self,
        mlp_sizes: Sequence[int],
        bias: bool = True,
        activation: str | None = "relu",
        *,
        activate_last: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        activation = "none" if activation is None else activation
        check_activation("MLP", activation)
        super().__init__(mlp_sizes, bias, device=device, dtype=dtype)
        self.activation = activation
        self.activate_last = activate_last
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new weights and biases, from the distributions that `nn.Linear` uses."""
        for weight, bias in zip(self.weights, self.biases, strict=True):
            bound = 1 / math.sqrt(weight.shape[1])
            for parameter in (weight,) if bias is None else (weight, bias):
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Map `[..., mlp_sizes[0]]` to `[..., mlp_sizes[-1]]`. The errors are those of `halfwise.mlp`."""
        return mlp(x, self.weights, self.biases, self.activation, activate_last=self.activate_last)

    def extra_repr(self) -> str:
        has_bias = any(bias is not None for bias in self.biases)
        options = f"activation={self.activation!r}, activate_last={self.activate_last}"
        return f"{self.mlp_sizes}, bias={has_bias}, {options}"

    @classmethod
    def from_sequential(cls, sequential: nn.Sequential) -> "MLP":
        """Make an `MLP` that computes the same function as an `nn.Sequential`, and shares its parameters.

        The parameters are the same objects, so an existing optimizer keeps working.

        Args:
            sequential: `nn.Linear` layers with one kind of activation between them, and optionally after the
                last. That is `ReLU`, `Sigmoid`, `Tanh`, `SiLU` or exact `GELU`. Nested `nn.Sequential`s and
                `nn.Identity` are allowed.

        Raises:
            TypeError: `sequential` is not a module.
            ValueError: An `MLP` would compute something else. Examples are dropout, two kinds of activation,
                a subclass of `nn.Linear`, a hook, and a replaced `forward`. It is also raised if there is no
                layer, or the layers' widths do not fit.
        """
        if not isinstance(sequential, nn.Module):
            raise TypeError(f"from_sequential: needs an nn.Sequential, but got a {type(sequential).__name__}")
        linears, activations = _read_stack(sequential)
        for layer, activation in enumerate(activations):
            if activation != activations[0] and (activation != "none" or layer < len(linears) - 1):
                raise ValueError(
                    f"from_sequential: layer {layer}'s activation is {activation}, but layer 0's is "
                    f"{activations[0]}. An MLP has one activation, so convert a slice."
                )
        sizes = [linears[0].in_features, *(linear.out_features for linear in linears)]
        fused = cls(sizes, activation=activations[0], activate_last=activations[-1] != "none", device="meta")
        for layer, linear in enumerate(linears):
            setattr(fused, f"weight_{layer}", linear.weight)
            setattr(fused, f"bias_{layer}", linear.bias)
        return fused.train(sequential.training)


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    if has_hooks(module):
        raise ValueError(f"from_sequential: a {type(module).__name__} has hooks, which an MLP would not call")
    if "forward" in vars(module):
        raise ValueError(
            f"from_sequential: a {type(module).__name__} has had its forward replaced, "
            "which an MLP would not call"
        )
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for child in module:
            yield from _leaves(child)
    elif type(module) is not nn.Identity:
        yield module


def _read_stack(sequential: nn.Sequential) -> tuple[list[nn.Linear], list[str]]:
    linears: list[nn.Linear] = []
    activations: list[str] = []
    for module in _leaves(sequential):
        # Exact types, since a subclass may compute something else.
        name = _ACTIVATION_NAMES.get(type(module))
        if type(module) is nn.Linear:
            if linears and module.in_features != linears[-1].out_features:
                raise ValueError(
                    f"from_sequential: layer {len(linears)} takes {module.in_features} features, but the "
                    f"one before it gives {linears[-1].out_features}"
                )
            linears.append(module)
            activations.append("none")
        elif name and activations[-1:] == ["none"] and getattr(module, "approximate", "none") == "none":
            activations[-1] = name
        else:
            place = f"after layer {len(linears) - 1}" if linears else "before the first layer"
            raise ValueError(
                f"from_sequential: cannot fuse the {module} {place}. Each nn.Linear may be followed by one "
                "ReLU, Sigmoid, Tanh, SiLU or exact GELU."
            )
    if not linears:
        raise ValueError("from_sequential: the stack is empty: it has no nn.Linear")
    return linears, activations
