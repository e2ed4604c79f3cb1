"""Keeping `torch.compile`'s disk cache from handing out code that was traced under other rules.

Its key is the graph before the dispatcher has seen it. So it knows nothing of the casts and derivatives that
halfwise registers, nor of `enable()`, under which a special function becomes a halfwise operator.
"""

import re
from collections.abc import Callable

from ._backends.cpu.jit import cache
from ._internals import tracing

_MARK = re.compile(r"\+halfwise-.*?;")
# It tells apart two installations from git that have one version. Nearly any file can shape a traced graph.
_SOURCES = cache.source_digest("**/*.py")
_rules: dict[str, Callable[[], object]] = {}


def depend_on(name: str, state: Callable[[], object] = lambda: True) -> None:
    """From now on, while `state` gives a true value, keys hold its text and this release's identity."""
    if not _rules:
        tracing.amend_in_every_thread(_marked)
    _rules[name] = state


def _marked(tag: str) -> str:
    from . import __version__  # which is not yet defined while this module is imported

    own = _MARK.sub("", tag)  # a program may have read the tag and set it again
    states = [f"{name}={value}" for name, state in sorted(_rules.items()) if (value := state())]
    return f"{own}+halfwise-{__version__}-{_SOURCES}-{','.join(states)};" if states else own
