"""Keeping what was compiled under `enable()` apart from what was not.

Traced under `enable()`, a special function becomes a halfwise operator. `torch.compile` keys its disk cache
on the graph before that, and would hand the result to a process that has halfwise disabled, or lacks it.
"""

import torch.compiler.config

_MARK = "+halfwise"


def follow(enabled: bool) -> None:
    tag = torch.compiler.config.cache_key_tag
    if tag.endswith(_MARK) != enabled:
        torch.compiler.config.cache_key_tag = tag + _MARK if enabled else tag.removesuffix(_MARK)
