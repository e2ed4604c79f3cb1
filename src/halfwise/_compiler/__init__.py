"""The `torch.compile` back end. It turns the ATen graphs of Dynamo and AOTAutograd into native runs."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._accelerate import hooks, ledger, switch
from .._internals.compiler import aot_autograd, boxed, name_of, without_graph
from . import rewrites
from .decompositions import decompositions
from .lowering import Lowering
from .program import Program, Sources, log
from .rules import RULES
from .sizes import layout_of, size_of
from .usage import objection, traced


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """What `torch.compile(backend="halfwise")` calls for each graph that Dynamo captures."""
    if settings:
        raise ValueError(f"halfwise: the compile back end has no modes or options, but got {settings}")
    switch.install_hooks()
    can_save_inputs = not any(isinstance(x, torch.Tensor) and x.is_inference() for x in example_inputs)
    compile_ = aot_autograd(
        fw_compiler=_compile,
        bw_compiler=functools.partial(_compile, is_backward=True),
        inference_compiler=_compile_inference,
        partition_fn=functools.partial(rewrites.partition, can_save_inputs=can_save_inputs),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    with hooks.serving():
        return without_graph(compile_(graph, example_inputs))


def _compile_inference(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Program:
    rewrites.return_views_of_inputs(module.graph)
    rewrites.share_repeated_heads(module.graph)
    module.recompile()
    return _compile(module, example_inputs)


def _compile(module: fx.GraphModule, example_inputs: Sequence[Any], is_backward: bool = False) -> Program:
    sources = _sources(module.graph)
    lowering = Lowering(module.graph, list(sources), RULES, is_backward)
    _report(lowering)
    return boxed(Program(module, lowering, sources))


def _report(lowering: Lowering) -> None:
    runs = lowering.driver.runs
    left = collections.Counter((name_of(node), reason) for node, reason in lowering.left)
    counts = sum(len(run.steps) for run in runs), len(runs), left.total()
    log.info("compiled a graph; steps: %d, native runs: %d, calls left to PyTorch: %d", *counts)
    for (name, reason), count in left.most_common():
        log.info("left to PyTorch: %d × %s, as %s", count, name, reason)
    ledger.nodes_left.update(left)


def _sources(graph: fx.Graph) -> Sources:
    """Each symbol is an input, or else a size or a stride of one."""
    numbers: Sources = {}
    of_tensors: Sources = {}
    for place, value in enumerate(map(traced, graph.find_nodes(op="placeholder"))):
        if isinstance(value, torch.SymInt) and not value.node.is_nested_int():
            numbers[size_of(value)] = place, int
        elif isinstance(value, torch.Tensor) and not objection(value):
            for method, sizes in zip(("size", "stride"), layout_of(value)[1:], strict=True):
                of_tensors |= {
                    size: (place, operator.methodcaller(method, d)) for d, size in enumerate(sizes)
                }
            of_tensors[size_of(value.storage_offset())] = place, operator.methodcaller("storage_offset")
    return {
        size: source for size, source in (of_tensors | numbers).items() if getattr(size, "is_Symbol", False)
    }
