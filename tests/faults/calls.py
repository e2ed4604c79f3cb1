"""A valid call of everything that takes tensors, as a function of those tensors alone."""

import types
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import halfwise as hw
from halfwise._backends.cpu.lines.walk import MIN_ELEMENTS
from halfwise._regroup_plan import frozen, plan_text
from tests.faults.spoilt import dense

OPS, ATEN = torch.ops.halfwise, torch.ops.aten
SPEC = [["a", "b"], ["c"]], [[3, 5], [8]], [["c", "a"], ["b", "a"]]
PLAN = plan_text(*frozen(*SPEC), "error")
*TABLES, WIDTHS = hw.compat.fbgemm.kt_regroup_arguments(torch.empty(0), *SPEC)
INDEX = torch.tensor([1, 1, 0, 3, 1, 0])


class Call(NamedTuple):
    function: Callable
    arguments: list  # a shape stands for a half tensor

    def tensors(self, dtype):
        """In (0, 1), the domain of every special function, so that no sum cancels either."""
        return [
            x.clone() if isinstance(x, torch.Tensor) else (torch.rand(x) / 2 + 0.25).to(dtype)
            for x in self.arguments
        ]


def _keyed(*values):
    return [
        types.SimpleNamespace(keys=k.copy, length_per_key=n.copy, values=lambda x=x: x, key_dim=lambda: 1)
        for x, k, n in zip(values, *SPEC[:2], strict=True)
    ]


def _module(module):
    names = [name for name, _ in module.named_parameters()]
    return lambda x, *given: torch.func.functional_call(module, dict(zip(names, given, strict=True)), (x,))


_SCALED_LAYER = hw.nn.ScaledLinear(torch.ones(6, 8, dtype=torch.int8), 1.0)


def _scaled_module(x, qdata, scale):
    return torch.func.functional_call(_SCALED_LAYER, {"qdata": qdata, "scale": scale}, (x,))


def _into(function):
    """The result is read from the last argument, which the call must have written."""

    def call(*tensors):
        function(*tensors)
        return tensors[-1]

    return call


def _lstm(x, hidden, cell, *parameters):
    return torch.lstm(x, (hidden, cell), parameters, True, 1, 0.0, True, False, False)


def _layer_norm_backward(grad, x, mean, scale, weight):
    return ATEN.native_layer_norm_backward(grad, x, [8], mean, scale, weight, weight, [True] * 3)


_LAYER = [(4, 8), (6, 8), (6,)]
_STACK = [*_LAYER, (2, 6), (2,)]
_SCALED = [(4, 8), torch.arange(48, dtype=torch.int8).view(6, 8), (6,), (6,)]
_VALUES = [(4, 8), (4, 8)]
_NAMES = ["first", "second"]
_tabulated = hw.tabulate(torch.exp)
_fbgemm, _torchrec = hw.compat.fbgemm, hw.compat.torchrec

