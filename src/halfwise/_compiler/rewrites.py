"""Changes to a traced graph before it is lowered."""

import math
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .._formats import BYTE_DTYPES, HALF_DTYPES
from .._internals.aten import ATTENTION
from .._internals.compiler import always_recompute, min_cut_rematerialization_partition, name_of
from . import views
from .sizes import layout_of, typical
from .usage import is_tensor, traced

_DEQUANTIZING = ("_to_copy", "prims.convert_element_type", "mul.Tensor", "div.Tensor")


def partition(joint: fx.GraphModule, *arguments: Any, can_save_inputs: bool, **options: Any) -> Any:
    """Cut a training graph in two. Backward computes again what is cheaper than saving."""
    if can_save_inputs:
        _dequantize_again(joint.graph)
    for node in joint.graph.nodes:
        if name_of(node) == "eq.Tensor":
            # As in a maximum's derivative. Computed again, in another kernel, a value could round otherwise.
            for operand in filter(is_tensor, node.all_input_nodes):
                if traced(operand).dtype in HALF_DTYPES:
                    operand.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    return min_cut_rematerialization_partition(joint, *arguments, **options)


def _dequantize_again(graph: fx.Graph) -> None:
    """Have backward start from 8-bit inputs too, so that no wide copy of them is saved."""
    # Backward would find other values in an input that the graph writes.
    changing = {node.args[0] for node in graph.nodes if name_of(node) == "copy_"}
    weights: set[Any] = set()  # and what is made of them by views, casts and scales
    for node in graph.nodes:
        if node in changing or not changing.isdisjoint(node.all_input_nodes):
            changing.add(node)
        elif node.op == "placeholder" and is_tensor(node) and traced(node).dtype in BYTE_DTYPES:
            weights.add(node)
        elif (views.is_view(node) or name_of(node) in _DEQUANTIZING) and _is_mostly(node, weights):
            weights.add(node)
            always_recompute(node)


def _is_mostly(node: fx.Node, weights: set[Any]) -> bool:
    """Whether it reads one of `weights`, and otherwise only what is smaller."""
    sources = [each for each in node.all_input_nodes if is_tensor(each)]
    sizes = [math.prod(map(typical, layout_of(traced(each)).shape)) for each in sources]
    return [each in weights for each, size in zip(sources, sizes, strict=True) if size == max(sizes)] == [
        True
    ]


def return_views_of_inputs(graph: fx.Graph) -> None:
    """Where a program returns a view of an input that it has changed, take that view of the input itself.

    The traced graph takes it of the input's new value. With symbolic sizes AOTAutograd then applies that
    view's strides to the input, whose own may differ. And a returned value cannot be computed in place.
    """
    copies = {node.args[1]: node for node in graph.nodes if name_of(node) == "copy_"}
    (output,) = graph.find_nodes(op="output")

    def redirected(node: Any) -> Any:
        if node in copies or not views.is_view(node):
            return copies.get(node, node)
        if (base := redirected(node.args[0])) is node.args[0]:
            return node
        with graph.inserting_before(output):
            return graph.node_copy(node, lambda each: base if each is node.args[0] else each)

    output.args = fx.map_arg(output.args, redirected)


def share_repeated_heads(graph: fx.Graph) -> None:
    """Where keys and values are copied once for each query head of a group, attend to the originals."""
    for node in graph.find_nodes(op="call_function", target=ATTENTION):
        query, *repeated = node.args[:3]
        key, value = map(_before_repeating, repeated)
        if key and value and layout_of(traced(key)).shape[1] == layout_of(traced(value)).shape[1]:
            node.args = (query, key, value, *node.args[3:])
            for copy in dict.fromkeys(repeated):
                _erase_unused(copy)


def _erase_unused(view: Any) -> None:
    if not view.users:
        base = view.args[0]
        view.graph.erase_node(view)
        _erase_unused(base)


def _before_repeating(node: Any) -> fx.Node | None:
    """The [batch, head, key, width] tensor of which `node` repeats each head."""
    shapes = []
    for names in (("view", "_unsafe_view"), ("clone",), ("expand",), ("unsqueeze",)):
        if name_of(node) not in names:
            return None
        shapes.append(layout_of(traced(node)).shape)
        node = node.args[0]
    (_, shape, strides), (merged, _, repeated, unit) = layout_of(traced(node)), shapes
    if strides[-1:] != (1,):  # PyTorch's kernel relies on that, without a check
        return None
    if len(shape) != 4 or len(repeated) != 5 or unit != (*shape[:2], 1, *shape[2:]):
        return None
    is_repeated = (*repeated[:2], *repeated[3:]) == shape and merged == (
        shape[0],
        shape[1] * repeated[2],
        *shape[2:],
    )
    return node if is_repeated else None
