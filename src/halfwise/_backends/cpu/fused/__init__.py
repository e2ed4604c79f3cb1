"""One kernel for any chain of elementwise operators, casts, lookups and reductions."""

from .functions import COSTLY
from .launch import bind
from .nest import DTYPES, REDUCTIONS, Lanes, Nest, Pattern, Term

__all__ = ["COSTLY", "DTYPES", "REDUCTIONS", "Lanes", "Nest", "Pattern", "Term", "bind"]
