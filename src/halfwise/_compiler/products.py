"""The step of a matrix product. Its kernels are chosen once, so that new sizes compile nothing."""

from .._backends.cpu import chain, gemm
from .._backends.cpu.gemm.arguments import Geometry, Variant
from .._backends.cpu.isa import Isa
from .formulas import Formula, Product
from .sizes import Shape, symbols_in, typical
from .steps import ABSENT, Step, recipe


def _geometry(product: Product, out_strides: tuple[int, ...]) -> Geometry:
    (batches, rows, columns), depth = product.matrices, product.a.shape[2]
    a, b = product.a.access.strides, product.b.access.strides
    addend, scale = (x.access.strides if x else (0, 0, 0) for x in (product.addend, product.scale))
    strides = (step for each in (a, b, out_strides, addend, scale) for step in (0, *each))
    return Geometry(1, batches, rows, columns, depth, *strides)


def _typical(g: Geometry) -> Geometry:
    return Geometry(*map(typical, g))


def is_faster_in_pytorch(product: Product) -> bool:
    """Whether this CPU has half instructions that oneDNN would use for it."""
    g = _typical(_geometry(product, (0, product.matrices[2], 1)))
    return gemm.suits_onednn(g.as_computed(gemm.should_transpose(g)), product.dtype, activated=False)


def step(product: Product, out: Formula) -> Step:
    g = _geometry(product, out.access.strides)
    transposed = gemm.should_transpose(_typical(g))
    g = g.as_computed(transposed)
    a, b = (product.b, product.a) if transposed else (product.a, product.b)
    usual, scale = _typical(g), product.scale.dtype if product.scale else None
    orders = gemm.a_order(usual), gemm.b_order(usual)
    variant = Variant(a.dtype, b.dtype, product.dtype, *orders, product.activation, scale)
    choice = gemm.Choice(usual, bool(symbols_in(g.rows)), variant)
    operands = tuple(x.access if x else ABSENT for x in (a, b, out, product.addend, product.scale))
    return Step(recipe(_bind, choice, product.alpha, product.beta), (tuple(g),), operands)


def _bind(choice: gemm.Choice, alpha: float, beta: float, g: Shape, isa: Isa, threads: int) -> chain.Step:
    launch = choice.bind(Geometry(*g), isa, threads)
    return chain.Step((launch, (*map(chain.Operand, range(5)), 0, alpha, beta)))
