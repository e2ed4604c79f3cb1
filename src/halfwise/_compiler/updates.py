"""Writing into memory that already holds values: when a scatter may, and what has to be stored first.

The traced graph is functional. It says `new = index_copy(cache, ...)`, and at its end `cache.copy_(new)`.
Taken at its word, that copies a whole cache twice for each token.
"""

from typing import Any

from torch import fx

from .._internals.compiler import may_write
from .formulas import Access, Buffer, Formula, Value, load
from .lowering import Lowering
from .sizes import lie_alike


def updatable(low: Lowering, node: fx.Node, base: fx.Node) -> Formula:
    """Memory for a scatter's result, with `base`'s values. It is `base`'s own, if nothing needs those."""
    if _may_overwrite(low, node, base):
        return in_place(low, node, base)
    low.homes[node] = low.store(low.value(base), load(Buffer(low.layout(node))))
    return low.homes[node]


def in_place(low: Lowering, node: fx.Node, base: fx.Node) -> Formula:
    low.in_place_of[node], low.homes[node] = base, low.settle(base)
    return low.homes[node]


def _may_overwrite(low: Lowering, node: fx.Node, base: fx.Node) -> bool:
    usage, root = low.usage, low.usage.root[base]
    if root not in low.homes or not lie_alike(*low.layout(base)[1:], low.layout(node).strides):
        return False
    buffer = low.homes[root].buffer
    if buffer in low.aliased or usage.is_read_after(root, node, but=usage.copied_back.get(node, ())):
        return False
    if buffer.is_given:  # an output must not be an input's memory
        return node in usage.copied_back and not usage.is_returned(node)
    return base is root and low.homes[root].shape == buffer.layout.shape


def prepare_to_write(low: Lowering, node: fx.Node) -> None:
    """Store whatever a later node would otherwise take from the memory that `node` is about to change."""
    buffer, usage = low.homes[node].buffer, low.usage
    if buffer.is_given:
        low.written.add(buffer)
    overwritten = usage.root[low.in_place_of.get(node, node)]
    earlier_scatters = [each for each in low.in_place_of if each is not node and not may_write(each)]
    for each in (*low.pending, *earlier_scatters):
        is_live = each is not overwritten and usage.is_read_after(each, node, usage.copied_back.get(node, ()))
        if is_live and any(_may_lie_in(low, access, buffer) for access in low.value(each).accesses):
            if low.in_place_of.pop(each, None):
                low.pending[each] = low.homes.pop(each)
            low.settle(each)


def apart(low: Lowering, value: Value, target: Formula, elementwise: bool = True) -> Any:
    """`value`, or a copy if it reads `target`'s memory, other than each element that it replaces."""
    own = target.access if elementwise and isinstance(value, Formula) and not value.looks_up else None
    clashes = any(_may_lie_in(low, access, target.buffer) and access != own for access in value.accesses)
    return low.temporary(value) if clashes else value


def _may_lie_in(low: Lowering, access: Access, buffer: Buffer) -> bool:
    other = access.buffer
    return other is buffer or (buffer in low.aliased and other is not None and other.is_given)
