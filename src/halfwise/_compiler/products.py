"""The step of a matrix product. Its kernels are chosen once, so that new sizes compile nothing."""

from .._backends.cpu import chain, gemm
from .._backends.cpu.gemm.arguments import Geometry
from .._backends.cpu.isa import Isa
from .formulas import Formula, Product
from .sizes import Shape, symbols_in, typical
from .steps import ABSENT, Step, recipe


def _geometry(product: Product, out_strides: tuple[int, ...]) -> Geometry:
    (batches, rows, columns), depth = product.matrices, product.a.shape[2]
    a, b = product.a.access.strides, product.b.access.strides
    addend = product.addend.access.strides if product.addend else (0, 0, 0)
    return Geometry._make((1, batches, rows, columns, depth, 0, *a, 0, *b, 0, *out_strides, 0, *addend))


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
    choice = gemm.choose_once(_typical(g), bool(symbols_in(g.rows)), product.dtype, product.activation)
    operands = (a.access, b.access, out.access, product.addend.access if product.addend else ABSENT)
    return Step(recipe(_bind, choice, product.alpha, product.beta), (tuple(g),), operands)


def _bind(choice: gemm.Choice, alpha: float, beta: float, g: Shape, isa: Isa, threads: int) -> chain.Step:
    launch = choice.bind(Geometry(*g), isa, threads)
    return chain.Step((launch, (*map(chain.Operand, range(4)), 0, alpha, beta)))
