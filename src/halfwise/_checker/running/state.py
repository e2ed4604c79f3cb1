"""The user's modules, tensors and random state: each run works on copies, and leaves them unchanged.

A function reaches its modules through closures and globals, which no copy could redirect. So each module
stays where it is, and for the length of a run holds copies of its tensors. A tensor that is reached directly
stays the same object, and holds other memory.
"""

import copy
import dataclasses
import inspect
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._backends.operands import check_memory
from ..._containers import tensors_in
from ..._formats import FORMATS, HALF_DTYPES
from ..._internals import modules
from ..._internals.tensors import version_restored
from ..._keep_fp32.handle import within

# A tensor's name, the tensor as a run sees it, and the values that the user gave it.
WorkingCopy = tuple[str, Tensor, Tensor]
_Nest = TypeVar("_Nest")
_ALWAYS_COPIED = (dict, list, tuple, set, torch.Generator)


class State:
    def __init__(self) -> None:
        self.paths: dict[int, str] = {}  # of modules, by id
        self._roots: list[nn.Module] = []
        self._captured: dict[int, Tensor] = {}
        # The modules and tensors that a module uses without holding them, so that its `half()` misses them.
        self.out_of_reach: set[int] = set()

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

    @property
    def roots(self) -> dict[str, nn.Module]:
        """The outermost modules, by path."""
        return {self.paths[id(root)]: root for root in self._roots}

    def add(self, found: nn.Module | Tensor) -> None:
        if isinstance(found, nn.Module):
            self.add_module(found, type(found).__name__)
        else:
            self._captured[id(found)] = found

    def tensors(self) -> list[Tensor]:
        held = (table[key] for _, table, key in self._slots())
        return list({id(tensor): tensor for tensor in (*held, *self._captured.values())}.values())

    def _slots(self) -> list[tuple[str, Any, str]]:
        """Each place where a module holds a tensor: its name, a table, and the key there."""
        return [
            (f"{self.paths.get(id(module), '')}.{key}".lstrip("."), table, key)
            for module in within(self._roots)
            for table in modules.tensor_tables(module)
            for key, value in table.items()
            if isinstance(value, Tensor)
        ]

    @contextmanager
    def working_copies(self, dtype: torch.dtype | None) -> Iterator[list[WorkingCopy]]:
        """For the length of the block, put a copy in place of every tensor, in `dtype` if there is one."""
        with ExitStack() as undo:
            for module in within(self._roots):
                undo.enter_context(attributes_restored(module))
            slots = [(name, table, key, table[key]) for name, table, key in self._slots()]
            held = {id(tensor) for *_, tensor in slots}
            # A module's own cast decides what becomes half, as in the user's program.
            in_modules = None if dtype in HALF_DTYPES else dtype
            pairs: dict[int, tuple[Tensor, Tensor]] = {}  # each tensor's copy and values, by its id
            for identity, tensor in self._captured.items():
                pairs[identity], is_left = (
                    (tensor, tensor.data),
                    identity in held or identity in self.out_of_reach,
                )
                undo.enter_context(_data_replaced(tensor, in_modules if is_left else dtype))
            copies: dict[int, WorkingCopy] = {}
            for _, table, key, tensor in slots:
                if id(tensor) not in pairs:
                    pairs[id(tensor)] = _copy(tensor, in_modules), tensor.detach()
                undo.callback(table.__setitem__, key, tensor)
                table[key] = pairs[id(tensor)][0]
            if dtype in HALF_DTYPES:
                for root in (each for each in self._roots if id(each) not in self.out_of_reach):
                    owner = nn.Module if isinstance(root, torch.jit.ScriptModule) else type(root)
                    (owner.half if dtype is torch.float16 else owner.bfloat16)(root)
            for name, table, key, tensor in slots:
                copies.setdefault(id(table[key]), (name, table[key], pairs[id(tensor)][1]))
            for position, (identity, tensor) in enumerate(self._captured.items()):
                name = f"captured tensor {position} of shape {tuple(tensor.shape)}"
                copies.setdefault(identity, (name, *pairs[identity]))
            yield list(copies.values())


