"""Looking over autograd's graph before a backward pass, for steps that no operator's hook can tell apart.

Their nodes get hooks for that one pass. Forward passes, and so generation, pay nothing.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._formats import HALF_DTYPES
from .._internals import autograd
from .._internals.dispatch import hide_from_dynamo
from . import accumulation, functional, hooks, wide_nodes


class _Thread(threading.local):
    # Threads may share a graph, and then each one's pass calls the other's hooks too.
    current_pass: object = None


_thread = _Thread()


def install() -> None:
    functional.replace_code(autograd.run_engine, _run)
    for function in (autograd.run_engine, _run):
        hide_from_dynamo(function, with_callees=False)


def _run(engine: Callable[..., Any], roots: Sequence[Any], *arguments: Any, **keywords: Any) -> Any:
    if not (hooks.active or hooks.is_serving()):
        return engine(roots, *arguments, **keywords)
    this_pass, outer_pass = object(), _thread.current_pass
    handles: list[Any] = []
    try:
        _thread.current_pass = this_pass
        _add_hooks(roots, arguments[3] if arguments[3:] else keywords.get("inputs"), this_pass, handles)
        if handles and autograd.is_compiled():  # which could not trace the hooks
            with autograd.uncompiled():
                return engine(roots, *arguments, **keywords)
        return engine(roots, *arguments, **keywords)
    finally:
        _thread.current_pass = outer_pass
        for handle in handles:
            handle.remove()


def _add_hooks(
    roots: Sequence[Any], inputs: Sequence[Any] | None, this_pass: object, handles: list[Any]
) -> None:
    def own(hook: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_in_pass, this_pass, hook)

    edges = _edges(roots, inputs)
    if autograd.is_compiled() and not any(map(autograd.may_get_half, edges)):
        return
    for node in wide_nodes.among(edges):
        handles.append(node.register_prehook(own(functools.partial(wide_nodes.enter, type(node).__name__))))
        handles.append(node.register_hook(own(wide_nodes.leave)))
        autograd.put_first(handles[-1])  # or the node's other hooks would run in float32
    for node, sums in _long_sums(edges):
        handles.append(node.register_hook(own(functools.partial(accumulation.corrected, sums))))


def _in_pass(this_pass: object, hook: Callable[..., Any], *gradients: Any) -> Any:
    return hook(*gradients) if _thread.current_pass is this_pass else None


hide_from_dynamo(_add_hooks)
hide_from_dynamo(_in_pass)


def _edges(roots: Sequence[Any], inputs: Sequence[Any] | None) -> dict[Any, tuple[Any, ...]]:
    """Each node that the pass may run, and where its gradients go. Nothing if the pass starts on a GPU."""
    waiting = [autograd.node_of(root) for root in roots if getattr(root, "is_cpu", True)]
    # No node leads to a later one. A loop that takes a gradient at each step must not walk its whole past.
    oldest = min(map(autograd.first_node_number, inputs or ()), default=0)
    edges: dict[Any, tuple[Any, ...]] = {None: ()}
    while waiting:
        if (node := waiting.pop()) not in edges and not (oldest and autograd.node_number(node) < oldest):
            edges[node] = onward = node.next_functions
            for target, _ in onward:
                waiting.append(target)
    del edges[None]
    return edges


def _long_sums(edges: dict[Any, tuple[Any, ...]]) -> Iterator[tuple[Any, list[accumulation.Sum | None]]]:
    """Each node that adds to a long sum that may be half, with the sum that each of its gradients goes to."""
    uses = collections.Counter(itertools.chain.from_iterable(edges.values()))
    sums = {
        edge: accumulation.Sum(count)
        for edge, count in uses.items()
        if count > accumulation.FEW_TERMS and edge[0] and autograd.leaf_dtype(edge[0]) in (None, *HALF_DTYPES)
    }
    for node, onward in edges.items() if sums else ():
        if not sums.keys().isdisjoint(onward):
            yield node, list(map(sums.get, onward))
