"""The casts that a model needs once some of its tensors are float32.

They are made call by call, and not at the door of each module. So a float32 value stays float32 along a
residual stream and through a norm, and code that uses a weight or multiplies two activations is covered too.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._containers import enter, items_of, rebuild, tensors_in
from .._formats import HALF_DTYPES
from .._internals.interception import function_modes
from .._internals.tensors import times_changed
from .._ops.matmul import linear_op, matmul_op
from .._ops.mlp import mlp_op


class Rule(enum.Enum):
    """The dtype for a function that refuses a mix of float32 and half. Others promote by themselves."""

    LAYER = "the weight, which is the second argument, decides"
    PRODUCT = "the parameters among the operands decide; without any, float32"
    ATTENTION = "float32, except that a CPU takes a float32 mask as it is"
    NORM = "computed in float32, where the input fits, and returned in the dtype of the weight"
    UPDATE = "the destination, which is the first argument, decides"
    PROMOTE = "float32"


_NAMES = {
    Rule.LAYER: "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc "
    "convolution",
    Rule.PRODUCT: "matmul __matmul__ __rmatmul__ mm bmm addmm baddbmm addbmm einsum tensordot bilinear "
    "multi_head_attention_forward lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell "
    "grouped_mm _grouped_mm",
    Rule.ATTENTION: "scaled_dot_product_attention",
    Rule.NORM: "layer_norm group_norm rms_norm batch_norm instance_norm",
    Rule.UPDATE: "__setitem__ index_put_ index_add_ index_copy_ index_reduce_ scatter_ scatter_add_ "
    "scatter_reduce_ masked_scatter_ put_ lerp_ addmm_ baddbmm_ addbmm_ addmv_",
    Rule.PROMOTE: "mv addmv dot vdot inner vecdot multi_dot cross lerp prelu embedding_bag grid_sample cdist "
    "complex polar heaviside index_put index_add index_copy index_reduce scatter scatter_add scatter_reduce "
    "masked_scatter put meshgrid isclose allclose binary_cross_entropy binary_cross_entropy_with_logits "
    "cross_entropy nll_loss mse_loss smooth_l1_loss huber_loss",
}

RULES: dict[Any, Rule] = {
    getattr(home, name): rule
    for rule, names in _NAMES.items()
    for name in names.split()
    for home in (torch, torch.Tensor, functional, torch.linalg)
    if hasattr(home, name)
} | {linear_op: Rule.LAYER, matmul_op: Rule.PRODUCT, mlp_op: Rule.PRODUCT}
_AUTOCAST_HANDLES = (Rule.LAYER, Rule.PRODUCT, Rule.ATTENTION)


class ArgumentCasts:
    """Casts one call's arguments, and writes back what the call changes, as in a cache."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._sources = HALF_DTYPES if dtype is torch.float32 else (torch.float32,)
        self._tensors: list[tuple[Tensor, Tensor, int | None]] = []
        self._containers: list[tuple[Any, Any, list[Any], list[Any]]] = []

    def cast(self, value: Any, enclosing: tuple[Any, ...] = ()) -> Any:
        if not any(tensor.dtype in self._sources for tensor in tensors_in(value, enclosing)):
            return value
        if isinstance(value, Tensor):
            return self._cast_tensor(value)
        enclosing, items = enter(value, enclosing), items_of(value)
        converted = [self.cast(item, enclosing) for item in items]
        copy = rebuild(value, converted)
        if isinstance(value, (list, dict)):
            self._containers.append((value, copy, items, converted))
        return copy

    def _cast_tensor(self, tensor: Tensor) -> Tensor:
        for original, copy, _ in self._tensors:
            if original is tensor:
                return copy
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # an inference tensor counts no changes
                copy = tensor.to(self._dtype)
        else:
            copy = tensor.to(self._dtype)
        version = 0 if torch.compiler.is_compiling() else times_changed(copy)
        self._tensors.append((tensor, copy, version))
        return copy

    def write_back(self) -> None:
        if not torch.compiler.is_compiling():
            for tensor, copy, version in self._tensors:
                if times_changed(copy) != version:
                    tensor.copy_(copy)
        for container, copy, items, converted in self._containers:
            now = items_of(copy)
            same_keys = isinstance(container, list) or list(container) == list(copy)
            if (
                same_keys
                and len(now) == len(converted)
                and all(a is b for a, b in zip(now, converted, strict=True))
            ):
                continue
            returned = [_original(item, items, converted) for item in now]
            container.clear()
            if isinstance(container, list):
                container.extend(returned)
            else:
                for key, item in zip(copy, returned, strict=True):
                    container[key] = item


