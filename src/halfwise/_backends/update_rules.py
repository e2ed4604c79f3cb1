"""The arithmetic of an optimizer's step. It is written once, for a kernel's vectors and for float32 tensors.

A rule takes a weight, what it moves by or towards, and its state. It returns the new weight and state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_FLOAT16 = torch.finfo(torch.float16)
# A counter is mixed into random bits by x ^= x >> shift, and then x *= factor.
# The constants were found with Chris Wellons's hash prospector.
MIXING = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))


class Functions(NamedTuple):
    """What the two kinds of value spell differently."""

    sqrt: Callable[..., Any]
    maximum: Callable[..., Any]
    where: Callable[..., Any]


class Numbers(NamedTuple):
    """What may change from step to step."""

    rate: float
    grad_scale: float = 1.0  # negative to maximize
    penalty: float = 0.0  # weight decay that joins the gradient
    shrinkage: float = 0.0  # and that does not, times the learning rate
    momentum: float = 0.0
    gain: float = 1.0  # the gradient's share in the first moment
    square_momentum: float = 0.0
    square_gain: float = 1.0
    # The first moment's correction for bias over that of the second's root. Adam's `rate` includes it.
    correction: float = 1.0
    eps: float = 0.0  # over the root's correction


class Rule(NamedTuple):
    name: str
    has_penalty: bool = False
    is_nesterov: bool = False
    has_float16_squares: bool = False

    def __call__(
        self, numbers: Any, functions: Functions, weight: Any, source: Any, *state: Any
    ) -> list[Any]:
        if self.name == "lerp":
            return [weight + (source - weight) * numbers.rate]
        grad = source * numbers.grad_scale
        if self.has_penalty:
            grad = grad + weight * numbers.penalty
        direction, *new_state = (self._adam if self.name == "adam" else self._sgd)(
            numbers, functions, grad, *state
        )
        # As one change: 1 − shrinkage could round to 1.
        return [weight - (direction * numbers.rate + weight * numbers.shrinkage), *new_state]

    def _sgd(self, numbers: Any, functions: Functions, grad: Any, *state: Any) -> list[Any]:
        if not state:
            return [grad]
        velocity = state[0] * numbers.momentum + grad * numbers.gain
        return [grad + velocity * numbers.momentum if self.is_nesterov else velocity, velocity]

    def _adam(
        self, numbers: Any, functions: Functions, grad: Any, mean: Any, square: Any, *largest: Any
    ) -> list[Any]:
        mean = mean * numbers.momentum + grad * numbers.gain
        squares = [square * numbers.square_momentum + grad * grad * numbers.square_gain]
        squares += [functions.maximum(squares[0], each) for each in largest]
        root = functions.sqrt(squares[-1])
        if self.has_float16_squares:
            # A square that has underflowed says only that it is small, so the step is kept within the rate.
            least = functions.maximum(mean, -mean) * numbers.correction
            root = functions.where(squares[-1] < _FLOAT16.tiny, functions.maximum(root, least), root)
            squares = [functions.where(each > _FLOAT16.max, _FLOAT16.max, each) for each in squares]
        return [mean / (root + numbers.eps), mean, *squares]