# What follows a space in a name tells its calls apart.
FUNCTIONS = {
    "matmul": Call(hw.matmul, [(4, 8), (8, 6)]),
    "matmul batched": Call(hw.matmul, [(2, 4, 8), (2, 8, 6)]),
    "linear": Call(hw.linear, _LAYER),
    "linear activated": Call(lambda *layer: hw.linear(*layer, activation="silu"), [(2, 2, 8), *_LAYER[1:]]),
    "linear 8-bit": Call(
        lambda x, weight, *others: hw.linear(x, weight, others[0], scale=others[1]),
        _SCALED,
    ),
    "mlp": Call(lambda x, *p: hw.mlp(x, p[::2], p[1::2]), _STACK),
    "regroup": Call(lambda *values: hw.regroup(values, *SPEC), _VALUES),
    "tabulate": Call(_tabulated, [(4, 8)]),
    **{
        f"special.{name}": Call(getattr(hw.special, name), [(4, 8)])
        for name in hw.special.__all__
        if name != "kaiser_window"
    },
    "nn.MLP": Call(_module(hw.nn.MLP([8, 6, 2])), _STACK),
    "nn.ScaledLinear": Call(_scaled_module, [*_SCALED[:2], (6,)]),
    "nn.Regroup": Call(lambda *values: hw.nn.Regroup(*SPEC)(values), _VALUES),
    "compat.apex.MLP": Call(_module(hw.compat.apex.MLP([8, 6])), _LAYER),
    "compat.apex.mlp_function": Call(lambda *layer: hw.compat.apex.mlp_function(1, 1, *layer), _LAYER),
    "compat.fbgemm.permute_multi_embedding": Call(
        lambda a, b, *tables: _fbgemm.permute_multi_embedding([a, b], *tables, WIDTHS), _VALUES + TABLES
    ),
    "compat.fbgemm.regroup_keyed_tensor": Call(lambda *x: _fbgemm.regroup_keyed_tensor(x, *SPEC), _VALUES),
    "compat.torchrec.regroup": Call(lambda *x: _torchrec.regroup(_keyed(*x), SPEC[2]), _VALUES),
    "compat.torchrec.regroup_as_dict": Call(
        lambda *x: _torchrec.regroup_as_dict(_keyed(*x), SPEC[2], _NAMES), _VALUES
    ),
    "compat.torchrec.KTRegroupAsDict": Call(
        lambda *x: _torchrec.KTRegroupAsDict(SPEC[2], _NAMES)(_keyed(*x)), _VALUES
    ),
}
OPERATORS = {
    "ops.matmul": Call(OPS.matmul, [(4, 8), (8, 6)]),
    "ops.linear": Call(OPS.linear, _LAYER),
    "ops.scaled_linear": Call(lambda *layer: OPS.scaled_linear(*layer, "silu"), _SCALED),
    "ops.mlp": Call(lambda x, *p: OPS.mlp(x, p[::2], p[1::2], "relu", False, False), _STACK),
    "ops.mlp kept": Call(lambda x, *p: OPS.mlp(x, p[::2], p[1::2], "silu", False, True), _STACK),
    "ops.activation_backward": Call(lambda *x: OPS.activation_backward(*x, "sigmoid"), _VALUES),
    "ops.tabulate": Call(lambda x: OPS.tabulate(x, "i0"), [(4, 8)]),
    "ops.tabulate_backward": Call(lambda *x: OPS.tabulate_backward(*x, "i0", 1), _VALUES),
    "ops.regroup": Call(lambda *values: OPS.regroup(values, PLAN), _VALUES),
    "ops.regroup_by_table": Call(
        lambda a, b, *tables: OPS.regroup_by_table([a, b], *tables, WIDTHS), _VALUES + TABLES
    ),
}

