"""Cutting a size into parts."""


def ceil_div(size: int, parts: int) -> int:
    return -(-size // parts)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def share(size: int, parts: int, multiple: int) -> int:
    """The least multiple of `multiple` that covers `size` in `parts` pieces."""
    return ceil_div(size, parts * multiple) * multiple


def even_block(size: int, limit: int, multiple: int) -> int:
    """A block of at most `limit`, itself a multiple, such that the last one is not much shorter."""
    return share(size, ceil_div(size, limit), multiple)
