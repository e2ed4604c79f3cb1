"""A module's name as a pattern that also takes in its counterparts in the other layers."""

import glob
import re
from fnmatch import fnmatchcase

from torch import nn


def general(name: str, modules: dict[str, nn.Module]) -> str:
    """The shortest glob for just the modules of this type whose names differ from `name` in their indices.

    If no glob can tell them from their neighbours, the last indices stay as they are, one by one.
    """
    parts = name.split(".")
    indices = [at for at, part in enumerate(parts) if part.isdecimal()]
    for count in range(len(indices), 0, -1):
        free = indices[:count]
        shape = re.compile(r"\.".join(r"\d+" if at in free else re.escape(x) for at, x in enumerate(parts)))
        peers = {
            other
            for other, module in modules.items()
            if shape.fullmatch(other) and type(module) is type(modules[name])
        }
        template = ["*" if at in free else glob.escape(part) for at, part in enumerate(parts)]
        shorter = [
            [*template[:start], "*", *template[end:]]
            for start in range(len(parts))
            for end in range(start + 1, len(parts))
        ]
        inside = tuple(f"{peer}." for peer in peers)
        for pattern in sorted(map(".".join, [template, *shorter]), key=len) if len(peers) > 1 else ():
            matches = {other for other in modules if fnmatchcase(other, pattern)}
            if peers <= matches and all(other.startswith(inside) for other in matches - peers):
                return pattern
    return glob.escape(name)
