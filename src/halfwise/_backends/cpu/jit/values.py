"""Numbers and vectors in generated code, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from llvmlite import ir

from ..isa import Isa

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def builder() -> ir.IRBuilder:
    return _builder.get()


def target() -> Isa:
    """The instruction set of the kernel that is being generated."""
    return builder().module.isa


@contextmanager
def defining(function: ir.Function) -> Iterator[None]:
    """Emit into `function`. Its entry block holds only stack slots, which LLVM then keeps in registers."""
    function.attributes.add("nounwind")
    entry, body = function.append_basic_block("entry"), function.append_basic_block("body")
    ir.IRBuilder(entry).branch(body)
    token = _builder.set(ir.IRBuilder(body))
    try:
        yield
    finally:
        _builder.reset(token)


def type_of(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def bits_in(element: ir.Type) -> int:
    return {F16: 16, F32: 32, F64: 64}.get(element) or element.width


class Value:
    """An integer, a float or a vector of them. Integers are signed, except that `>>` shifts in zeros."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm
        is_vector = isinstance(llvm.type, ir.VectorType)
        self.lanes: int | None = llvm.type.count if is_vector else None
        self.element: ir.Type = llvm.type.element if is_vector else llvm.type
        self.is_float = self.element in (F16, F32, F64)

    def like(self, other: Number) -> Value:
        """`other` with this value's number of lanes and, if it is a Python number, its type."""
        if not isinstance(other, Value):
            return constant(other, self.element, self.lanes)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def _apply(self, on_integers: str, on_floats: str | None, other: Number) -> Value:
        right = self.like(other)
        emit = getattr(builder(), on_floats if self.is_float and on_floats else on_integers)
        return Value(emit(right.like(self).llvm, right.llvm))

    def _compare(self, operator: str, other: Number) -> Value:
        right = self.like(other)
        # As in Python, NaN is unequal to everything and fails every other comparison.
        floats = builder().fcmp_unordered if operator == "!=" else builder().fcmp_ordered
        emit = floats if self.is_float else builder().icmp_signed
        return Value(emit(operator, right.like(self).llvm, right.llvm))

    def __add__(self, other: Number) -> Value:
        return self._apply("add", "fadd", other)

    def __sub__(self, other: Number) -> Value:
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: Number) -> Value:
        return self._apply("mul", "fmul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.llvm)) if self.is_float else 0 - self

    def __truediv__(self, other: Number) -> Value:
        return self._apply("fdiv", None, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Number) -> Value:
        """Of integers that are not negative, as is `%`."""
        return self._apply("udiv", None, other)

    def __mod__(self, other: Number) -> Value:
        return self._apply("urem", None, other)

    def __lshift__(self, other: Number) -> Value:
        return self._apply("shl", None, other)

    def __rshift__(self, other: Number) -> Value:
        return self._apply("lshr", None, other)

    def __and__(self, other: Number) -> Value:
        return self._apply("and_", None, other)

    def __or__(self, other: Number) -> Value:
        return self._apply("or_", None, other)

    def __xor__(self, other: Number) -> Value:
        return self._apply("xor", None, other)

    def __lt__(self, other: Number) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Number) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Number) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Number) -> Value:
        return self._compare(">=", other)

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return self._compare("!=", other)

    def __bool__(self) -> NoReturn:
        raise TypeError("a Value is not known until the kernel runs: branch with `when` or `select`")

    def __getitem__(self, lane: int) -> Value:
        return Value(builder().extract_element(self.llvm, I32(lane)))

    def splat(self, lanes: int) -> Value:
        return shuffle(vector_of([self]), [0] * lanes)

    def part(self, first: int, lanes: int) -> Value:
        return shuffle(self, range(first, first + lanes))

    def reinterpret(self, element: ir.Type) -> Value:
        """The same bits as elements of another type, and as many of them as they make."""
        lanes = self.lanes and self.lanes * bits_in(self.element) // bits_in(element)
        return Value(builder().bitcast(self.llvm, type_of(element, lanes)))

    def to(self, element: ir.Type) -> Value:
        """The same numbers in another type. Integers grow by zeros on the left."""
        grows = bits_in(element) > bits_in(self.element)
        if isinstance(element, ir.IntType):
            name = "fptosi" if self.is_float else "zext" if grows else "trunc"
        else:
            name = "sitofp" if not self.is_float else "fpext" if grows else "fptrunc"
        return Value(getattr(builder(), name)(self.llvm, type_of(element, self.lanes)))

    def sign_extended(self, element: ir.Type = I64) -> Value:
        return Value(builder().sext(self.llvm, type_of(element, self.lanes)))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """The lanes combined as a balanced tree."""
        total = self
        while total.lanes and total.lanes > 1:
            half = total.lanes // 2
            total = combine(total.part(0, half), total.part(half, half))
        return total[0]

    def sum(self) -> Value:
        return self.reduce(Value.__add__)


Number = Value | int | float

YES, NO = Value(I1(1)), Value(I1(0))


def constant(number: float, element: ir.Type = I64, lanes: int | None = None) -> Value:
    return Value(element(number) if lanes is None else ir.VectorType(element, lanes)([number] * lanes))


def as_value(number: Number) -> Value:
    return number if isinstance(number, Value) else constant(number, F32 if type(number) is float else I64)


def lane_numbers(lanes: int) -> Value:
    return Value(ir.VectorType(I32, lanes)(list(range(lanes))))


def vector_of(scalars: Sequence[Value]) -> Value:
    vector = ir.VectorType(scalars[0].element, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder().insert_element(vector, scalar.llvm, I32(lane))
    return Value(vector)


def shuffle(first: Value, picks: Sequence[int], second: Value | None = None) -> Value:
    """The lanes `picks` of `first` followed by `second`."""
    mask = ir.VectorType(I32, len(picks))(list(picks))
    return Value(builder().shuffle_vector(first.llvm, (first if second is None else second).llvm, mask))


def select(condition: Value, if_true: Number, if_false: Number) -> Value:
    model = if_true if isinstance(if_true, Value) else as_value(if_false)
    model = condition.like(model)
    return Value(builder().select(condition.llvm, model.like(if_true).llvm, model.like(if_false).llvm))


def first_lanes(vector: Value, count: Value, rest: Number) -> Value:
    """`count` lanes of `vector`, and then those of `rest`."""
    return select(lane_numbers(vector.lanes or 1) < count.to(I32), vector, rest)


def minimum(first: Value, second: Number) -> Value:
    """The smaller, or `first` if either is NaN, as with `maximum`."""
    return select(first > second, second, first)


def maximum(first: Value, second: Number) -> Value:
    return select(first < second, second, first)


def call_llvm(name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> Any:
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def type_suffix(element: ir.Type, lanes: int | None) -> str:
    """How LLVM spells a type in an intrinsic's name."""
    return f"v{lanes}{element.intrinsic_name}" if lanes else element.intrinsic_name


def intrinsic(name: str, first: Value, *others: Number) -> Value:
    """One of LLVM's intrinsics whose arguments and result all have one type, such as `fabs`."""
    arguments = [first.llvm, *(first.like(other).llvm for other in others)]
    full_name = f"llvm.{name}.{type_suffix(first.element, first.lanes)}"
    return Value(call_llvm(full_name, first.llvm.type, arguments))


def fma(first: Value, second: Number, addend: Number) -> Value:
    """first × second + addend, fused where the CPU can. (`llvm.fma` would call libm where it cannot.)"""
    return intrinsic("fmuladd", first, second, addend)
