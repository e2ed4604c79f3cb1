"""Run code in any of PyTorch's reduced-precision modes, on any machine.

| name | effect | applies to |
|---|---|---|
| `ieee`, `bf32`, `tf32` | operands of float32 products keep 24, 8 or 11 bits | the process |
| `float16`, `bfloat16` | sets the default dtype | the process |
| `autocast-float16`, `autocast-bfloat16` | `torch.autocast`, on the CPU and any accelerator | the thread |
| `cuda-autocast-float16`, `cuda-autocast-bfloat16` | the same, with CUDA's rules on the CPU | the thread |

Modes nest, and they work under `halfwise.enable()`. There are three kinds: products, the default dtype, and
autocast. An inner mode replaces an outer one of its own kind, and leaves the other kinds in force.

The autocast modes switch the weight cache off, so a block may contain optimizer steps.

## Emulated bf32 and tf32

Most CPUs ignore PyTorch's precision flags, even some that have bfloat16 instructions. halfwise then emulates
the mode. It rounds both operands of a product to nearest even, and accumulates in float32. Biases are not
rounded.

The emulation covers matmuls, convolutions, attention and recurrent layers, forward and backward. It also
works inside custom operators that call PyTorch's products. Like hardware, it follows the flags. So a product
keeps full precision if your code sets `"highest"` around it, or sets `allow_tf32 = False` under `tf32`.

These are not emulated:

- Tensors on other devices, which get only the real flags. CUDA has no bf32, and uses tf32 instead.
- Sparse tensors, complex tensors, and those from `to_mkldnn()`.
- A back end's kernel that is called by name, such as `torch.mkldnn_convolution` or one in `torch.ops.mkldnn`.
- Products that bypass PyTorch's product operators. Those are LAPACK, kernels that `torch.compile` generates,
  and elementwise products and sums: `outer`, `linalg.vecdot` of matrices, and `einsum` with nothing to sum.
- A given device's exact bits. Its order of summation, rounding mode and handling of subnormals may differ.

Emulated attention holds the whole matrix of scores in memory. In a clone of the repository,
`python -m benchmarks precision` measures the cost of emulation.

## CUDA's autocast on a CPU

In the `cuda-autocast` modes, each operator gets the dtypes that CUDA's autocast would give it, and
`binary_cross_entropy` is refused. halfwise's tests compare every rule with the installed PyTorch's. If your
PyTorch has a rule that halfwise lacks, the first use warns.

Run the backward pass of a checkpointed function inside the mode, so that it is recomputed by the same rules.

The kernels are still the CPU's, so the emulation cannot show:

- CUDA's values, which depend on its order of summation, its half-precision reductions and its choice of
  attention kernel.
- Which dtypes CUDA's kernels accept. An operator may have a half kernel on only one of the two devices.
- The inside of cuDNN. LSTM, GRU and RNN layers are cast as a whole, as PyTorch does for cuDNN. They are cast
  to float16 even under bfloat16 autocast.
- Code that names the device, such as `x.is_cuda`, `torch.autocast("cuda", enabled=False)`, or a custom
  operator's rule for CUDA alone. `torch.autocast(x.device.type, ...)` and `halfwise.amp` do work.

## PyTorch's flags

`ieee`, `bf32` and `tf32` set both of PyTorch's interfaces. One is `set_float32_matmul_precision` with
`allow_tf32`, and the other is the tree of `fp32_precision` settings. When any mode ends, even by an
exception, each flag is as it was before. A flag that inherited its value still does.

cuDNN's two flags are an exception. In PyTorch 2.13, they start in an inheriting state that no setter can
bring back. While they are in that state:

- `ieee` sets their parent instead. Reading `cudnn.allow_tf32` inside the block then raises, and so does
  `torch.export`, which reads it. To avoid that, set `cudnn.allow_tf32` once beforehand. In a build without
  cuDNN, `ieee` leaves these flags alone.
- If code inside a block writes them, they get their values back afterwards, but no longer inherit.
"""

from ._mode import Mode, current, mode
from ._names import NAMES

__all__ = ["NAMES", "Mode", "current", "mode"]
