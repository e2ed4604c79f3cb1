"""TorchRec's functions and module for regrouping `KeyedTensor`s.

They take TorchRec's own `KeyedTensor`s, with a `key_dim` of 0 or 1. Any other object with the methods `keys`,
`length_per_key`, `values` and `key_dim` works too.

As in TorchRec, a key that is defined twice means its last definition. An input that no group takes a key from
has no part in dtype promotion.

These things differ from TorchRec:

- All values must be 2-D, with one batch size, even those that no group takes a key from.
- A negative `key_dim` is refused.
- The outputs are separate tensors, and never views of one tensor.
- TorchScript and `torch.fx.symbolic_trace` are not supported. Use `torch.export`.
"""

import enum
from collections.abc import Sequence
from typing import Protocol

import torch

from .._ops.define import call
from .._ops.regroup import check_list, promoted, regroup_op
from .._regroup_plan import Duplicates, frozen, plan_text

__all__ = ["KTRegroupAsDict", "regroup", "regroup_as_dict"]

# By the values of TorchRec's `DataType`. Its INT4 and INT2 are not dtypes that a tensor can be cast to.
_DATA_TYPES = {
    "FP32": torch.float32,
    "FP16": torch.float16,
    "BF16": torch.bfloat16,
    "NFP8": torch.float8_e4m3fn,
    "INT64": torch.int64,
    "INT32": torch.int32,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
}


class _KeyedTensor(Protocol):
    def keys(self) -> Sequence[str]: ...
    def length_per_key(self) -> Sequence[int]: ...
    def values(self) -> torch.Tensor: ...
    def key_dim(self) -> int: ...


def regroup(keyed_tensors: Sequence[_KeyedTensor], groups: Sequence[Sequence[str]]) -> list[torch.Tensor]:
    """Regroup the features of `KeyedTensor`s, as `KeyedTensor.regroup` does.

    Args:
        keyed_tensors: A list of `KeyedTensor`s, all with the same `key_dim`.
        groups: `groups[j]` names the features of output `j`.

    Returns:
        A new, contiguous tensor for each group.

    Raises:
        TypeError: `keyed_tensors` is not a list of `KeyedTensor`s, or `halfwise.regroup` would raise it.
        ValueError: The `key_dim`s differ or are not 0 or 1, a key is unknown, or the values' shapes or
            devices do not fit.
    """
    values, keys, lengths, key_dim = _unpack(keyed_tensors)
    plan = plan_text(*frozen(keys, lengths, groups), "last")
    return call(regroup_op, values, plan, _dtype_of_used(values, keys, groups), key_dim)


def regroup_as_dict(
    keyed_tensors: Sequence[_KeyedTensor], groups: Sequence[Sequence[str]], keys: Sequence[str]
) -> dict[str, torch.Tensor]:
    """Regroup the features and name the groups, as `KeyedTensor.regroup_as_dict` does.

    Args:
        keyed_tensors: A list of `KeyedTensor`s, all with the same `key_dim`.
        groups: `groups[j]` names the features of output `j`.
        keys: A name for each group.

    Returns:
        Each group's tensor, by its name.

    Raises:
        TypeError: `regroup` would raise it.
        ValueError: The numbers of groups and names differ, or `regroup` would raise it.
    """
    _check_names(groups, keys)
    return dict(zip(keys, regroup(keyed_tensors, groups), strict=True))


