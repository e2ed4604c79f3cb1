"""PyTorch's optimizers, with another step for half parameters."""

import inspect
from collections.abc import Callable
from itertools import chain
from typing import Any, ClassVar

import torch

from .._stepping import steps, tensors

# It has float32's range. A float16 second moment underflows for any gradient below 0.008.
_STATE_DTYPE = torch.bfloat16


def _check_seed(seed: object) -> None:
    if type(seed) is not int:
        raise TypeError(f"halfwise: seed must be an int, but is {seed!r}")


class _Stochastic(torch.optim.Optimizer):
    _stock: ClassVar[Any]
    # So `GradScaler` leaves the unscaling to `step`, which does it in float32.
    _step_supports_amp_scaling = True

    def _prepare(self, parameter: steps.Parameter) -> tensors.Update:
        raise NotImplementedError

    def _set_seed(self, seed: int) -> None:
        _check_seed(seed)
        self.defaults["seed"] = seed
        for group in self.param_groups:
            group.setdefault("seed", seed)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, as in PyTorch.

        Args:
            param_group: The parameters and their settings, which may include a `seed`.

        Raises:
            TypeError: The group's `seed` is not an int.
        """
        if isinstance(param_group, dict):
            _check_seed(param_group.get("seed", 0))
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        With a `GradScaler`, the gradients of half parameters are unscaled here, in float32. A step whose
        gradients overflowed changes nothing.

        Args:
            closure: A function that evaluates the model again and returns the loss.

        Returns:
            What `closure` returned, or `None` without one.

        Raises:
            RuntimeError: A gradient is sparse, and this is Adam, AdamW, or SGD with weight decay.
            ValueError: A half weight's elements share memory, or its state has another shape or device.
        """
        return self._step(closure)

    # Not on `step` itself, whose `self` PyTorch 2.10 would then lose in `torch.compile(optimizer.step)`.
    @torch.compiler.disable
    def _step(self, closure: Callable[[], Any] | None) -> Any:
        stock_step = inspect.unwrap(self._stock.step)  # or the hooks of a step would run twice
        return steps.step(self, closure, self._prepare, stock_step, tensors.is_half, _STATE_DTYPE)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state that this optimizer or its `torch.optim` namesake saved.

        The state of half parameters is converted to bfloat16.

        Args:
            state_dict: The result of `state_dict()`.

        Raises:
            ValueError: The saved parameter groups do not match this optimizer's, as in PyTorch.
        """
        loaded = [state_dict]
        # PyTorch casts state to each parameter's dtype. This sees it before that, and after any other hooks.
        with (
            self.register_load_state_dict_pre_hook(lambda _, latest: loaded.append(latest)),
            self.register_load_state_dict_post_hook(lambda _: self._restore(loaded[-1]), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restore(self, state_dict: dict[str, Any]) -> None:
        saved, own = (
            chain(*(group["params"] for group in groups))
            for groups in (state_dict["param_groups"], self.param_groups)
        )
        with torch.no_grad():
            for name, weight in zip(saved, own, strict=True):
                for key, value in (
                    state_dict["state"].get(name, {}).items() if tensors.is_half(weight) else ()
                ):
                    if key in (*steps.MOMENTS, "momentum_buffer") and value is not None:
                        self.state[weight][key] = value.to(weight.device, _STATE_DTYPE, copy=True)
        self._set_seed(self.defaults["seed"])


class Adam(_Stochastic, torch.optim.Adam):
    """`torch.optim.Adam`, with stochastic rounding for half parameters.

    Args:
        *arguments: The positional arguments of `torch.optim.Adam`.
        seed: Decides the random bits of the rounding. It is 0 by default.
        **keywords: The keyword arguments of `torch.optim.Adam`.

    Raises:
        TypeError: `seed` is not an int.
        ValueError: `torch.optim.Adam` would raise it.
    """

    _stock = torch.optim.Adam

    def __init__(self, *arguments: Any, seed: int = 0, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._set_seed(seed)

    def _prepare(self, parameter: steps.Parameter) -> tensors.Update:
        return steps.adam(parameter)


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with stochastic rounding for half parameters.

    Args:
        *arguments: The positional arguments of `torch.optim.AdamW`.
        seed: Decides the random bits of the rounding. It is 0 by default.
        **keywords: The keyword arguments of `torch.optim.AdamW`.

    Raises:
        TypeError: `seed` is not an int.
        ValueError: `torch.optim.AdamW` would raise it.
    """


class SGD(_Stochastic, torch.optim.SGD):
    """`torch.optim.SGD`, with stochastic rounding for half parameters.

    Args:
        *arguments: The positional arguments of `torch.optim.SGD`.
        seed: Decides the random bits of the rounding. It is 0 by default.
        **keywords: The keyword arguments of `torch.optim.SGD`.

    Raises:
        TypeError: `seed` is not an int.
        ValueError: `torch.optim.SGD` would raise it.
    """

    _stock = torch.optim.SGD

    def __init__(self, *arguments: Any, seed: int = 0, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._set_seed(seed)

    def _prepare(self, parameter: steps.Parameter) -> tensors.Update:
        if "step" not in parameter.state:
            parameter.state["step"] = torch.tensor(0, device="cpu")
        return steps.sgd(int(parameter.state["step"]) + 1, parameter)


def _with_seed(stock: type) -> inspect.Signature:
    signature, seed = (
        inspect.signature(stock),
        inspect.Parameter("seed", inspect.Parameter.KEYWORD_ONLY, default=0),
    )
    return signature.replace(parameters=[*signature.parameters.values(), seed])


# Trainers read a signature to decide which options to pass.
for _ours, _stock in ((Adam, torch.optim.Adam), (AdamW, torch.optim.AdamW), (SGD, torch.optim.SGD)):
    _ours.__signature__ = _with_seed(_stock)  # type: ignore[union-attr]
