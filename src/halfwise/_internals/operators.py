"""Finding operators, and reading their schemas."""

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import _ops
from torch._library import custom_ops

OpOverload = _ops.OpOverload
OpOverloadPacket = _ops.OpOverloadPacket
CustomOpDef = custom_ops.CustomOpDef

CAST = torch.ops.aten._to_copy.default
ITEM = torch.ops.aten._local_scalar_dense.default
# Views in all but their schemas.
UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_ALIAS = re.compile(r"\(.*?\)")


def operator(namespace: str, name: str) -> OpOverload:
    """Look an operator up. `name` may end in an overload's, as `sum.dim_IntList` does."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@functools.cache
def aten_operator(name: str) -> OpOverload:
    return operator("aten", name)


def exists(name: str) -> bool:
    """Whether this version of PyTorch has the ATen operator."""
    packet, _, overload = name.partition(".")
    return hasattr(getattr(torch.ops.aten, packet, None), overload or "default")


def aten_names_registered_for(key: str) -> set[str]:
    """Names such as `sum.dim_IntList`, of the ATen operators that have a kernel of their own on `key`."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def overload_of(definition: CustomOpDef) -> OpOverload:
    return definition._opoverload


_key = functools.cache(torch._C._dispatch_key_parse)


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _key(key))


def is_composite(op: OpOverload) -> bool:
    return has_kernel(op, "CompositeImplicitAutograd")


def is_decomposed_by_vmap(op: OpOverload) -> bool:
    return has_kernel(op, "FuncTorchBatchedDecomposition")


def name_of(op: OpOverload) -> str:
    return op._schema.name.removeprefix("aten::")


@functools.cache
def stem_of(op: OpOverload) -> str:
    """Alike for an operator and the one that does its work, as `convolution` and `_convolution` are."""
    return name_of(op).strip("_").removesuffix("_impl")


def signature(op: OpOverload) -> str:
    """Its schema, without the namespace and the results."""
    return str(op._schema).partition("::")[2].rpartition(" -> ")[0]


def is_view(op: OpOverload) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags


def takes_numbers(op: OpOverload) -> bool:
    """Whether Python may pass a number for a tensor, as to `mul`. PyTorch wraps it in a special tensor."""
    return torch._C._should_allow_numbers_as_tensors(op._schema.name.partition("::")[2])


def _inputs(schema: Any) -> list[str]:
    """Each argument but the `out` ones, such as `Tensor? bias`. Text is far faster to read than types."""
    listed = str(schema).partition("(")[2].rpartition(") -> ")[0]
    positional, _, named = listed.partition("*, ")
    kept = [*positional.split(", "), *(each for each in named.split(", ") if "!" not in each)]
    return [_ALIAS.sub("", each).partition("=")[0] for each in kept if each]


@functools.cache
def input_types(op: OpOverload) -> list[str]:
    return [each.partition(" ")[0] for each in _inputs(op._schema)]


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def argument_defaults(op: OpOverload) -> tuple[Any, ...]:
    return tuple(argument.default_value for argument in op._schema.arguments)


def written_arguments(op: OpOverload) -> list[str]:
    return [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def out_form(op: OpOverload) -> OpOverload | None:
    """The overload that writes `op`'s results to `out` arguments, if it has a kernel of its own."""
    return _namesake(op, name_of(op))


def in_place_form(op: OpOverload) -> OpOverload | None:
    """The same for the overload that writes the result to the first argument."""
    return _namesake(op, f"{name_of(op)}_")


@functools.cache
def _writing_overloads(name: str) -> list[tuple[str, list[str]]]:
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return [(schema.overload_name, _inputs(schema)) for schema in schemas if schema.is_mutable]


def _namesake(op: OpOverload, name: str) -> OpOverload | None:
    for overload_name, inputs in _writing_overloads(name):
        if inputs == _inputs(op._schema) and (overload := aten_operator(f"{name}.{overload_name}")) is not op:
            # Beside a composite operator, any form that was written by hand may repeat its steps.
            is_own = has_kernel(overload, "CPU") or not (
                has_kernel(op, "CPU") or torch.Tag.generated in overload.tags
            )
            if torch._C._dispatch_has_kernel(overload.name()) and is_own:
                return overload
    return None


class TensorArgument(NamedTuple):
    """An argument of type `Tensor`, `Tensor?`, `Tensor[]`, `Tensor?[]` or the like."""

    position: int
    name: str
    keyword_only: bool
    mutated: bool


def tensor_arguments(op: OpOverload) -> list[TensorArgument]:
    return [
        TensorArgument(
            position,
            argument.name,
            argument.kwarg_only,
            mutated=argument.alias_info is not None and argument.alias_info.is_write,
        )
        for position, argument in enumerate(op._schema.arguments)
        if "Tensor" in str(argument.type)
    ]