_HEADS = [(1, 2, 32, 16)] * 3
_LARGE = (MIN_ELEMENTS // 128, 128)
SERVED = {
    "torch.mm": Call(torch.mm, [(4, 8), (8, 6)]),
    "torch.addmm": Call(torch.addmm, [(6,), (4, 8), (8, 6)]),
    "torch.bmm": Call(torch.bmm, [(2, 4, 8), (2, 8, 6)]),
    "torch.mv": Call(torch.mv, [(4, 8), (8,)]),
    "torch.addbmm": Call(torch.addbmm, [(6,), (2, 4, 8), (2, 8, 6)]),
    "torch.attention": Call(F.scaled_dot_product_attention, [*_HEADS, (32, 32)]),
    "torch.attention dropout": Call(
        lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.25), [*_HEADS, (32, 32)]
    ),
    "torch.lstm": Call(_lstm, [(3, 2, 8), (1, 2, 4), (1, 2, 4), (16, 8), (16, 4), (16,), (16,)]),
    "torch.gelu": Call(F.gelu, [_LARGE]),
    "torch.gelu_backward": Call(ATEN.gelu_backward, [_LARGE] * 2),
    "torch.i0": Call(torch.i0, [(4, 8)]),
    "torch.layer_norm_backward": Call(_layer_norm_backward, [(4, 8), (4, 8), (4, 1), (4, 1), (8,)]),
    "torch.gru": Call(
        lambda x, hidden, *parameters: torch.gru(x, hidden, parameters, True, 1, 0.0, True, False, False),
        [(3, 2, 8), (1, 2, 4), (12, 8), (12, 4), (12,), (12,)],
    ),
    "torch.softmax": Call(lambda x: x.softmax(1), [_LARGE]),
    "torch.log_softmax": Call(lambda x: x.log_softmax(1), [(4, 8)]),
    "torch.cross_entropy": Call(
        lambda x, *others: F.cross_entropy(x, *others, reduction="sum"), [(6, 8), INDEX]
    ),
    "torch.layer_norm": Call(lambda x, *others: F.layer_norm(x, [128], *others), [_LARGE, (128,), (128,)]),
    "torch.rms_norm": Call(lambda x, weight: F.rms_norm(x, [128], weight), [_LARGE, (128,)]),
    "torch.group_norm": Call(lambda x, *others: F.group_norm(x, 2, *others), [_LARGE, (128,), (128,)]),
    "torch.batch_norm": Call(
        lambda x, *others: F.batch_norm(x, None, None, *others, True), [_LARGE, (128,), (128,)]
    ),
    "torch.avg_pool2d": Call(lambda x: F.avg_pool2d(x, 2), [(1, *_LARGE)]),
    "torch.dot": Call(torch.dot, [(MIN_ELEMENTS,)] * 2),
    "torch.tanh": Call(torch.tanh, [_LARGE]),
    "torch.logsumexp": Call(lambda x: x.logsumexp(1), [(4, 8)]),
    "torch.embedding_backward": Call(
        lambda *x: ATEN.embedding_dense_backward(*x, 4, -1, False), [(6, 8), INDEX]
    ),
    "torch.index_add": Call(lambda x, *others: torch.index_add(x, 0, *others), [(4, 8), INDEX, (6, 8)]),
}
# The last argument is written.
WRITING = {
    "special.i0 out": Call(_into(lambda x, out: hw.special.i0(x, out=out)), _VALUES),
    "torch.mm out": Call(_into(lambda a, b, out: torch.mm(a, b, out=out)), [(4, 8), (8, 6), (4, 6)]),
    "torch.addmm_": Call(_into(lambda a, b, out: out.addmm_(a, b)), [(4, 8), (8, 6), (4, 6)]),
    "torch.i0 out": Call(_into(lambda x, out: torch.i0(x, out=out)), _VALUES),
    "torch.index_add_": Call(_into(lambda i, x, out: out.index_add_(0, i, x)), [INDEX, (6, 8), (4, 8)]),
    "torch.index_put_": Call(_into(lambda i, x, out: out.index_put_((i,), x, True)), [INDEX, (6, 8), (4, 8)]),
}
OURS = FUNCTIONS | OPERATORS
CALLS = OURS | SERVED | WRITING
# The special functions differ only in their tables, so one stands for all in the slower tests.
DISTINCT = [name for name in OURS if not name.startswith("special.") or name == "special.i0"]


# Not bfloat16, which some CPUs leave to PyTorch, and whose wider tolerance would hide more.
HALF = torch.float16
# No call rounds more than a few times in a row. A misread tensor is off by a hundred times this.
TOLERANCE = 8 * torch.finfo(HALF).eps


def run(name, tensors, function=None):
    torch.manual_seed(1)  # for dropout
    with hw.enable() if name.startswith("torch.") else hw.disable():
        return tree_leaves((function or CALLS[name].function)(*tensors))


def exact(name, tensors, function=None):
    """In float64, which none of halfwise's half kernels computes."""
    return run(name, [x.double() if x.is_floating_point() else x for x in map(dense, tensors)], function)


def assert_right(results, expected):
    for result, value in zip(results, expected, strict=True):
        scale = float(value.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(dense(result).double(), value, rtol=0, atol=TOLERANCE * scale)
