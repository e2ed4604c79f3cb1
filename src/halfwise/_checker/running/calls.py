"""One call of an operator, which can be repeated on other values."""

import functools
import mmap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._formats import FORMATS, HALF_DTYPES
from ..._internals import operators
from ..._internals.operators import OpOverload
from ..._internals.tensors import is_plain

_PRODUCTS = ("mm", "bmm", "mv", "addmm", "baddbmm", "addbmm", "addmv")
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")

_EMBEDDING_BACKWARD = torch.ops.aten.embedding_dense_backward.default
_LARGE_TABLE = 1 << 20

ValueOf = Callable[[Tensor], Tensor]  # gives the values to use in place of an operand's


@dataclass(frozen=True)
class Traits:
    name: str
    computes: bool  # False for a view, and for fresh memory
    custom: bool
    product: bool  # a matmul, convolution or attention
    pointwise: bool
    random: bool
    repeatable: bool
    written: tuple[tuple[int, str], ...]


@functools.cache
def traits_of(op: OpOverload) -> Traits:
    name = str(op.overloadpacket)
    short = name.partition(".")[2]
    custom = op.namespace not in ("aten", "prims", "prim", "profiler")
    arguments = operators.argument_names(op)
    product = not custom and (
        short.removesuffix("_") in _PRODUCTS or short.startswith("convolution") or "attention" in short
    )
    inert = short in _UNINITIALISED or short in operators.UNDECLARED_VIEWS
    return Traits(
        name=name,
        computes=not (inert or operators.is_view(op)),
        custom=custom,
        product=product,
        pointwise=torch.Tag.pointwise in op.tags,
        # Fused layers carry the tag for their optional dropout.
        random=torch.Tag.nondeterministic_seeded in op.tags and not (custom or product or "rnn" in short),
        # A workspace is raw bytes, laid out for the dtype that filled it.
        repeatable=not {"workspace", "reserve"} & set(arguments),
        written=tuple((arguments.index(each), each) for each in operators.written_arguments(op)),
    )


def flatten(values: Iterable[Any]) -> list[Any]:
    flat: list[Any] = []
    for value in values:
        if isinstance(value, list | tuple):
            flat += flatten(value)
        else:
            flat.append(value)
    return flat


def is_real(value: Any) -> bool:
    """Whether this is a tensor whose values the checker follows."""
    return isinstance(value, Tensor) and value.dtype in FORMATS and is_plain(value)


def is_discrete(value: object) -> bool:
    """Whether this is an integer or boolean tensor."""
    if not isinstance(value, Tensor) or not is_plain(value):
        return False
    return not (value.is_floating_point() or value.is_complex() or value.is_quantized)


def wider(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_DTYPES else dtype


def _embedding_gradient(grad: Tensor, ids: Tensor, rows: int, padding: int, is_scaled: bool) -> Tensor:
    """In fresh pages, so that the rows which stay zero take no memory. A table can be half of a model."""
    used, places = ids.unique(return_inverse=True)
    sums = _EMBEDDING_BACKWARD(grad, places, len(used), -1, is_scaled)
    sums[used == padding] = 0
    pages = mmap.mmap(-1, rows * grad.shape[-1] * grad.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=grad.dtype).view(rows, -1).index_copy_(0, used.long(), sums).detach()


class Call:
    def __init__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.traits = traits_of(op)
        self.values = flatten((*args, *kwargs.values()))
        self.tensors = [value for value in self.values if isinstance(value, Tensor)]
        self.reals = [tensor for tensor in self.tensors if is_real(tensor)]
        self.written = self._written(args, kwargs)
        self._before: dict[int, Tensor] = {}

    def _written(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        given = (args[at] if at < len(args) else kwargs.get(name) for at, name in self.traits.written)
        return [value for value in flatten(given) if isinstance(value, Tensor)]

    def named(self, name: str) -> Any:
        """An argument by its name, with its default. None if the operator has no such argument."""
        names = operators.argument_names(self.op)
        given = dict(zip(names, self.args, strict=False)) | self.kwargs
        return (dict(zip(names, operators.argument_defaults(self.op), strict=True)) | given).get(name)

    def run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        is_table = self.op is _EMBEDDING_BACKWARD and is_real(args[0]) and args[0].is_cpu
        if is_table and args[0].itemsize > 2 and args[2] * args[0].shape[-1] > _LARGE_TABLE:
            return _embedding_gradient(*args)
        return self.op(*args, **kwargs)

    def keep_operands(self) -> None:
        """Save the operands that the operator is about to overwrite."""
        self._before = {id(tensor): tensor.clone() for tensor in self.written}

    def operand(self, tensor: Tensor) -> Tensor:
        """The values that the operator was given in `tensor`."""
        return self._before.get(id(tensor), tensor)

    def results(self, returned: Any, written: list[Tensor] | None = None) -> list[Any]:
        """What the operator returned, and then the other tensors that it wrote."""
        results = flatten((returned,))
        return results + [each for each in written or self.written if not any(each is x for x in results)]

    def converted(self, value_of: ValueOf, dtype: torch.dtype) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `value_of` each real tensor, and no dtype narrower than `dtype`."""
        convert = functools.partial(self._convert, value_of, dtype)
        return convert(self.args), {name: convert(value) for name, value in self.kwargs.items()}

    # A closure that called itself would be a cycle, and keep the operands until a collection.
    def _convert(self, value_of: ValueOf, dtype: torch.dtype, value: Any) -> Any:
        if isinstance(value, Tensor):
            new = value_of(value) if is_real(value) else self.operand(value)
            return new.clone() if any(value is each for each in self.written) else new
        if isinstance(value, list | tuple):
            return [self._convert(value_of, dtype, item) for item in value]
        if isinstance(value, torch.dtype) and value in FORMATS:
            return torch.promote_types(value, dtype)
        return value

    def repeat(self, value_of: ValueOf, dtype: torch.dtype = torch.float32) -> list[Any] | None:
        """The results for other values, or None if the operator refuses them. No operand is changed."""
        default = torch.get_default_dtype()
        try:
            args, kwargs = self.converted(value_of, dtype)
            if not self.reals:  # then the result has the default dtype
                torch.set_default_dtype(dtype)
            return self.results(self.run(args, kwargs), self._written(args, kwargs))
        except Exception:
            return None
        finally:
            if not self.reals:
                torch.set_default_dtype(default)
