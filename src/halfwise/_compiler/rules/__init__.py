"""How each ATen operator is lowered, by its name."""

from . import attention, convolution, elementwise, indexing, products, reductions

RULES = {
    **elementwise.RULES,
    **reductions.RULES,
    **indexing.RULES,
    **products.RULES,
    **attention.RULES,
    **convolution.RULES,
}
