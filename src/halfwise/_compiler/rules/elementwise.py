"""Elementwise operators, casts and constants, as formulas."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..._backends.cpu.fused import DTYPES
from ..formulas import Formula, Operand, Unsupported, Value, apply, by_pieces, number, positions
from ..lowering import Lowering, Rule
from ..usage import is_tensor, traced
from .operands import operands
from .products import epilogue

# Takes an operand, the result's dtype and the operands' common one.
Conversion = Callable[[Formula, torch.dtype, torch.dtype], Formula]


def _promoted(x: Formula, result: torch.dtype, common: torch.dtype) -> Formula:
    return x.promoted(torch.int64 if result is torch.bool else result)


def _rounded(x: Formula, result: torch.dtype, common: torch.dtype) -> Formula:
    """For a function with jumps, which must see what a tensor would hold. `y == y.max()` depends on it."""
    held = x.cast(x.dtype).cast(common)
    return held.cast(torch.int64) if common is torch.bool else held


def _truth(x: Formula, result: torch.dtype, common: torch.dtype) -> Formula:
    return x.cast(torch.bool)


def _unchanged(x: Formula, result: torch.dtype, common: torch.dtype) -> Formula:
    return x


def _elementwise(function: Callable[..., Formula], arity: int = 1, convert: Conversion = _promoted) -> Rule:
    """`function` gets its first `arity` arguments as formulas, whether they are tensors or numbers."""

    def lower(low: Lowering, node: fx.Node, *arguments: Any, **options: Any) -> Value:
        if fused := epilogue(low, node):
            return fused
        dtype, shape, strides = low.layout(node)
        given, others = arguments[:arity], arguments[arity:]
        if any(isinstance(each, fx.Node) for each in (*others, *options.values())):
            raise Unsupported("one of its settings is known only at the call")
        tensors = list(filter(is_tensor, given))
        common = traced(given[0]).dtype if tensors[:1] == [given[0]] else dtype
        if convert is _rounded and arity == 2:
            common = torch.result_type(*(1 if isinstance(x, torch.SymInt) else x for x in map(traced, given)))

        if common not in DTYPES:
            raise Unsupported("it computes in float64")

        def compute(*formulas: Formula) -> Formula:
            found, own = dict(zip(tensors, formulas, strict=True)), formulas[0].shape
            inputs = [x if x is None else found.get(x) or number(low.number(x), own) for x in given]
            converted = [x and convert(x, dtype, common) for x in inputs]
            return function(*converted, *others, **options).promoted(dtype)

        return by_pieces(compute, *operands(low, tensors, shape, strides))

    return Rule(lower)


def _term(op: str, dtype: torch.dtype | None = None) -> Callable[..., Formula]:
    return functools.partial(apply, op, dtype=dtype)


def _compare(op: str, x: Formula, y: Operand) -> Formula:
    return apply(op, x, y, dtype=torch.bool)


def _scaled(x: Formula, alpha: float) -> Formula:
    return x if alpha == 1 else x * alpha


def _divide(x: Formula, y: Formula, *, rounding_mode: str | None = None) -> Formula:
    if rounding_mode is not None:
        raise Unsupported("halfwise has no kernel for a rounded quotient")
    return x / y


def _power(x: Formula, exponent: float) -> Formula:
    if exponent < 0 and x.dtype.is_floating_point:
        return apply("div", 1.0, _power(x, -exponent)) if exponent >= -1 else _power(_power(x, -1), -exponent)
    if exponent == 0.5:
        return apply("sqrt", x)
    if exponent not in (1, 2, 3, 4):
        raise Unsupported("halfwise has no kernel for this exponent")
    return x if exponent == 1 else x * _power(x, exponent - 1)


def _clamp(x: Formula, least: Formula | None = None, most: Formula | None = None) -> Formula:
    x = apply("maximum", x, least) if least else x
    return apply("minimum", x, most) if most else x


def _gelu_argument(x: Formula) -> Formula:
    """The tanh form of gelu is x sigmoid(u), which keeps its negative tail. This is u."""
    return (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi)


def _gelu(x: Formula, *, approximate: str = "none") -> Formula:
    return apply("gelu", x) if approximate == "none" else x * apply("sigmoid", _gelu_argument(x))


def _gelu_backward(grad: Formula, x: Formula, *, approximate: str = "none") -> Formula:
    if approximate == "none":
        return apply("gelu_backward", grad, x)
    x = apply("minimum", apply("maximum", x, -16.0), 16.0)  # flat from there on, where a cube could overflow
    u, slope = _gelu_argument(x), (x * x * (3 * 0.044715) + 1.0) * math.sqrt(8 / math.pi)
    return grad * apply("sigmoid", u) * (x * slope * apply("sigmoid", apply("neg", u)) + 1.0)


def _of_floats(op: str) -> Callable[[Formula], Formula]:
    return lambda x: apply(op, x) if x.dtype.is_floating_point else x


def _is(test: Callable[[Formula], Formula]) -> Rule:
    return _elementwise(lambda x: test(x.cast(torch.float32)), convert=_rounded)


def _select(condition: Formula, first: Formula, second: Formula) -> Formula:
    return apply("where", condition, first, second)


def _where(low: Lowering, node: fx.Node, *arguments: fx.Node) -> Value:
    dtype, shape, strides = low.layout(node)
    return by_pieces(
        lambda condition, x, y: _select(condition.cast(torch.bool), x.promoted(dtype), y.promoted(dtype)),
        *operands(low, arguments, shape, strides),
    )


def converted(x: Formula, dtype: torch.dtype) -> Formula:
    return x if x.dtype is dtype else x.cast(dtype)


def _copy(low: Lowering, node: fx.Node, source: fx.Node, *others: Any, **options: Any) -> Value:
    dtype, shape, strides = low.layout(node)
    return by_pieces(lambda x: converted(x, dtype), *operands(low, [source], shape, strides))


def filled(low: Lowering, node: fx.Node, value: Any) -> Formula:
    dtype, shape, _ = low.layout(node)
    value = low.number(value)
    if isinstance(value, int | float) and math.isfinite(value) and dtype is not torch.bool:
        limits: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        if not limits.min <= value <= limits.max:
            raise Unsupported("its number is out of its dtype's range")
    if isinstance(value, float) and not dtype.is_floating_point:  # it must not pass through float32
        if not math.isfinite(value):
            raise Unsupported("its number is out of its dtype's range")
        value = bool(value) if dtype is torch.bool else int(value)
    return number(value, shape).cast(dtype)


def _constant(value: float) -> Rule:
    return Rule(lambda low, node, *arguments, **options: filled(low, node, value), reads=False)


def _full(place: int) -> Rule:
    return Rule(lambda low, node, *arguments, **options: filled(low, node, arguments[place]), reads=False)


def _arange(low: Lowering, node: fx.Node, *bounds: Any, **options: Any) -> Formula:
    dtype, (length,), _ = low.layout(node)
    start, step = low.number(bounds[0]) if len(bounds) > 1 else 0, low.number(bounds[2]) if bounds[2:] else 1
    if any(isinstance(each, float) and not each.is_integer() for each in (start, step)):
        raise Unsupported("PyTorch computes a fractional range in float64")
    start, step = (int(each) if isinstance(each, float) else each for each in (start, step))
    return (positions(length) * step + start).cast(dtype)


def _both(name: str, rule: Rule) -> dict[str, Rule]:
    return {f"{name}.Tensor": rule, f"{name}.Scalar": rule}


RULES: dict[str, Rule] = {
    **_both("add", _elementwise(lambda x, y, alpha=1: x + _scaled(y, alpha), 2)),
    **_both("sub", _elementwise(lambda x, y, alpha=1: x - _scaled(y, alpha), 2)),
    **_both("rsub", _elementwise(lambda x, y, alpha=1: y - _scaled(x, alpha), 2)),
    **_both("mul", _elementwise(_term("mul"), 2)),
    **_both("div", _elementwise(_divide, 2)),
    "div.Tensor_mode": _elementwise(_divide, 2),
    "pow.Tensor_Scalar": _elementwise(_power),
    "reciprocal": _elementwise(lambda x: _power(x, -1)),
    "rsqrt": _elementwise(lambda x: _power(x, -0.5)),
    **{
        op: _elementwise(_term(op))
        for op in (
            "neg",
            "abs",
            "sqrt",
            "exp",
            "expm1",
            "log",
            "log1p",
            "sin",
            "cos",
            "erf",
            "sigmoid",
            "tanh",
            "silu",
        )
    },
    "relu": _elementwise(lambda x: apply("maximum", x, 0)),
    "gelu": _elementwise(_gelu),
    "gelu_backward": _elementwise(_gelu_backward, 2),
    **{op: _elementwise(_term(op), 2) for op in ("silu_backward", "sigmoid_backward", "tanh_backward")},
    **{op: _elementwise(_term(op), 2) for op in ("maximum", "minimum")},
    **dict.fromkeys(("clamp", "clamp.Tensor"), _elementwise(_clamp, 3)),
    **dict.fromkeys(("clamp_min", "clamp_min.Tensor"), _elementwise(_term("maximum"), 2)),
    **dict.fromkeys(("clamp_max", "clamp_max.Tensor"), _elementwise(_term("minimum"), 2)),
    **{op: _elementwise(_of_floats(op), convert=_rounded) for op in ("round", "floor", "ceil", "trunc")},
    **dict.fromkeys(
        ("sign", "sgn"),
        _elementwise(
            lambda x: _compare("gt", x, 0).cast(torch.int64) - _compare("lt", x, 0).cast(torch.int64),
            convert=_rounded,
        ),
    ),
    **{
        f"{op}.{kind}": _elementwise(functools.partial(_compare, op), 2, _rounded)
        for op in ("eq", "ne", "lt", "le", "gt", "ge")
        for kind in ("Tensor", "Scalar")
    },
    "isnan": _is(lambda x: _compare("ne", x, x)),
    "isinf": _is(lambda x: _compare("eq", apply("abs", x), math.inf)),
    "isposinf": _is(lambda x: _compare("eq", x, math.inf)),
    "isneginf": _is(lambda x: _compare("eq", x, -math.inf)),
    **{f"logical_{op}": _elementwise(_term(op), 2, _truth) for op in ("and", "or", "xor")},
    **{
        f"bitwise_{op}.{kind}": _elementwise(_term(op), 2)
        for op in ("and", "or", "xor")
        for kind in ("Tensor", "Scalar")
    },
    "logical_not": _elementwise(_term("not"), convert=_truth),
    "bitwise_not": _elementwise(_term("not"), convert=_unchanged),
    "where.self": Rule(_where),
    **dict.fromkeys(("clone", "lift_fresh_copy", "_to_copy", "prims.convert_element_type"), Rule(_copy)),
    "copy": Rule(lambda low, node, model, source, *others: _copy(low, node, source)),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), _constant(0)),
    **dict.fromkeys(("empty.memory_format", "empty_like", "new_empty", "empty_permuted"), _constant(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _constant(1)),
    "scalar_tensor": _full(0),
    **dict.fromkeys(("full", "full_like", "fill.Scalar"), _full(1)),
    "new_full": _full(2),
    **dict.fromkeys(("arange", "arange.start", "arange.start_step"), Rule(_arange)),
}
