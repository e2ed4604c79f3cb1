"""The tag in the keys of `torch.compile`'s disk caches."""

from collections.abc import Callable
from typing import Any

import torch.compiler.config


def amend_in_every_thread(amend: Callable[[str], str]) -> None:
    """From now on, whoever reads the tag gets `amend` of what was set.

    A value that is set holds only in the thread that set it. PyTorch gives each module of settings a class
    of its own, so this property shows in no other.
    """
    settings: Any = type(torch.compiler.config)
    settings.cache_key_tag = property(lambda module: amend(module.__getattr__("cache_key_tag")))