class KTRegroupAsDict(torch.nn.Module):
    """`regroup_as_dict` as a module, which replaces TorchRec's module of this name.

    It keeps its plan between calls. Unlike TorchRec's, it plans again when the keys or lengths change.

    Args:
        groups: `groups[j]` names the features of output `j`.
        keys: A name for each group.
        emb_dtype: The outputs' dtype, as a `torch.dtype` or a member of TorchRec's `DataType`. By default,
            the inputs' dtypes promote.
        multi_device: It has no effect, since the plan works on any device.

    Raises:
        TypeError: `groups` is not a list of lists.
        ValueError: The numbers of groups and names differ, or `emb_dtype` is not supported. `DataType.INT4`
            and `DataType.INT2` are not.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[str]],
        keys: Sequence[str],
        emb_dtype: enum.Enum | torch.dtype | None = None,
        multi_device: bool = False,
    ) -> None:
        super().__init__()
        _check_names(groups, keys)
        _, _, self._groups = frozen((), (), groups)
        self._names = tuple(keys)
        self._dtype = _as_dtype(emb_dtype)
        self._planned: tuple[object, str] | None = None

    def forward(self, keyed_tensors: Sequence[_KeyedTensor]) -> dict[str, torch.Tensor]:
        """Return each group's tensor, by its name.

        Args:
            keyed_tensors: A list of `KeyedTensor`s, all with the same `key_dim`.

        Raises:
            TypeError: `regroup` would raise it.
            ValueError: `regroup` would raise it. As in TorchRec's module, a key that is defined twice is also
                refused when `key_dim` is 0.
        """
        values, keys, lengths, key_dim = _unpack(keyed_tensors)
        dtype = _dtype_of_used(values, keys, self._groups) if self._dtype is None else self._dtype
        outputs = call(regroup_op, values, self._plan(keys, lengths, key_dim), dtype, key_dim)
        return dict(zip(self._names, outputs, strict=True))

    def clear_cache(self) -> None:
        """Forget the plan. This exists because TorchRec has it, and you never need to call it."""
        self._planned = None

    def _plan(self, keys: list[list[str]], lengths: list[list[int]], key_dim: int) -> str:
        # TorchRec's module refuses a key that is defined twice only along the first dimension.
        duplicates: Duplicates = "last" if key_dim == 1 else "error"
        if torch.compiler.is_compiling():
            return plan_text(*frozen(keys, lengths, self._groups), duplicates)
        planned = self._planned
        # Comparing lists is several times quicker than hashing them for the shared cache.
        if planned is None or planned[0] != (keys, lengths, key_dim):
            plan = plan_text(*frozen(keys, lengths, self._groups), duplicates)
            planned = self._planned = ((keys, lengths, key_dim), plan)
        return planned[1]


def _unpack(
    keyed_tensors: Sequence[_KeyedTensor],
) -> tuple[list[torch.Tensor], list[list[str]], list[list[int]], int]:
    """The values, copies of the keys and lengths, and the `key_dim` that all of them share."""
    if not isinstance(keyed_tensors, list | tuple):
        raise TypeError(f"regroup: keyed_tensors must be a list, but is a {type(keyed_tensors).__name__}")
    for number, keyed in enumerate(keyed_tensors):
        if not hasattr(keyed, "key_dim"):
            raise TypeError(
                f"regroup: keyed_tensors[{number}] must be a KeyedTensor, but is a {type(keyed).__name__}"
            )
        if keyed.key_dim() != keyed_tensors[0].key_dim():
            raise ValueError(
                f"regroup: keyed_tensors[{number}] has key_dim {keyed.key_dim()}, "
                f"but keyed_tensors[0] has {keyed_tensors[0].key_dim()}"
            )
    values = [keyed.values() for keyed in keyed_tensors]
    check_list(values)
    keys = [list(keyed.keys()) for keyed in keyed_tensors]
    lengths = [list(keyed.length_per_key()) for keyed in keyed_tensors]
    return values, keys, lengths, keyed_tensors[0].key_dim()


def _dtype_of_used(
    values: Sequence[torch.Tensor], keys: Sequence[Sequence[str]], groups: Sequence[Sequence[str]]
) -> torch.dtype | None:
    """The outputs' dtype, if the values' differ. As in TorchRec, an input that no group uses has no say."""
    if all(value.dtype == values[0].dtype for value in values):
        return None
    owners = {key: number for number, names in enumerate(keys) for key in names}
    used = sorted({owners[key] for group in groups for key in group if key in owners})
    return promoted([values[number].dtype for number in used]) if used else None


def _check_names(groups: Sequence[Sequence[str]], keys: Sequence[str]) -> None:
    if len(groups) != len(keys):
        raise ValueError(f"regroup: there are {len(groups)} groups, but {len(keys)} keys to name them")


def _as_dtype(emb_dtype: enum.Enum | torch.dtype | None) -> torch.dtype | None:
    if emb_dtype is None or isinstance(emb_dtype, torch.dtype):
        return emb_dtype
    if not isinstance(emb_dtype, enum.Enum) or emb_dtype.value not in _DATA_TYPES:
        raise ValueError(
            f"regroup: emb_dtype must be a torch.dtype or a DataType among {', '.join(_DATA_TYPES)}, "
            f"but is {emb_dtype!r}"
        )
    return _DATA_TYPES[emb_dtype.value]
