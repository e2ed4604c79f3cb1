"""The products that `info` and `bench` show."""

from typing import NamedTuple

import torch


class Sample(NamedTuple):
    purpose: str
    rows: int
    columns: int
    depth: int
    weight_transposed: bool

    @property
    def label(self) -> str:
        return f"{self.purpose} {self.rows}×{self.columns}×{self.depth}"

    def operands(self, dtype: torch.dtype, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor]:
        shape = (self.columns, self.depth) if self.weight_transposed else (self.depth, self.columns)
        weight = torch.randn(shape, device=device).to(dtype)
        x = torch.randn(self.rows, self.depth, device=device).to(dtype)
        return x, weight.t() if self.weight_transposed else weight


SAMPLES = (
    Sample("linear", 1, 8192, 4096, True),
    Sample("a @ b", 1, 8192, 4096, False),
    Sample("linear", 8, 4096, 4096, True),
    Sample("linear", 32, 2048, 2048, True),
    Sample("linear", 512, 1024, 1024, True),
    Sample("a @ b", 512, 1024, 1024, False),
)
