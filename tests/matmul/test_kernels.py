"""The product kernels, for every row of the instruction set table."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfwise._backends.cpu import isa as isas
from halfwise._backends.cpu.gemm import Form, Route, product, route_of
from halfwise._backends.cpu.gemm.partition import cut
from halfwise._backends.cpu.gemm.shapes import Layout, describe
from tests.guarded import guard_scratch, guarded
from tests.oracle import assert_product, assert_same_bits
from tests.tensors import laid_out, operands

pytestmark = pytest.mark.usefixtures("own_kernels")

LAYOUTS = ["NN", "NT", "TN", "TT", "SS"]
# A shape and a layout for each kernel.
PATHS = {
    "blocked": (29, 45, "NN"),
    "transposing": (29, 45, "TT"),
    "dots": (3, 45, "NT"),
    "scaled": (3, 45, "NN"),
}
each_path = pytest.mark.parametrize(("m", "n", "layout"), PATHS.values(), ids=PATHS)


def multiply(a, b, addend=None, out=None, alpha=1.0, beta=1.0):
    result = product(Form.MATMUL, a, b, addend, out, alpha, beta)
    assert result is not None, "the call was left to PyTorch"
    return result


def check_between_guard_pages(a, b):
    addend = torch.randn(b.shape[-1]).to(a.dtype)
    out = torch.full((a.shape[0], b.shape[1]), torch.nan, dtype=a.dtype)
    for side in ("start", "end"):
        assert_product(multiply(*(guarded(x, side) for x in (a, b, addend, out))), a, b, addend)


def test_the_paths_reach_each_kernel(dtype):
    routes = [route_of(*operands(m, n, 100, dtype, layout)) for m, n, layout in PATHS.values()]
    assert routes == [Route.BLOCKED, Route.BLOCKED, Route.DOTS, Route.SCALED_ROWS]


@pytest.mark.parametrize(("m", "n", "k"), [(1, 256, 512), (1, 4096, 4111), (3, 301, 1031), (4, 1001, 527)])
def test_slabs(isa, dtype, m, n, k, monkeypatch, set_threads):
    a, b = operands(m, n, k, dtype, "NN")
    assert route_of(a, b) is Route.SLABS
    check_between_guard_pages(a, b)
    first = multiply(a, b)
    for threads, side in ((1, "start"), (3, "end"), (7, "end")):
        guard_scratch(monkeypatch, side)
        set_threads(threads)
        assert torch.equal(multiply(a, b), first)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_remainder_of_the_tile(isa, dtype, layout):
    for m, n in itertools.product(range(9, 9 + isa.tile_rows), range(9, 9 + isa.tile_columns)):
        check_between_guard_pages(*operands(m, n, 1 + (m * 7 + n) % 70, dtype, layout))
    for k in range(1, 73):
        check_between_guard_pages(*operands(13, 35, k, dtype, layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_blocks_and_tasks(isa, dtype, layout):
    check_between_guard_pages(*operands(50, 2 * isa.block_columns + 19, 2 * isa.depth + 3, dtype, layout))
    check_between_guard_pages(*operands(2100, 17, isa.depth + 1, dtype, layout))
    check_between_guard_pages(*operands(17, 2100, isa.depth + 1, dtype, layout))


@pytest.mark.parametrize("rows", range(1, 9))
@pytest.mark.parametrize("layout", ["NN", "NT"])
def test_every_remainder_of_the_skinny_kernels(isa, dtype, layout, rows):
    for step in range(32):
        check_between_guard_pages(*operands(rows, 32 + step, 32 + step * 5 % 32, dtype, layout))
    check_between_guard_pages(*operands(rows, 4200, 37, dtype, layout))
    check_between_guard_pages(*operands(rows, 21, 4200, dtype, layout))


@pytest.mark.parametrize("layout", ["NT", "TT"])
def test_every_remainder_of_batched_decoding(isa, dtype, layout):
    for step, rows in enumerate([*range(9, isa.dot_rows + 1), *isa.streamed_rows] * 3):
        a, b = operands(rows, 128 + step % 13, 128 + step * 5 % 41, dtype, layout)
        assert route_of(a, b) is (Route.STREAMED if rows in isa.streamed_rows else Route.DOTS)
        check_between_guard_pages(a, b)
    check_between_guard_pages(*operands(isa.streamed_rows[0], 2100, 130, dtype, layout))
    check_between_guard_pages(*operands(isa.streamed_rows[-1], 131, 2053, dtype, layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_few_columns(isa, dtype, layout):
    for m, n, k in [(70, 1, 45), (70, 3, 45), (1, 1, 77), (3, 1, 33), (1, 1, 1), (3, 3, 5)]:
        check_between_guard_pages(*operands(m, n, k, dtype, layout))


@each_path
def test_long_integer_sums_are_exact(isa, dtype, m, n, layout):
    """The sums climb far past what half can count, and come back. Any early rounding loses the rest."""
    k = 30_001
    a = torch.randint(1, 8, (m, k))
    b = torch.randint(0, 8, (k, n))
    a[:, k // 2 : -1], b[k // 2 : -1] = a[:, : k // 2], -b[: k // 2]
    b += torch.randint(-1, 2, (k, n))
    result = multiply(laid_out(a.to(dtype), layout[0]), laid_out(b.to(dtype), layout[1]))
    assert torch.equal(result, (a.double() @ b.double()).float().to(dtype))


@each_path
def test_nan_and_infinity_reach_only_their_own_sums(isa, dtype, m, n, layout):
    a, b = (x.sign() for x in operands(m, n, 45, dtype, layout))
    a[0, -1], a[1, 3], a[-1, -1] = torch.inf, torch.nan, 0
    b[-1, -1], b[0, 1], b[-1, 2] = -torch.inf, torch.nan, 0
    expected = (a.double()[:, :, None] * b.double()).sum(1).to(dtype)
    assert expected.isinf().any()
    assert expected.isfinite().any()
    assert_same_bits(multiply(a, b), expected)


@each_path
def test_subnormals_and_overflow(isa, dtype, m, n, layout):
    facts = torch.finfo(dtype)
    a, b = operands(m, n, 45, dtype, layout)
    tiny = (a * 4).round() * (facts.smallest_normal * facts.eps)
    b = (b * 4).round() / 4
    exact = tiny.double() @ b.double()
    assert ((exact != 0) & (exact.abs() < facts.smallest_normal)).any()
    assert torch.equal(multiply(tiny, b), exact.float().to(dtype))
    assert multiply(a.fill_(facts.max), b.fill_(-1)).isneginf().all()


@each_path
def test_the_thread_count_changes_no_bit(isa, dtype, m, n, layout, set_threads):
    a, b = operands(m if m < 9 else 150, 700, 1100, dtype, layout)
    results = []
    for threads in (1, 2, 2, 3, 7):
        set_threads(threads)
        results.append(multiply(a, b))
    assert all(torch.equal(results[0], other) for other in results[1:])
    assert torch.get_num_threads() == 7


@each_path
def test_scales_addends_and_strided_outputs(isa, dtype, m, n, layout):
    a, b = operands(m, n, 40, dtype, layout)
    full = torch.randn(m, n).to(dtype)
    for addend in (full, laid_out(full, "T"), laid_out(full, "S"), full[0], full[:, :1], full[0, 0]):
        for order in "NTS":
            out = laid_out(torch.zeros_like(full), order)
            assert_product(multiply(a, b, addend, out, -0.3, 1.7), a, b, addend, -0.3, 1.7)
            if order == "S":
                assert out._base[:, ::2].isnan().all()


@each_path
def test_beta_zero_reads_nothing(dtype, m, n, layout):
    a, b = operands(m, n, 40, dtype, layout)
    out = torch.full((m, n), torch.nan, dtype=dtype)
    assert_product(multiply(a, b, out, out, beta=0), a, b)


@st.composite
def strided(draw, shape):
    """Any order of dimensions, with gaps, an odd offset, and dimensions of stride 0."""
    order = draw(st.permutations(range(len(shape))))
    strides, reach = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in order:
        if draw(st.integers(0, 7)):
            strides[dim] = reach
            reach = reach * shape[dim] + draw(st.sampled_from([0, 0, 3]))
    return torch.randn(reach + 1).bfloat16().as_strided(shape, strides, 1)


@settings(max_examples=300)
@given(data=st.data())
def test_any_strides_and_broadcasts(data):
    m, n, k = (data.draw(st.sampled_from([1, 2, 7, 9, 33, 70])) for _ in range(3))
    batch = data.draw(st.lists(st.integers(1, 3), max_size=2))
    a_batch, b_batch = ([data.draw(st.sampled_from([size, 1])) for size in batch] for _ in range(2))
    a, b = data.draw(strided((*a_batch, m, k))), data.draw(strided((*b_batch, k, n)))
    side = data.draw(st.sampled_from(["start", "end"]))
    assert_product(multiply(guarded(a, side), guarded(b, side)), a, b)


@each_path
def test_offsets_beyond_32_bits(m, n, layout):
    """Only the pages in use are ever touched, so this takes address space and no memory."""
    a, b = operands(m, n, 40, torch.bfloat16, layout)

    def spread(x):
        step = 2**31 // (x.shape[0 if x.stride(1) == 1 else 1] - 1) + 1
        return torch.empty_strided(
            x.shape, (step, 1) if x.stride(1) == 1 else (1, step), dtype=a.dtype
        ).copy_(x)

    assert_product(multiply(spread(a), spread(b), out=spread(torch.zeros(m, n))), a, b)


@pytest.mark.parametrize("row", isas.ISAS, ids=lambda row: row.name)
def test_scratch_is_bounded_whatever_the_shape(row):
    sizes = (1, 8, 9, 1024, 1025, 50_000, 2**33)
    for m, n, k, threads in itertools.product(sizes, sizes, sizes, (1, 2, 96)):
        a, b = Layout(torch.float16, (m, k), (k, 1)), Layout(torch.float16, (k, n), (n, 1))
        geometry = describe(Form.MM, a, b, None, None)[1]
        for route in (Route.BLOCKED, Route.DOTS, Route.SCALED_ROWS)[: 3 if m <= 8 else 1]:
            schedule = cut(geometry, route, threads, row)[1]
            assert 4 * sum(schedule.scratch.values()) < 6 * 2**20
            assert 1 <= schedule.workers <= threads


@each_path
def test_kernels_stay_inside_their_scratch(isa, m, n, layout, monkeypatch, set_threads):
    for side, count, columns, k in itertools.product(("start", "end"), (1, 2), (n, 300, 1101), (33, 1400)):
        guard_scratch(monkeypatch, side)
        set_threads(count)
        a, b = operands(m, columns, k, torch.bfloat16, layout)
        assert_product(multiply(a, b), a, b)


@pytest.mark.parametrize(("rows", "vectors"), [(8, 2), (5, 6)])
def test_a_new_instruction_set_may_have_any_tile(rows, vectors, monkeypatch):
    row = dataclasses.replace(isas.BASELINE, tile_rows=rows, tile_vectors=vectors, block_tiles=3)
    monkeypatch.setattr(isas, "current", lambda: row)
    guard_scratch(monkeypatch, "end")
    for height in range(2 * rows + 9, 3 * rows + 9):
        a, b = operands(height, 301, 300, torch.bfloat16, "NT")
        assert_product(multiply(a, b), a, b)


def test_a_tile_that_cannot_be_packed_is_refused():
    with pytest.raises(ValueError, match="multiple of 8"):
        dataclasses.replace(isas.BASELINE, tile_vectors=3)
