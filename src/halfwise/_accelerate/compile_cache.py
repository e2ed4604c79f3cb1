"""Keeping what was compiled under `enable()` apart from what was not, or was by another halfwise.

Traced under `enable()`, a special function becomes a halfwise operator. `torch.compile` keys its disk cache
on the graph before that, and would hand the result to a process that has halfwise disabled, or lacks it.
"""

from .._backends.cpu.jit import cache
from .._internals import compile_tag
from . import overrides


def _marked(tag: str) -> str:
    from .. import __version__  # which is not yet defined while this module is imported

    # The digest tells apart two installations from git that have one version.
    mark = f"+halfwise-{__version__}-{cache.source_digest()}"
    own = tag.replace(mark, "")  # a program may have read the tag and set it again
    return own + mark if overrides.active else own


overrides.at_first_enable(lambda _: compile_tag.amend_in_every_thread(_marked))
