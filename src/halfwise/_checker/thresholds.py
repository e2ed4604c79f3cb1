"""Where rounding ends and a fault begins."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple


class Limits(NamedTuple):
    """The thresholds for one format, as relative errors."""

    eps: float
    visible: float
    operator: float
    severe: float


@dataclass(frozen=True)
class Thresholds:
    """An error is the norm of a tensor's difference over the norm of its true values.

    Attributes:
        operator_eps: The error, in units of the format's eps, that one well-conditioned operator may add.
        visible_eps: The error, in the same units, below which a cause has had no effect on a result.
        lost_bits: The share of the format's bits that amplification, underflow or drift must cost.
        amplification: The condition number from which an operator amplifies rounding sharply.
        absorptions: How many times one line must lose its addend.
        lost_updates: The share of the weights whose update an optimizer's step must lose.
    """

    operator_eps: float = 3.0
    visible_eps: float = 2.0
    lost_bits: float = 0.5
    amplification: float = 32.0
    absorptions: float = 16.0
    lost_updates: float = 0.25

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise TypeError(f"Thresholds: {name} must be a number, but got {value!r}")
            if not value > 0:
                raise ValueError(f"Thresholds: {name} must be positive, but got {value!r}")
        if self.lost_bits > 1:
            raise ValueError(f"Thresholds: lost_bits is a share, at most 1, but got {self.lost_bits!r}")

    def limits(self, eps: float) -> Limits:
        return Limits(eps, self.visible_eps * eps, self.operator_eps * eps, eps ** (1 - self.lost_bits))
