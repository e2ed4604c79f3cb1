"""What the two regroup operators share: the checks of their inputs, their outputs, and `vmap`."""

import functools
from collections.abc import Callable, Sequence

import torch

from .._internals.tracing import sizes_differ

_AXES = ("rows", "columns")


def check_list(values: Sequence[torch.Tensor]) -> None:
    """Ahead of the dispatcher, whose complaint would quote the whole plan."""
    if not isinstance(values, list | tuple):
        raise TypeError(f"regroup: values must be a list of tensors, but is a {type(values).__name__}")
    if not values:
        raise ValueError("regroup: values is empty, so there is no batch size")
    for number, value in enumerate(values):
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"regroup: values[{number}] must be a tensor, but is a {type(value).__name__}")
        if value.is_nested:
            raise TypeError(f"regroup: values[{number}] must be dense, but is a nested tensor")


def promoted(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    try:
        return functools.reduce(torch.promote_types, dtypes)
    except RuntimeError as error:
        raise TypeError(f"regroup: the values' dtypes {list(dtypes)} have no common dtype") from error


def batch_size(shapes: Sequence[Sequence[int]], key_dim: int) -> int:
    if key_dim not in (0, 1):
        raise ValueError(f"regroup: key_dim must be 0 or 1, but is {key_dim}")
    if not shapes:
        raise ValueError("regroup: values is empty, so there is no batch size")
    for number, shape in enumerate(shapes):
        if len(shape) != 2:
            raise ValueError(f"regroup: values[{number}] must be 2-D, but has shape {list(shape)}")
        if number and sizes_differ(shape[1 - key_dim], shapes[0][1 - key_dim]):
            raise ValueError(
                f"regroup: values[{number}] has batch size {shape[1 - key_dim]}, "
                f"but values[0] has {shapes[0][1 - key_dim]}"
            )
    return shapes[0][1 - key_dim]


def check_widths(
    shapes: Sequence[Sequence[int]], widths: Sequence[int], key_dim: int, name: str, verb: str
) -> None:
    """`name` is the argument that the widths came from."""
    if len(shapes) != len(widths):
        raise ValueError(f"regroup: got {len(shapes)} values, but {name} describes {len(widths)}")
    for number, shape in enumerate(shapes):
        if sizes_differ(shape[key_dim], widths[number]):
            raise ValueError(
                f"regroup: values[{number}] has {shape[key_dim]} {_AXES[key_dim]}, "
                f"but {name}[{number}] {verb} {widths[number]}"
            )


def new_outputs(
    values: Sequence[torch.Tensor], batch: int, widths: Sequence[int], dtype: torch.dtype | None, key_dim: int
) -> list[torch.Tensor]:
    """Not yet filled. The values must be dense and on one device."""
    device = values[0].device
    for number, value in enumerate(values):
        if value.layout is not torch.strided or value.is_quantized:
            raise TypeError(
                f"regroup: values[{number}] must be dense and not quantized, "
                f"but is {value.layout} of {value.dtype}"
            )
        if value.device != device:
            raise ValueError(f"regroup: values[{number}] is on {value.device}, but values[0] is on {device}")
    if dtype is None:
        dtype = promoted([value.dtype for value in values])
    return [
        torch.empty(size=(batch, width) if key_dim else (width, batch), dtype=dtype, device=device)
        for width in widths
    ]


def mapped(
    regroup: Callable[[list[torch.Tensor]], list[torch.Tensor]],
    values: Sequence[torch.Tensor],
    dims: Sequence[int | None],
    size: int,
    key_dim: int,
) -> tuple[list[torch.Tensor], list[int]]:
    """`regroup` under `vmap`: the mapped dimension joins the batch."""
    stacks = [
        value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)
        for value, dim in zip(values, dims, strict=True)
    ]
    batch, dim = batch_size([stack.shape[1:] for stack in stacks], key_dim), 1 - key_dim
    outputs = regroup([stack.movedim(0, dim).flatten(dim, dim + 1) for stack in stacks])
    return [output.unflatten(dim, (size, batch)) for output in outputs], [dim] * len(outputs)
