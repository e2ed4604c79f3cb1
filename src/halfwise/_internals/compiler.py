"""What the compile back end takes from Dynamo and AOTAutograd. Importing this imports them."""

import math
import sys
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter
from torch.utils.checkpoint import CheckpointPolicy

from .operators import OpOverload

__all__ = ["aot_autograd", "decomposition_table", "min_cut_rematerialization_partition"]

# Takes a tensor, a shape and strides. It raises AssertionError unless every element lies where they say.
assert_layout: Callable[..., object] = torch._C._dynamo.guards.assert_size_stride
without_torch_function: Any = torch._C.DisableTorchFunction
# What a symbolic size's Python source may name.
SIZE_NAMES = {"math": math, "torch": torch}


def larger(*sizes: Any) -> Any:
    return functions.Max(*map(sympy.sympify, sizes))


def smaller(*sizes: Any) -> Any:
    return functions.Min(*map(sympy.sympify, sizes))


def size_source(size: Any) -> str:
    return PythonPrinter().doprint(size)


def name_of(node: fx.Node) -> str:
    """Such as `add.Tensor` or `mm` for an ATen operator, and `prims.iota` or `getitem` for others."""
    if isinstance(node.target, OpOverload):
        return str(node.target).removeprefix("aten.").removesuffix(".default")
    return getattr(node.target, "__name__", str(node.target)) if node.op == "call_function" else node.op


def may_write(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def always_recompute(node: fx.Node) -> None:
    """Have backward compute a node again. The partitioner wants to know its checkpointed region."""
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    node.meta.setdefault("ac_graph_id", sys.maxsize)


def without_graph(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """AOTAutograd's result, less the methods of Dynamo's module, which would keep that graph alive."""
    wrapper: Any = compiled
    while wrapper is not None:
        for name in ("zero_grad", "named_parameters", "named_buffers"):
            getattr(wrapper, "__dict__", {}).pop(name, None)
        wrapper = getattr(wrapper, "__wrapped__", None)
    return compiled


def boxed(function: Any) -> Any:
    """Tell AOTAutograd that a function takes one list, which it empties so that dead inputs are freed."""
    function._boxed_call = True
    return function
