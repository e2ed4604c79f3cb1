"""`halfwise::regroup` and `halfwise::regroup_by_table`. The derivative of each is itself, with another plan.

The first takes its plan as text. The second takes FBGEMM's tensors, whose values are unknown while tracing.
Its `widths` are those of the results, and with `transpose` it maps gradients of the table's outputs to
gradients of its inputs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._backends import regroup as backend
from .._formats import FLOAT32_AND_HALF
from .._internals.autograd import inside_func_transform
from .._internals.tracing import sizes_differ
from .._regroup_plan import (
    TABLE_COLUMNS,
    Plan,
    frozen,
    parse,
    plan_from_table,
    plan_text,
    restricted,
    transposed,
)
from .define import call, define_operator, mapped_first

_AXES = ("rows", "columns")
_TABLE_NAMES = ("permutes", "in_shapes", "out_shapes")


def regroup(
    values: Sequence[torch.Tensor],
    keys: Sequence[Sequence[str]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[str]],
    *,
    dtype: torch.dtype | None = None,
) -> list[torch.Tensor]:
    """Rearrange the named columns of `[batch, width]` tensors into new groups.

    A recommendation model holds its pooled embeddings in such tensors, with several features side by side in
    each. This copies them from all inputs to all outputs in one threaded pass on a CPU, or one launch on a
    GPU.

    Each call looks up its plan by the contents of `keys`, `lengths` and `groups`. For small batches, prefer
    `halfwise.nn.Regroup`, which plans once.

    Args:
        values: A list of 2-D tensors on one device, with one batch size and any strides.
        keys: `keys[i]` names the features in `values[i]`, from left to right.
        lengths: `lengths[i]` has their widths, which add up to the width of `values[i]`. A width may be 0.
        groups: `groups[j]` names the features of output `j`. A group may be empty, and a key may be repeated
            or left out.
        dtype: The outputs' dtype. It converts between float32, float16 and bfloat16 in the same pass. By
            default, dtypes promote as in `torch.cat` of all the values. Autocast has no effect.

    Returns:
        A new, contiguous tensor for each group.

    Raises:
        ValueError: A key is unknown or defined twice, the lengths do not add up to a width, or `values` is
            empty. Or the values are not all 2-D, with one batch size and one device. The message names the
            key or the tensor.
        TypeError: An argument is not a list of the right kind, a value is not dense, the values have no
            common dtype, or `dtype` asks for any other conversion.

    **Dtypes.** Every dtype is copied bit for bit: floats of 8 to 64 bits, integers, bool and complex.

    **Gradients.** A repeated key's gradient is summed in float32 or wider, in the order of its uses. It is
    then rounded once, to its input's dtype. An unused key's gradient is zero. Double backward, forward mode
    and `torch.func` work. `is_grads_batched=True` and `jacobian(vectorize=True)` raise, so use
    `torch.func.jacrev` or `torch.vmap` instead.

    **Compiling.** `torch.compile(fullgraph=True)` and `torch.export` work, also with a dynamic batch size.
    Keys, lengths and groups are constants of the graph, so changing them recompiles it. An exported program
    contains its plan. Import `halfwise` before you load one, to register the operator.

    **Speed.** The CPU and GPU kernels copy every dtype. They convert and sum among float32, float16 and
    bfloat16, and they sum float64. The CPU kernel allocates only the results. On Linux, it asks for huge
    pages for results of 4 MiB or more. Other promotions and sums, and all work on other devices, use
    PyTorch's `cat`, `copy_` and `add`. Those are slower, and may allocate temporaries.
    """
    return run_plan(values, plan_text(*frozen(keys, lengths, groups), "error"), dtype)


def run_plan(
    values: Sequence[torch.Tensor], plan: str, dtype: torch.dtype | None = None
) -> list[torch.Tensor]:
    check_list(values)
    if dtype is None:
        return call(regroup_op, values, plan)
    for number, value in enumerate(values):
        if value.dtype != dtype and not (
            isinstance(dtype, torch.dtype) and {value.dtype, dtype} <= FLOAT32_AND_HALF
        ):
            raise TypeError(
                "regroup: dtype converts between float32, float16 and bfloat16, "
                f"but values[{number}] is {value.dtype} and dtype is {dtype!r}"
            )
    return call(regroup_op, values, plan, dtype)


def check_list(values: Sequence[torch.Tensor]) -> None:
    """Raise unless these are a list of tensors. The dispatcher's own error would quote the whole plan."""
    if not isinstance(values, list | tuple):
        raise TypeError(f"regroup: values must be a list of tensors, but is a {type(values).__name__}")
    if not values:
        raise ValueError("regroup: values is empty, so there is no batch size")
    for number, value in enumerate(values):
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"regroup: values[{number}] must be a tensor, but is a {type(value).__name__}")
        if value.is_nested:
            raise TypeError(f"regroup: values[{number}] must be dense, but is a nested tensor")


