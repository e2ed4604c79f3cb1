"""The user's modules, tensors and random state: lent to each run in its dtype, and given back unchanged.

A function reaches its weights through closures and globals, which no copy could redirect. So each tensor
object stays where it is, and for the length of a run holds other memory.
"""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from .._formats import FORMATS, HALF_DTYPES
from .._internals import interception

# A tensor's name, the tensor as a run sees it, and the values that the user gave it.
Loan = tuple[str, Tensor, Tensor]


class State:
    def __init__(self) -> None:
        self.paths: dict[int, str] = {}  # of modules, by id
        self._roots: list[nn.Module] = []
        self._captured: list[Tensor] = []

    def add_module(self, root: nn.Module, path: str) -> None:
        if id(root) in self.paths:
            return
        if any(map(nn.parameter.is_lazy, (*root.parameters(), *root.buffers()))):
            raise ValueError(f"check: {type(root).__name__} has lazy parameters; call it once to create them")
        taken, number = set(self.paths.values()), 1
        while (unique := path if number == 1 else f"{path}#{number}") in taken:
            number += 1
        self._roots.append(root)
        for name, module in root.named_modules(prefix=unique):
            self.paths.setdefault(id(module), name)

    def add_tensor(self, tensor: Tensor) -> None:
        if not any(tensor is known for _, known, _ in self._tensors()):
            self._captured.append(tensor)

    def dtypes(self) -> set[torch.dtype]:
        return {tensor.dtype for _, tensor, _ in self._tensors()}

    def _modules(self) -> list[nn.Module]:
        return list({id(module): module for root in self._roots for module in root.modules()}.values())

    def _tensors(self) -> Iterator[tuple[str, Tensor, bool]]:
        """With names, and whether a module holds them."""
        for module in self._modules():
            attributes = ((name, value) for name, value in vars(module).items() if isinstance(value, Tensor))
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *attributes)
            prefix = self.paths.get(id(module), "")
            yield from ((f"{prefix}.{name}".lstrip("."), tensor, True) for name, tensor in own)
        for position, tensor in enumerate(self._captured):
            yield f"captured tensor {position} of shape {tuple(tensor.shape)}", tensor, False

    @contextmanager
    def lent(self, dtype: torch.dtype | None) -> Iterator[list[Loan]]:
        """Every tensor holds a copy of its values, in `dtype` if there is one."""
        with ExitStack() as undo:
            for module in self._modules():
                undo.enter_context(attributes_restored(module))
            given: dict[str, Tensor] = {}
            seen: set[int] = set()
            for name, tensor, in_module in self._tensors():
                if id(tensor) in seen or not interception.is_plain(tensor) or tensor.is_inference():
                    continue
                seen.add(id(tensor))
                given[name] = values = tensor.data
                undo.callback(_give_back, tensor, values, tensor.grad if tensor.is_leaf else None)
                if tensor.is_leaf:
                    tensor.grad = None
                casts = dtype and values.dtype in FORMATS and not (in_module and dtype in HALF_DTYPES)
                tensor.data = values.to(dtype if casts else values.dtype, copy=True)
            self._replace_inference_buffers(dtype)
            if dtype in HALF_DTYPES:
                # The module's own cast decides, as in the user's program: it may keep some layers in float32.
                for root in self._roots:
                    owner = nn.Module if isinstance(root, torch.jit.ScriptModule) else type(root)
                    (owner.half if dtype is torch.float16 else owner.bfloat16)(root)
            yield [(name, tensor, given[name]) for name, tensor, _ in self._tensors() if name in given]

    def _replace_inference_buffers(self, dtype: torch.dtype | None) -> None:
        """Caches that were filled under `inference_mode` cannot take other memory."""
        for module in self._modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_inference():
                    cast = dtype if dtype and buffer.dtype in FORMATS else buffer.dtype
                    interception.replace_buffer(module, name, buffer.to(cast, copy=True))


def _give_back(tensor: Tensor, values: Tensor, grad: Tensor | None) -> None:
    tensor.data = values
    if tensor.is_leaf:
        tensor.grad = grad


@contextmanager
def attributes_restored(module: nn.Module) -> Iterator[None]:
    """Undo what a forward pass assigns or appends: counters, caches, new buffers."""
    attributes = dict(vars(module))
    contents: list[tuple[Any, Any]] = [
        (value, copy.copy(value)) for value in attributes.values() if isinstance(value, dict | list | set)
    ]
    try:
        yield
    finally:
        vars(module).clear()
        vars(module).update(attributes)
        for container, before in contents:
            if isinstance(container, list):
                container[:] = before
            elif not _same_items(container, before):
                container.clear()
                container.update(before)


def _same_items(now: Any, before: Any) -> bool:
    if isinstance(now, set):
        return bool(now == before)
    return list(now) == list(before) and all(now[key] is before[key] for key in now)


@contextmanager
def random_state_restored() -> Iterator[None]:
    """Each run starts from the caller's state, and so draws the same numbers."""
    in_python, in_numpy = random.getstate(), numpy.random.get_state()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(in_python)
        numpy.random.set_state(in_numpy)
