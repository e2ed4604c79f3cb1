"""`keep_fp32`: selecting modules by pattern, keeping them in float32, and undoing that."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from .._backends.operands import check_memory
from .._formats import HALF_DTYPES
from .._internals.modules import own_tensors
from .keeper import Keeper

Patterns = str | Iterable[str]


class Kept:
    """What `keep_fp32` returns. Call `remove()` to undo that call, or use this in a `with` block.

    Attributes:
        names: The names of the modules that the patterns matched.
    """

    def __init__(self, model: nn.Module, patterns: Patterns) -> None:
        matched = select(model, patterns)
        self.names = tuple(matched)
        inside = {id(module) for module in within(matched.values())}
        tensors = _tensors_within(matched.values())
        plan = []
        for name, module in model.named_modules():
            # A tied tensor is held in each module that has it.
            held = [key for key, x in own_tensors(module).items() if id(module) in inside or id(x) in tensors]
            if not isinstance(module, torch.jit.ScriptModule):
                plan.append((module, held))
            elif held or id(module) in inside:
                raise TypeError(f"keep_fp32: {name or 'the model'} is TorchScript, which cannot be changed")
        # All memory is taken before anything changes.
        widened = {key: _converted(x, torch.float32) for key, x in tensors.items() if x.dtype in HALF_DTYPES}

        self._claims = [(Keeper.attach(module), id(module) in inside, held) for module, held in plan]
        for keeper, matches, held in self._claims:
            keeper.matches += matches
            keeper.held.update(held)
            for name, tensor in keeper.held_tensors().items():
                keeper.dtypes.setdefault(name, tensor.dtype)
        _put([(keeper.module, name) for keeper, _, held in self._claims for name in held], widened)

    def remove(self) -> None:
        """Stop keeping these modules in float32.

        Each tensor gets the dtype that it would have had by now without `keep_fp32`. If several calls named a
        module, it stays kept until all of them are removed, in any order. Removing twice does nothing more.
        """
        places = [(keeper, name) for keeper, _, held in self._claims for name in held]
        found = [(keeper, name, own_tensors(keeper.module).get(name)) for keeper, name in places]
        still_held = {id(tensor) for keeper, name, tensor in found if keeper.held[name] > 1}
        narrowed = {
            id(tensor): _converted(tensor, dtype)
            for keeper, name, tensor in found
            if tensor is not None
            and id(tensor) not in still_held
            and (dtype := keeper.dtypes.get(name)) in HALF_DTYPES
        }
        _put([(keeper.module, name) for keeper, name in places], narrowed)
        for keeper, matches, held in self._claims:
            keeper.matches -= matches
            for name in held:
                keeper.held[name] -= 1
                if not keeper.held[name]:
                    del keeper.held[name]
                    keeper.dtypes.pop(name, None)
            keeper.detach()
        self._claims = []

    def __enter__(self) -> "Kept":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _converted(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The tensor's values and its gradient, in `dtype`."""
    grad = tensor.grad if isinstance(tensor, nn.Parameter) else None
    check_memory(tensor, grad)
    with torch.inference_mode(False):  # or the model could not be trained afterwards
        return tensor.data.to(dtype), None if grad is None else grad.detach().to(dtype)


def _put(places: list[tuple[nn.Module, str]], converted: dict[int, tuple[Tensor, Tensor | None]]) -> None:
    """Install converted tensors. A parameter stays the same object, for its ties and its optimizer."""
    for module, name, tensor in [(module, name, own_tensors(module).get(name)) for module, name in places]:
        if id(tensor) in converted:
            values, grad = converted[id(tensor)]
            if isinstance(tensor, nn.Parameter):
                tensor.grad = None
                tensor.data = values
                tensor.grad = grad
            else:
                setattr(module, name, values)