def cast_copy(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    check_memory(tensor)
    return tensor.detach().to(dtype if dtype and tensor.dtype in FORMATS else tensor.dtype, copy=True)


def _copy(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A copy without the original's hooks, so that no optimizer or wrapper hears of its gradient."""
    if not isinstance(tensor, nn.Parameter):
        return cast_copy(tensor, dtype).requires_grad_(tensor.requires_grad)
    if type(tensor) is nn.Parameter:
        parameter = nn.Parameter(cast_copy(tensor, dtype), tensor.requires_grad)
    else:
        parameter = copy.deepcopy(tensor)
        parameter.data = cast_copy(tensor, dtype)
    vars(parameter).update({**vars(tensor), **vars(parameter)})
    return parameter


@contextmanager
def _data_replaced(tensor: Tensor, dtype: torch.dtype | None) -> Iterator[None]:
    values = tensor.data
    with autograd_state_restored(tensor):
        try:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = cast_copy(tensor, dtype)
            yield
        finally:
            tensor.data = values


@contextmanager
def autograd_state_restored(tensor: Tensor) -> Iterator[None]:
    """Restore the gradient and the version, so that a pending backward sees no write that was undone."""
    grad = tensor.grad if tensor.is_leaf else None
    try:
        if tensor.is_leaf:
            tensor.grad = None
        with version_restored(tensor):
            yield
    finally:
        if tensor.is_leaf:
            tensor.grad = grad


@contextmanager
def attributes_restored(module: object) -> Iterator[None]:
    """Undo what a forward pass or a cast assigns or appends: counters, caches, new buffers."""
    tables = [
        vars(module),
        *(vars(value) for value in vars(module).values() if _holds_state_for(value, module)),
    ]
    containers = [*tables, *(value for table in tables for value in table.values())]
    contents: list[tuple[Any, Any]] = [
        (value, copy.copy(value)) for value in containers if isinstance(value, dict | list | set | deque)
    ]
    try:
        yield
    finally:
        for container, before in contents:
            if isinstance(container, list | deque):
                container.clear()
                container.extend(before)
            elif not _same_items(container, before):
                container.clear()
                container.update(before)


def _holds_state_for(value: object, module: object) -> bool:
    """Whether this is an object that keeps state for the module, such as a cache or a wrapper."""
    if isinstance(value, Tensor | nn.Module | type) or not hasattr(value, "__dict__"):
        return False
    return any(each is module for each in vars(value).values()) or bool(tensors_in(value, (), members))


def _same_items(now: Any, before: Any) -> bool:
    if isinstance(now, set):
        return bool(now == before)
    return list(now) == list(before) and all(now[key] is before[key] for key in now)


@contextmanager
def optimizers_restored() -> Iterator[None]:
    """Drop the state that a first step creates. Earlier state is captured, so the run has a copy of it."""
    thread = threading.get_ident()

    def notice(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == thread:
            undo.enter_context(attributes_restored(optimizer))

    with ExitStack() as undo, register_optimizer_step_pre_hook(notice):
        yield


@contextmanager
def random_state_restored() -> Iterator[None]:
    """Restore Python's, NumPy's and PyTorch's generators, so that every run draws the same numbers."""
    in_python, in_numpy = random.getstate(), numpy.random.get_state()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(in_python)
        numpy.random.set_state(in_numpy)


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor) or callable(value) or inspect.ismodule(value):
        return
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{position}]", item) for position, item in enumerate(value))
    elif hasattr(value, "__dict__"):
        yield from ((f".{name}", item) for name, item in vars(value).items())
    elif dataclasses.is_dataclass(value):
        yield from ((f".{each.name}", getattr(value, each.name, None)) for each in dataclasses.fields(value))


def walk(value: Any, path: str = "", ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Everything in `value`, with its path."""
    if id(value) not in ancestors:
        yield path, value
        for step, child in _children(value):
            yield from walk(child, path + step, (*ancestors, id(value)))


def members(value: Any) -> list[Any]:
    """What a value holds. A target's inputs may be any objects, so their attributes count too."""
    return [child for _, child in _children(value)]


def copy_nested(value: _Nest, convert: Callable[[str, Tensor], Tensor]) -> _Nest:
    """A deep copy with converted tensors. Objects without tensors are shared, but for containers."""
    replacements: dict[int, Any] = {}
    for path, item in walk(value):
        if id(item) in replacements:
            continue
        if isinstance(item, Tensor):
            replacements[id(item)] = convert(path, item)
        elif not isinstance(item, _ALWAYS_COPIED) and not tensors_in(item, (), members):
            replacements[id(item)] = item
    return copy.deepcopy(value, replacements)
