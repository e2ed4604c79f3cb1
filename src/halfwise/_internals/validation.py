"""How a distribution checks the values that it is given."""

from typing import Any

from torch.distributions import Distribution


def check(distribution: Distribution, sample: Any) -> None:
    if distribution._validate_args:
        distribution._validate_sample(sample)


def turn_off(distribution: Distribution) -> None:
    distribution._validate_args = False
