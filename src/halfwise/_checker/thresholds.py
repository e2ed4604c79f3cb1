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
    """The limits that `check()` uses to tell a fault from ordinary rounding.

    An error is the norm of a tensor's difference from its true values, divided by the norm of those values.
    Some limits are in units of the format's eps. That is 2⁻¹⁰ for float16 and tf32, and 2⁻⁷ for bfloat16 and
    bf32.

    Attributes:
        operator_eps: The error that one well-conditioned operator may add, in eps.
        visible_eps: The error below which a result counts as unharmed, in eps.
        lost_bits: The share of the format's bits that amplification, absorption, underflow or drift must cost
            before it is reported.
        amplification: The condition number from which an operator counts as amplifying rounding sharply.
        absorptions: How many times one line must lose what it adds before it is reported.
        lost_updates: The share of the weights whose update an optimizer's step must lose before it is
            reported.

    Raises:
        TypeError: A value is not a number.
        ValueError: A value is not positive, or `lost_bits` is over 1.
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
        """Convert the thresholds to relative errors, for one format.

        Args:
            eps: The format's eps.

        Returns:
            A named tuple of `eps`, `visible`, `operator` and `severe`. The last three come from
            `visible_eps`, `operator_eps` and `lost_bits`.
        """
        return Limits(eps, self.visible_eps * eps, self.operator_eps * eps, eps ** (1 - self.lost_bits))