def keep_fp32(model: nn.Module, patterns: Patterns) -> Kept:
    """Keep some modules of a half-precision model in float32, and add the casts that this needs.

    It works on a model that is cast to half, and under autocast. A kept module has float32 parameters and
    buffers, and runs with autocast off. Half tensors among its arguments are widened, also inside lists,
    tuples, dicts and dataclasses. `halfwise.check` can find the patterns for you.

    If you can, call this before you cast the model or load a checkpoint, so that the kept weights are never
    rounded. Call it before an optimizer's first step, too: as with any cast, existing optimizer state is not
    converted.

    Args:
        model: The model. It is changed in place.
        patterns: One glob pattern or several, matched against the whole names in `model.named_modules()`. A
            `*` also matches dots. A module is kept with everything inside it.

    Returns:
        A handle that lists the matches, and can undo the call.

    Raises:
        ValueError: There are no patterns, or a pattern matches nothing. The message gives the nearest names,
            and the model is unchanged.
        TypeError: `model` is not a module, a pattern is not a string, or a module to keep is TorchScript.

    **Casts.** What a kept module returns is not cast down, so a large value can travel along a residual
    stream. A cast is made only where float32 then meets half, in any module's `forward`:

    | where float32 meets half | what happens |
    |---|---|
    | addition, `cat`, and whatever else PyTorch promotes | the result is float32 |
    | a product with half weights | the input is cast down |
    | a linear, convolutional, attention or recurrent layer with half weights | the input is cast down |
    | a layer, group, RMS, batch or instance norm with half weights | runs in float32, and returns half |
    | a product or norm that uses a kept weight, in any module | runs in float32, under autocast too |
    | a product or attention of activations alone | runs in float32, or in autocast's dtype if that is on |
    | an update in place, such as `x += y` or `index_add_` | the destination keeps its dtype |

    So the model's output is float32 if no half layer follows the last kept one. If a residual stream is
    updated in place, also keep the module where it starts. A value that is out of range still overflows when
    it reaches a half weight, so keep that module too.

    **Using the model afterwards.**

    - Parameters are the same objects. A tied weight stays tied, and is float32 in every module that has it.
    - After `.half()`, `.bfloat16()` or `.to(...)`, kept tensors stay float32 and are not rounded. They do
      follow the device and the memory format, and `.double()` does widen them.
    - The keys of `state_dict` are unchanged. Checkpoints load in both directions, between a model with kept
      modules and one without.
    - A copy made by `deepcopy` or `pickle` has its modules kept too. To be able to undo that, copy the model
      and the handle together, as `(model, kept)`.
    - Training, activation checkpointing, `torch.compile(fullgraph=True)` and `torch.export` work.

    **Limits.**

    - The casts come from a `TorchFunctionMode`, which is on while any of the model's modules runs. In eager
      mode, it adds a little time to every call. It also turns off the fused inference path of
      `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
    - Another library's kernel that refuses mixed dtypes still raises. Keep its module too.
    - Under autocast, a parent that uses a view of a kept weight, such as `x @ child.weight.T`, must be kept
      itself.
    - In compiled code, a kept module's in-place change to a half argument does not reach the caller.
    - `nn.DataParallel` cannot replicate a model with kept modules.
    """
    return Kept(model, patterns)


def select(model: nn.Module, patterns: Patterns) -> dict[str, nn.Module]:
    """The modules that match, by name. A module that is in the model twice may match under either name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"keep_fp32: model must be an nn.Module, but is a {type(model).__name__}")
    single = isinstance(patterns, str | nn.Module) or not isinstance(patterns, Iterable)
    given: list[object] = [patterns] if single else list(patterns)
    if not given:
        raise ValueError("keep_fp32: no patterns were given")
    modules = dict(model.named_modules(remove_duplicate=False))
    matched: set[str] = set()
    for pattern in given:
        if not isinstance(pattern, str):
            raise TypeError(
                f"keep_fp32: a pattern is a string such as 'layers.*.norm', not a {type(pattern).__name__}"
            )
        if not (names := [name for name in modules if name == pattern or fnmatchcase(name, pattern)]):
            raise ValueError(f"keep_fp32: no module matches {pattern!r}. {_advice(pattern, list(modules))}")
        matched.update(names)
    return {name: module for name, module in modules.items() if name in matched}


def _advice(pattern: str, names: list[str]) -> str:
    if not (names := [name for name in names if name]):
        return "The model has no submodules; '*' names the model itself."

    def likeness(name: str) -> float:
        """How like the name or its end the pattern is. It often lacks the beginning, or has `*` for it."""
        ends = (name.split(".", start)[-1] for start in range(name.count(".") + 1))
        return max(difflib.SequenceMatcher(None, pattern.strip("*."), end).ratio() for end in ends)

    nearest = sorted(names, key=likeness, reverse=True)[:3]
    return f"The nearest names are {', '.join(map(repr, nearest))}."


def within(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """These modules and all inside them, once each."""
    return list({id(inner): inner for module in modules for inner in module.modules()}.values())


def _tensors_within(modules: Iterable[nn.Module]) -> dict[int, torch.Tensor]:
    """The parameters and buffers of these modules and of all inside them, by identity."""
    tensors = (tensor for module in within(modules) for tensor in own_tensors(module).values())
    return {id(tensor): tensor for tensor in tensors if tensor is not None}


def extra_bytes(model: nn.Module, patterns: Patterns, *, once_cast: bool = False) -> int:
    """How much the parameters and buffers would grow under `keep_fp32`. The model is not changed.

    With `once_cast`, the figure is for the model after `.half()` or `.bfloat16()`.
    """
    tensors = _tensors_within(select(model, patterns).values()).values()
    widened = (*HALF_DTYPES, torch.float32, torch.float64) if once_cast else HALF_DTYPES
    return sum(2 * tensor.numel() for tensor in tensors if tensor.dtype in widened)
