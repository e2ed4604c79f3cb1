"""The functions of `torch.special` that `enable()` serves."""

import halfwise as hw

UNARY = [name for name in hw.special.__all__ if name not in ("kaiser_window", "log_i0")]
BINARY = [
    "zeta",
    "hermite_polynomial_h",
    "hermite_polynomial_he",
    "laguerre_polynomial_l",
    "legendre_polynomial_p",
]
BINARY += [f"{shifted}chebyshev_polynomial_{kind}" for shifted in ("", "shifted_") for kind in "tuvw"]