def _original(item: Any, originals: list[Any], converted: list[Any]) -> Any:
    for original, copy in zip(originals, converted, strict=True):
        if item is copy:
            return original
    return item


def is_autocast(device: str) -> bool:
    return device != "meta" and torch.is_autocast_enabled(device)


class MixedDtypes(TorchFunctionMode):
    """Casts operands by `RULES`. `find_kept` walks the model for the kept tensors, so it is called late."""

    def __init__(self, find_kept: Callable[[], list[Tensor]]) -> None:
        super().__init__()
        self._find_kept = find_kept
        self._kept: set[Tensor] | None = None

    @staticmethod
    def is_active() -> bool:
        return any(isinstance(mode, MixedDtypes) for mode in function_modes())

    def _any_kept(self, tensors: list[Tensor]) -> bool:
        if self._kept is None:
            self._kept = set(self._find_kept())
        # Tensors hash by identity. Dynamo in PyTorch 2.10 cannot trace `id` of an activation.
        return any(tensor in self._kept for tensor in tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rule = RULES.get(func)
        if rule is None or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        wide = [tensor for tensor in tensors if tensor.dtype is torch.float32]
        half = [tensor for tensor in tensors if tensor.dtype in HALF_DTYPES]
        if wide and rule in _AUTOCAST_HANDLES and is_autocast(wide[0].device.type):
            if not self._any_kept(wide):
                return func(*args, **kwargs)
            with torch.autocast(wide[0].device.type, enabled=False):
                return _call_in(torch.float32, func, args, kwargs)
        if not (wide and half):
            return func(*args, **kwargs)
        if rule is Rule.NORM:
            if tensors[0].dtype is torch.float32:
                return _normalise(func, args, kwargs).to(half[0].dtype)
            # PyTorch itself takes a half input with float32 weights, and some models rely on that.
            return _normalise(func, args, kwargs) if self._any_kept(wide) else func(*args, **kwargs)
        if rule is Rule.ATTENTION and tensors[0].is_cpu and all(x.dtype in HALF_DTYPES for x in tensors[:3]):
            return func(*args, **kwargs)
        return _call_in(_common_dtype(rule, args, kwargs, tensors), func, args, kwargs)


def _common_dtype(rule: Rule, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> torch.dtype:
    deciding: list[Tensor] = []
    if rule is Rule.UPDATE:
        deciding = tensors[:1]
    elif rule is Rule.LAYER:
        deciding = tensors_in(args[1] if len(args) > 1 else kwargs.get("weight"))
    elif rule is Rule.PRODUCT:
        deciding = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
    if deciding and all(tensor.dtype in HALF_DTYPES for tensor in deciding):
        return deciding[0].dtype
    return torch.float32


def _call_in(dtype: torch.dtype, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = ArgumentCasts(dtype).cast((args, kwargs))
    return func(*args, **kwargs)


def _normalise(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    wide_args, wide_kwargs = ArgumentCasts(torch.float32).cast((args, kwargs))
    result = func(*wide_args, **wide_kwargs)
    # The kernels update running statistics without counting that as a change.
    if func in _STATISTICS:
        first, flag, flag_name = _STATISTICS[func]
        if args[flag] if flag < len(args) else kwargs.get(flag_name):
            for place, name in ((first, "running_mean"), (first + 1, "running_var")):
                old = args[place] if place < len(args) else kwargs.get(name)
                if old is not None and old.dtype in HALF_DTYPES:
                    old.copy_(wide_args[place] if place < len(args) else wide_kwargs[name])
    return result


# The position of the running mean, and the position and name of the flag under which it is updated.
_STATISTICS: dict[Any, tuple[int, int, str]] = {
    nn.functional.batch_norm: (1, 5, "training"),
    nn.functional.instance_norm: (1, 5, "use_input_stats"),
    torch.batch_norm: (3, 5, "training"),
    torch.instance_norm: (3, 5, "use_input_stats"),
}