def promoted(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    try:
        return functools.reduce(torch.promote_types, dtypes)
    except RuntimeError as error:
        raise TypeError(f"regroup: the values' dtypes {list(dtypes)} have no common dtype") from error


def _batch_size(shapes: Sequence[Sequence[int]], key_dim: int) -> int:
    if key_dim not in (0, 1):
        raise ValueError(f"regroup: key_dim must be 0 or 1, but is {key_dim}")
    if not shapes:
        raise ValueError("regroup: values is empty, so there is no batch size")
    for number, shape in enumerate(shapes):
        if len(shape) != 2:
            raise ValueError(f"regroup: values[{number}] must be 2-D, but has shape {list(shape)}")
        if number and sizes_differ(shape[1 - key_dim], shapes[0][1 - key_dim]):
            raise ValueError(
                f"regroup: values[{number}] has batch size {shape[1 - key_dim]}, "
                f"but values[0] has {shapes[0][1 - key_dim]}"
            )
    return shapes[0][1 - key_dim]


def _check_widths(
    shapes: Sequence[Sequence[int]], widths: Sequence[int], key_dim: int, name: str, verb: str
) -> None:
    """Raise unless each value has its width. `name` is the argument that the widths came from."""
    if len(shapes) != len(widths):
        raise ValueError(f"regroup: got {len(shapes)} values, but {name} describes {len(widths)}")
    for number, shape in enumerate(shapes):
        if sizes_differ(shape[key_dim], widths[number]):
            raise ValueError(
                f"regroup: values[{number}] has {shape[key_dim]} {_AXES[key_dim]}, "
                f"but {name}[{number}] {verb} {widths[number]}"
            )


def _new_outputs(
    values: Sequence[torch.Tensor], batch: int, widths: Sequence[int], dtype: torch.dtype | None, key_dim: int
) -> list[torch.Tensor]:
    """Allocate the outputs, after checking that the values are dense and on one device."""
    device = values[0].device
    for number, value in enumerate(values):
        if value.layout is not torch.strided or value.is_quantized:
            raise TypeError(
                f"regroup: values[{number}] must be dense and not quantized, "
                f"but is {value.layout} of {value.dtype}"
            )
        if value.device != device:
            raise ValueError(f"regroup: values[{number}] is on {value.device}, but values[0] is on {device}")
    if dtype is None:
        dtype = promoted([value.dtype for value in values])
    return [
        torch.empty(size=(batch, width) if key_dim else (width, batch), dtype=dtype, device=device)
        for width in widths
    ]


def _vmap(
    op: Callable[..., list[torch.Tensor]], key_dim: int, size: int, dims: Sequence[Any], *arguments: Any
) -> tuple[list[torch.Tensor], list[int]]:
    """Either operator under `vmap`: the mapped dimension, of this size, joins the batch."""
    values, *others = arguments
    stacks = [mapped_first(value, dim, size) for value, dim in zip(values, dims[0], strict=True)]
    batch, dim = _batch_size([stack.shape[1:] for stack in stacks], key_dim), 1 - key_dim
    outputs = op([stack.movedim(0, dim).flatten(dim, dim + 1) for stack in stacks], *others)
    return [output.unflatten(dim, (size, batch)) for output in outputs], [dim] * len(outputs)


def _outputs(
    values: Sequence[torch.Tensor], text: str, dtype: torch.dtype | None = None, key_dim: int = 1
) -> tuple[list[torch.Tensor], Plan]:
    """Check a call of `regroup`, and allocate its outputs."""
    plan, shapes = parse(text), [value.shape for value in values]
    batch = _batch_size(shapes, key_dim)
    _check_widths(shapes, plan.input_widths, key_dim, "lengths", "adds up to")
    return _new_outputs(values, batch, plan.output_widths, dtype, key_dim), plan


def _kernel(
    values: Sequence[torch.Tensor], text: str, dtype: torch.dtype | None = None, key_dim: int = 1
) -> list[torch.Tensor]:
    outputs, plan = _outputs(values, text, dtype, key_dim)
    backend.regroup(values, outputs, plan, key_dim)
    return outputs


def _gradients(
    dtypes: Sequence[torch.dtype],
    needed: Sequence[bool],
    compute: Callable[[tuple[int, ...], torch.dtype], list[torch.Tensor]],
) -> list[torch.Tensor | None]:
    """Each value's gradient or None. `compute` runs once for each dtype, so that a sum is rounded once."""
    grads: dict[int, torch.Tensor] = {}
    for dtype in dict.fromkeys(dtypes):
        if wanted := tuple(i for i, own in enumerate(dtypes) if own is dtype and needed[i]):
            grads.update(zip(wanted, compute(wanted, dtype), strict=True))
    return [grads.get(number) for number in range(len(dtypes))]


def _apply(
    plan: Plan,
    inputs: Sequence[torch.Tensor | None],
    wanted: tuple[int, ...],
    dtype: torch.dtype,
    key_dim: int,
) -> list[torch.Tensor]:
    """The `wanted` outputs of a plan. An input that is None counts as zeros, and takes no memory."""
    given = tuple(number for number, value in enumerate(inputs) if value is not None)
    return regroup_op(
        [inputs[number] for number in given], restricted(plan, given, wanted).text, dtype, key_dim
    )


class _Derivatives:
    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[torch.Tensor | None]:
        values, text, _, ctx.key_dim = arguments
        ctx.plan = parse(text)
        ctx.input_dtypes = [value.dtype for value in values]
        ctx.output_dtype = output[0].dtype if output else None
        return ()

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        compute = functools.partial(_apply, transposed(ctx.plan), grad, key_dim=ctx.key_dim)
        return _gradients(ctx.input_dtypes, needed[0], compute), None, None, None

    def jvp(self, ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        dtype = ctx.output_dtype
        if dtype is None or not (dtype.is_floating_point or dtype.is_complex):
            return [None] * len(ctx.plan.outputs)  # integers have no derivative
        every = tuple(range(len(ctx.plan.outputs)))
        return _apply(ctx.plan, tangents[0], every, dtype, ctx.key_dim)


def _plan_vmap(
    info: Any, dims: Sequence[Any], values: Any, text: str, dtype: Any = None, key_dim: int = 1
) -> Any:
    return _vmap(regroup_op, key_dim, info.batch_size, dims, values, text, dtype, key_dim)


regroup_op = define_operator(
    "regroup(Tensor[] values, str plan, ScalarType? dtype=None, int key_dim=1) -> Tensor[]",
    kernel=_kernel,
    fake=lambda *arguments: _outputs(*arguments)[0],
    derivatives=_Derivatives(),
    vmap=_plan_vmap,
)


def regroup_by_table(
    values: Sequence[torch.Tensor], tables: Sequence[torch.Tensor], widths: Sequence[int]
) -> list[torch.Tensor]:
    """The operator, with each table that is on the values' GPU replaced by its lasting copy on the CPU.

    The operator cannot do that itself: compiled code reuses its buffers without counting the change.
    """
    if values[0].is_cuda and not (torch.compiler.is_compiling() or inside_func_transform()):
        tables = [backend.host_copy(table) if _is_beside(table, values[0]) else table for table in tables]
    return call(regroup_by_table_op, values, *tables, widths)


def _is_beside(table: object, value: torch.Tensor) -> bool:
    return type(table) is torch.Tensor and table.layout is torch.strided and table.device == value.device


def _check_tables(tables: Sequence[torch.Tensor], device: torch.device) -> None:
    for name, table in zip(_TABLE_NAMES, tables, strict=True):
        if table.dtype not in (torch.int32, torch.int64) or table.layout is not torch.strided:
            raise TypeError(
                f"regroup: {name} must be dense int32 or int64, but is {table.layout} of {table.dtype}"
            )
        if not table.is_cpu and table.device != device:
            raise ValueError(f"regroup: {name} is on {table.device}, but the values are on {device}")
        if name == "permutes" and (table.dim() != 2 or table.shape[1] != TABLE_COLUMNS):
            raise ValueError(
                f"regroup: permutes must have shape [P, {TABLE_COLUMNS}], but has {list(table.shape)}"
            )
        if name != "permutes" and table.dim() != 1:
            raise ValueError(f"regroup: {name} must be 1-D, but has shape {list(table.shape)}")


def _table_outputs(
    values: Sequence[torch.Tensor],
    permutes: torch.Tensor,
    in_shapes: torch.Tensor,
    out_shapes: torch.Tensor,
    widths: Sequence[int],
    transpose: bool = False,
    dtype: torch.dtype | None = None,
) -> list[torch.Tensor]:
    batch = _batch_size([value.shape for value in values], key_dim=1)
    _check_tables((permutes, in_shapes, out_shapes), values[0].device)
    if any(width < 0 for width in widths):
        raise ValueError(f"regroup: out_lengths holds a negative width: {widths}")
    return _new_outputs(values, batch, widths, dtype, key_dim=1)


def _table_kernel(
    values: Sequence[torch.Tensor],
    permutes: torch.Tensor,
    in_shapes: torch.Tensor,
    out_shapes: torch.Tensor,
    widths: Sequence[int],
    transpose: bool = False,
    dtype: torch.dtype | None = None,
) -> list[torch.Tensor]:
    tables = (permutes, in_shapes, out_shapes)
    outputs = _table_outputs(values, *tables, widths, transpose, dtype)
    plan = plan_from_table(*map(backend.snapshot, tables))
    read, written = "in_shapes", "out_shapes"
    if transpose:
        plan, read, written = transposed(plan), written, read
    _check_widths([value.shape for value in values], plan.input_widths, 1, read, "is")
    if tuple(widths) != plan.output_widths:
        raise ValueError(f"regroup: out_lengths is {widths}, but {written} is {list(plan.output_widths)}")
    backend.regroup(values, outputs, plan, key_dim=1)
    return outputs


def _zeros_for_none(tensors: Sequence[torch.Tensor | None], widths: Sequence[int]) -> list[torch.Tensor]:
    """The tensors, with zeros in place of None. Those are expanded, and so take no memory."""
    model = next(tensor for tensor in tensors if tensor is not None)
    return [
        model.new_zeros(()).expand(model.shape[0], width) if tensor is None else tensor
        for tensor, width in zip(tensors, widths, strict=True)
    ]


class _TableDerivatives:
    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> Sequence[torch.Tensor | None]:
        values, *tables, ctx.output_widths, ctx.transpose, _ = arguments
        ctx.input_widths = [value.shape[1] for value in values]
        ctx.input_dtypes = [value.dtype for value in values]
        ctx.output_dtype = output[0].dtype if output else None
        # A model may have built its tables on a first call in inference mode. Autograd cannot save those.
        return [table.clone() if table.is_inference() else table for table in tables]

    def backward(self, ctx: Any, needed: Sequence[Any], grad: Any) -> Sequence[Any]:
        arguments = (_zeros_for_none(grad, ctx.output_widths), *ctx.saved_tensors, ctx.input_widths)

        def compute(wanted: tuple[int, ...], dtype: torch.dtype) -> list[torch.Tensor]:
            every = regroup_by_table_op(*arguments, not ctx.transpose, dtype)
            return [every[number] for number in wanted]

        grads = _gradients(ctx.input_dtypes, needed[0], compute)
        return grads, None, None, None, [None] * len(ctx.output_widths), None, None

    def jvp(self, ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        values = _zeros_for_none(tangents[0], ctx.input_widths)
        return regroup_by_table_op(values, *saved, ctx.output_widths, ctx.transpose, ctx.output_dtype)


def _table_vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    for name, dim in zip(_TABLE_NAMES, dims[1:4], strict=True):
        if dim is not None:
            raise ValueError(f"regroup: vmap can map over the values, but not over {name}")
    return _vmap(regroup_by_table_op, 1, info.batch_size, dims, *arguments)


regroup_by_table_op = define_operator(
    "regroup_by_table(Tensor[] values, Tensor permutes, Tensor in_shapes, Tensor out_shapes, "
    "SymInt[] widths, bool transpose=False, ScalarType? dtype=None) -> Tensor[]",
    kernel=_table_kernel,
    fake=_table_outputs,
    derivatives=_TableDerivatives(),
    vmap=_table_vmap,
    tags=[torch.Tag.cudagraph_unsafe],  # the host reads the tables
)
