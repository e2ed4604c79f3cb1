"""The modes, and what each one sets."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Settings:
    """A mode sets one of the three, and leaves the others to the modes around it."""

    products: str | None = None  # a value of `fp32_precision`
    default_dtype: torch.dtype | None = None
    autocast_dtype: torch.dtype | None = None
    cuda_rules: bool = False


SETTINGS = {
    "ieee": Settings(products="ieee"),
    "bf32": Settings(products="bf16"),
    "tf32": Settings(products="tf32"),
    "float16": Settings(default_dtype=torch.float16),
    "bfloat16": Settings(default_dtype=torch.bfloat16),
    "autocast-float16": Settings(autocast_dtype=torch.float16),
    "autocast-bfloat16": Settings(autocast_dtype=torch.bfloat16),
    "cuda-autocast-float16": Settings(autocast_dtype=torch.float16, cuda_rules=True),
    "cuda-autocast-bfloat16": Settings(autocast_dtype=torch.bfloat16, cuda_rules=True),
}

NAMES: tuple[str, ...] = tuple(SETTINGS)
"""The names of all the modes that `mode()` takes."""


def settings_of(name: object) -> Settings:
    if isinstance(name, str) and name in SETTINGS:
        return SETTINGS[name]
    error = ValueError if isinstance(name, str) else TypeError
    raise error(f"unknown precision mode {name!r}; the modes are {', '.join(NAMES)}")
