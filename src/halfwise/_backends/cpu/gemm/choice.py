"""Choosing a product's kernels before its sizes are known, as a compiled graph has to."""

import functools
from typing import NamedTuple

from ..isa import Isa
from ..jit import Launch
from . import launch, route
from .arguments import Geometry, Variant
from .route import Route

# Where the rows vary, a few of them take the kernel for the next of these.
_HEIGHTS = (2, 4, 8, 12, 16, 24, 32)


class Choice(NamedTuple):
    typical: Geometry  # with a large number for each size that varies
    rows_vary: bool
    variant: Variant

    def bind(self, g: Geometry, target: Isa, threads: int) -> Launch:
        if self.rows_vary:
            _compile_for_any_rows(self, target)
        return self._bind(g, target, threads)

    def _bind(self, g: Geometry, target: Isa, threads: int) -> Launch:
        rows = next((height for height in _HEIGHTS if self.rows_vary and height >= g.rows), g.rows)
        built_for = self.typical._replace(rows=rows)
        chosen = route.own_route(built_for)
        return launch.bind(
            chosen, g, self.variant, target, threads, None if chosen is Route.BLOCKED else built_for
        )


@functools.cache
def _compile_for_any_rows(choice: Choice, target: Isa) -> None:
    for rows in (*_HEIGHTS, choice.typical.rows):
        choice._bind(choice.typical._replace(rows=rows), target, 1)
