"""Special functions that are correctly rounded in half precision, and have gradients in every float dtype.

A half dtype has only 65,536 values, so each function is a table, and a call is one pass over memory.
`halfwise.tabulate` does the same for a function of your own.

## Arguments and errors

Every function but `kaiser_window` is called as `f(input, *, out=None)`, like those of `torch.special`.

- `input` is a dense tensor with any strides. The result keeps its shape, dtype and memory format. Integers
  are promoted to the default dtype.
- `out` is an optional tensor to write the result into.

At ±∞ the result is the function's limit, where PyTorch often gives NaN.

| error | raised when |
|---|---|
| `TypeError` | `input` or `out` is not a tensor |
| `NotImplementedError` | `input` is complex, float8, sparse or nested, or a third derivative is taken |
| `RuntimeError` | `out` is given, gradients are on, and `input` or `out` requires grad |

The functions have first and second derivatives. They work under `torch.func`, `torch.fx.symbolic_trace` and
`torch.compile(fullgraph=True)`. An exported program can find them after `import halfwise`.

## Accuracy

In **float16 and bfloat16**, the result is correctly rounded for every input, however large. Where the float64
value is exactly a tie, it may be either neighbour. Gradients are within 1 ulp. In a clone of the repository,
`make exhaustive` checks every half input of every function, and its gradient, against mpmath.

In **float32 and float64**, the result is computed in float64 and then rounded. This is not tuned for speed.
`i0`, `i1`, `i0e`, `i1e` and `log_i0` are within 8 ulps, and are finite wherever the true value is. The others
have no such bound in float64, and are least accurate near their zeros.

## Other devices

All devices use the same tables. A GPU reads them with a Triton kernel, and other devices with PyTorch's
indexing. In float32 and float64, `airy_ai` and the Bessel J, Y and K functions are computed on the CPU.

## PyTorch's functions under `enable()`

Under `halfwise.enable()`, these calls change for half CPU tensors:

- `torch.i0`, `Tensor.i0`, `Tensor.i0_` and the namesakes in `torch.special` become the functions here, with
  their derivatives.
- `torch.special.zeta` and the twelve polynomials of `torch.special` are computed in float64, and rounded
  once.

Other dtypes and devices give PyTorch's own results. After `disable()`, half tensors give PyTorch's results
and errors again.

Call `enable()` before a compiled function's first call, because switching does not recompile it. Where
Inductor can generate its own code for `zeta` or a polynomial, it uses that.
"""

from ._functions import (
    airy_ai,
    bessel_j0,
    bessel_j1,
    bessel_y0,
    bessel_y1,
    erfcx,
    i0,
    i0e,
    i1,
    i1e,
    log_i0,
    log_ndtr,
    modified_bessel_i0,
    modified_bessel_i1,
    modified_bessel_k0,
    modified_bessel_k1,
    ndtri,
    scaled_modified_bessel_k0,
    scaled_modified_bessel_k1,
    spherical_bessel_j0,
)
from ._window import kaiser_window

__all__ = [
    "airy_ai",
    "bessel_j0",
    "bessel_j1",
    "bessel_y0",
    "bessel_y1",
    "erfcx",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "kaiser_window",
    "log_i0",
    "log_ndtr",
    "modified_bessel_i0",
    "modified_bessel_i1",
    "modified_bessel_k0",
    "modified_bessel_k1",
    "ndtri",
    "scaled_modified_bessel_k0",
    "scaled_modified_bessel_k1",
    "spherical_bessel_j0",
]
