"""A step of Adam or SGD. Half parameters are updated here, and the others by PyTorch's own step."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._backends.update_rules import Numbers, Rule
from . import tensors
from .tensors import Update

Group = dict[str, Any]
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# What `GradScaler` puts on an optimizer for one step.
_SCALER_NAMES = ("grad_scale", "found_inf")


class Parameter(NamedTuple):
    """One parameter at one step."""

    weight: Tensor
    place: int  # among all of the optimizer's
    group: Group
    state: dict[str, Any]
    grad_scale: float  # what its gradient is to be multiplied by
    state_dtype: torch.dtype

    def key(self, step: int) -> int:
        return tensors.key_of(self.group.get("seed", 0), step, self.place)

    def new_state(self) -> Tensor:
        return torch.zeros_like(self.weight, dtype=self.state_dtype)


def adam(parameter: Parameter) -> Update:
    weight, _, group, state, grad_scale, _ = parameter
    grad: Any = weight.grad
    if grad.is_sparse:
        raise RuntimeError("Adam does not support sparse gradients, please consider SparseAdam instead")
    names = MOMENTS[: 2 + group["amsgrad"]]
    if not state:
        device = weight.device if group["fused"] or group["capturable"] else "cpu"
        state["step"] = torch.zeros((), dtype=torch.float32, device=device)
        state.update({name: parameter.new_state() for name in names})
    step = int(state["step"]) + 1
    rate, decay, first, second = map(float, (group["lr"], group["weight_decay"], *group["betas"]))
    penalty, shrinkage = (0.0, rate * decay) if group["decoupled_weight_decay"] else (decay, 0.0)
    root_bias = math.sqrt(1 - second**step)
    correction, decays = root_bias / (1 - first**step), (first, 1 - first, second, 1 - second)
    numbers = Numbers(
        rate * correction, grad_scale, penalty, shrinkage, *decays, correction, group["eps"] * root_bias
    )
    moments = [state[name] for name in names]
    rule = Rule("adam", penalty != 0, has_float16_squares=moments[1].dtype is torch.float16)
    return tensors.prepare(rule, numbers, parameter.key(step), weight, grad, moments)


def sgd(step: int, parameter: Parameter) -> Update:
    weight, _, group, state, grad_scale, _ = parameter
    grad: Any = weight.grad
    rate, penalty, momentum = (float(group[name]) for name in ("lr", "weight_decay", "momentum"))
    velocity = state.get("momentum_buffer")
    gain = 1.0 if velocity is None else 1 - group["dampening"]
    numbers = Numbers(rate, grad_scale, penalty, momentum=momentum, gain=gain)
    if grad.is_sparse and (velocity is None or velocity.is_sparse):
        if penalty:
            raise RuntimeError("halfwise: SGD with weight decay does not support sparse gradients")
        return partial(_sparse_sgd, parameter, numbers, step)
    if momentum and (velocity is None or velocity.is_sparse):
        velocity = state["momentum_buffer"] = (
            parameter.new_state() if velocity is None else velocity.to_dense()
        )
    rule = Rule("sgd", penalty != 0, group["nesterov"])
    velocities: Any = [velocity] if momentum else []
    return tensors.prepare(
        rule, numbers, parameter.key(step), weight, grad.to_dense() if grad.is_sparse else grad, velocities
    )


def _sparse_sgd(parameter: Parameter, numbers: Numbers, step: int) -> None:
    """Only the rows that have a gradient or a velocity are touched."""
    weight, _, group, state, _, state_dtype = parameter
    direction = grad = (weight.grad.float() * numbers.grad_scale).coalesce()  # type: ignore[union-attr]
    if numbers.momentum:
        velocity = state.get("momentum_buffer")
        velocity = (
            grad
            if velocity is None
            else (velocity.float() * numbers.momentum + grad * numbers.gain).coalesce()
        )
        state["momentum_buffer"] = velocity.to(state_dtype)
        direction = (grad + velocity * numbers.momentum).coalesce() if group["nesterov"] else velocity
    rows = weight[places := tuple(direction.indices())]
    tensors.prepare(Rule("sgd"), Numbers(numbers.rate), parameter.key(step), rows, direction.values())()
    weight[places] = rows


def run_update(weight: Tensor, update: Update) -> Tensor:
    """The dispatcher never sees an update, so `halfwise run --report` times it by wrapping this."""
    update()
    return weight


def step(
    optimizer: Optimizer,
    closure: Callable[[], Any] | None,
    prepare: Callable[[Parameter], Update],
    stock_step: Callable[[Optimizer], Any],
    takes: Callable[[Tensor], bool],
    state_dtype: torch.dtype | None = None,
) -> Any:
    """`takes` says which parameters `prepare` gets. By default their state has their own dtype."""
    with torch.enable_grad():
        loss = closure() if closure else None
    scale, found_inf = (getattr(optimizer, name, None) for name in _SCALER_NAMES)
    if found_inf is not None and found_inf:
        return loss
    unscale, place = 1.0 if scale is None else 1 / float(scale), 0
    left: list[Group] = []
    taken: list[Parameter] = []
    with torch.no_grad():
        for group in optimizer.param_groups:
            left.append(group | {"params": []})
            grad_scale = -unscale if group["maximize"] else unscale
            for weight in group["params"]:
                if weight.grad is not None and not group["differentiable"] and takes(weight):
                    state = optimizer.state.get(weight, {})
                    taken.append(
                        Parameter(weight, place, group, state, grad_scale, state_dtype or weight.dtype)
                    )
                elif weight.grad is not None:
                    left[-1]["params"].append(weight)
                    if scale is not None:
                        weight.grad *= unscale
                place += 1
        for parameter, update in [(each, prepare(each)) for each in taken]:
            run_update(parameter.weight, update)
        for parameter in taken:
            if "step" in parameter.state:
                parameter.state["step"] += 1
            if parameter.state:
                optimizer.state[parameter.weight] = parameter.state
    if left := [group for group in left if group["params"]]:
        with _only(optimizer, left), torch.set_grad_enabled(optimizer.defaults["differentiable"]):
            stock_step(optimizer)
    return loss


@contextmanager
def _only(optimizer: Optimizer, groups: list[Group]) -> Iterator[None]:
    """Let PyTorch's step see only these groups, with gradients that need no unscaling."""
    attributes = vars(optimizer)
    before = {name: attributes.pop(name) for name in ("param_groups", *_SCALER_NAMES) if name in attributes}
    try:
        optimizer.param_groups = groups
        yield
    finally:
        attributes.update(before)
