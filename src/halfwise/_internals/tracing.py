"""What `torch.compile` needs to be told, without importing Dynamo before it is in use."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, TypeVar

import torch
import torch.compiler.config

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which takes a second to import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_compiled_call(code: CodeType) -> bool:
    """Whether this is the wrapper through which a compiled function or module is called, in any stance."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def inductor_rounding_as_eager() -> AbstractContextManager[object]:
    from torch._inductor import config

    return config.patch(emulate_precision_casts=True)


def sizes_differ(first: int, second: int) -> bool:
    """`first != second`. Sizes that depend on data are taken to be equal, and checked when they are known."""
    differ: Any = first != second
    if isinstance(differ, bool):
        return differ
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if guard_or_false(differ):
        return True
    torch._check(first == second)
    return False


def amend_in_every_thread(amend: Callable[[str], str]) -> None:
    """From now on, whoever reads `torch.compiler.config.cache_key_tag` gets `amend` of what was set.

    A value that is set holds only in the thread that set it. PyTorch gives each module of settings a class
    of its own, so this property shows in no other.
    """
    settings: Any = type(torch.compiler.config)
    settings.cache_key_tag = property(lambda module: amend(module.__getattr__("cache_key_tag")))


def has_unknown_sizes(*traced: torch.Tensor | None) -> bool:
    """Whether a size depends on the data, so that no branch may test it."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols  # it imports SymPy

    return any(free_unbacked_symbols(x) for x in traced if x is not None)
