"""Each tensor's shadow: the values that it would hold had nothing been rounded below float32.

Shadows belong to storages, so views and writes in place need no rules of their own, and a shadow is freed
with its tensor. A tensor without one is exact.
"""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from ..findings import Anomaly, Site
from ..running.calls import wider


@dataclass
class History:
    """How a tensor came to differ from its shadow."""

    error: float = 0.0
    blame: frozenset[Anomaly] = frozenset()  # the anomalies that account for the error
    rounded_at: Site | None = None  # the last operator that rounded these values
    zeroed_by: Anomaly | None = None  # why some are zero where the shadow's are not
    amplified_by: Anomaly | None = None  # the first operator that magnified this error
    lost_signal: Anomaly | None = None  # why the values' differences from each other are lost
    squashed_at: Site | None = None  # the operator, such as a sigmoid, that saturated some of them
    leap: Anomaly | None = None  # the operator at which a small error became this large one
    untested_cast: str = ""  # the name of an input or weight whose cast has yet to be looked at


@dataclass
class _Shadow:
    dtype: torch.dtype  # of the tensor
    values: Tensor  # one for each element of the storage
    history: History
    is_borrowed: bool  # whether `values` are the user's own weights, which must never be written


class Shadows:
    def __init__(self) -> None:
        self._by_storage = weakref.WeakKeyDictionary[torch.UntypedStorage, _Shadow]()

    def _find(self, tensor: Tensor) -> _Shadow | None:
        shadow = self._by_storage.get(tensor.untyped_storage())
        if shadow is None or shadow.dtype is not tensor.dtype or shadow.values.shape[0] != _capacity(tensor):
            return None
        return shadow

    def history(self, tensor: Tensor) -> History | None:
        shadow = self._find(tensor)
        return None if shadow is None else shadow.history

    def values(self, tensor: Tensor) -> Tensor | None:
        shadow = self._find(tensor)
        return None if shadow is None else _window(shadow.values, tensor)

    def is_borrowed(self, tensor: Tensor) -> bool:
        shadow = self._find(tensor)
        return shadow is not None and shadow.is_borrowed

    def write(self, tensor: Tensor, values: Tensor, history: History, borrow: bool = False) -> None:
        """Set the tensor's shadow. `values` may be kept as is, so the caller must not change them later."""
        dtype, capacity = wider(tensor.dtype), _capacity(tensor)
        whole = tensor.numel() == capacity
        is_kept = whole and (values.dtype, values.stride()) == (dtype, tensor.stride())
        if is_kept := is_kept and (_capacity(values) == capacity or (borrow and values.is_contiguous())):
            flat = values.as_strided((capacity,), (1,))
        else:
            earlier = None if whole else self._find(tensor)
            if earlier is None:
                flat = tensor.as_strided((capacity,), (1,), 0).to(dtype, copy=True)
            else:
                flat = earlier.values.clone() if earlier.is_borrowed else earlier.values
                history = _merged(earlier.history, history)
            # An expanded tensor holds each value once.
            once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
            _window(flat, tensor)[once].copy_(values[once])
        self._by_storage[tensor.untyped_storage()] = _Shadow(tensor.dtype, flat, history, borrow and is_kept)

    def make_exact(self, tensor: Tensor) -> None:
        if self._find(tensor) is None or tensor.numel() == _capacity(tensor):
            self._by_storage.pop(tensor.untyped_storage(), None)
        else:
            self.write(tensor, tensor, History())

    def clear(self) -> None:
        self._by_storage.clear()


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def _window(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), flat.storage_offset() + tensor.storage_offset())


def _merged(rest: History, part: History) -> History:
    return History(
        max(rest.error, part.error),
        rest.blame | part.blame,
        part.rounded_at or rest.rounded_at,
        part.zeroed_by or rest.zeroed_by,
    )
