"""`scaled_dot_product_attention` under `enable()`."""

import functools

import pytest
import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._backends.cpu.attention import launch
from halfwise._internals.aten import ATTENTION as FORWARD
from halfwise._internals.aten import ATTENTION_BACKWARD as BACKWARD
from tests.accelerate.differential import assert_pytorchs_error
from tests.gradients import with_gradients
from tests.guarded import guard_scratch, guarded
from tests.oracle import UNIT_ROUNDOFF, assert_rounded_once
from tests.spies import calls_to

pytestmark = pytest.mark.usefixtures("own_kernels")

QUERIES, KEYS, WIDTH = 20, 33, 16
OPTIONS = {
    "plain": lambda dtype: {},
    "causal": lambda dtype: {"is_causal": True, "scale": 0.3},
    "boolean": lambda dtype: {"attn_mask": torch.rand(QUERIES, KEYS) < 0.8},
    "padding": lambda dtype: {"attn_mask": torch.rand(3, 1, 1, KEYS) < 0.8},
    "by head": lambda dtype: {"attn_mask": torch.randn(1, 6, QUERIES, KEYS).to(dtype)},
    "float32": lambda dtype: {"attn_mask": torch.randn(3, 6, QUERIES, 1)},
}


def inputs(dtype, key_heads=6, transposed=False):
    sizes = [(6, QUERIES), (key_heads, KEYS), (key_heads, KEYS), (6, QUERIES)]
    if transposed:
        return [torch.randn(3, length, heads, WIDTH).to(dtype).transpose(1, 2) for heads, length in sizes]
    return [torch.randn(3, heads, length, WIDTH).to(dtype) for heads, length in sizes]


def both_passes(query, key, value, upstream, **options):
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True, **options)
    return with_gradients(attend, (query, key, value), upstream)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("key_heads", "transposed"), [(6, False), (3, True), (1, False)])
def test_against_float64_and_stock(dtype, options, key_heads, transposed):
    tensors, options = inputs(dtype, key_heads, transposed), OPTIONS[options](dtype)
    wide = {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in options.items()
    }
    exact, stock = both_passes(*(x.double() for x in tensors), **wide), both_passes(*tensors, **options)
    with hw.enable():
        ours = both_passes(*tensors, **options)
    # Each weight is an exponential of a float32 dot product of size below 32; the values are below 5.
    slack = (2 * WIDTH * 32 + KEYS) * UNIT_ROUNDOFF * 5
    assert_rounded_once(ours[0], exact[0], slack)
    for result, theirs, expected in zip(ours, stock, exact, strict=True):
        assert (result.dtype, result.stride()) == (theirs.dtype, theirs.stride())
        assert (result - expected).norm() < (theirs - expected).norm()


def exact_attention(query, key, value, mask):
    """The output and the log-sum-exp, by the definition."""
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.double() @ key.mT * query.shape[-1] ** -0.5 + (0 if mask is None else mask)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


@pytest.mark.parametrize(
    ("heads", "key_heads", "queries", "masked"),
    [(6, 2, 1, None), (2, 2, 1, "half"), (6, 1, 4, "float32"), (2, 1, 7, None)],
)
def test_a_few_queries(isa, dtype, heads, key_heads, queries, masked, monkeypatch):
    served = calls_to(monkeypatch, launch, "forward")
    sizes = [(1, 8), (2, 64), (13, 5), (255, 16), (256, 33), (257, 64), (1030, 80)]
    for keys, width in sizes:
        query = torch.randn(2, queries, heads, width).to(dtype).transpose(1, 2)
        key, value = torch.randn(2, 2, key_heads, keys + 3, width).to(dtype)[..., :keys, :]
        mask = None
        if masked:  # with a whole first block unseen, and a peak that rises
            mask = (
                torch.linspace(-3, 3, keys)
                .repeat(2, 1, queries, 1)
                .to(dtype if masked == "half" else torch.float32)
            )
            mask[0, ..., : keys // 2] = -torch.inf
        exact, exact_logsumexp = exact_attention(query, key, value, mask)
        for side in ("start", "end"):
            guard_scratch(monkeypatch, side)
            tensors = [x if x is None else guarded(x, side) for x in (query, key, value, mask)]
            with hw.enable():
                output, logsumexp = FORWARD(*tensors[:3], attn_mask=tensors[3])
            # A score's error is a weight's relative one. Its terms add up to under 16; values are under 5.
            error = ((width + 4) * 16 + keys) * UNIT_ROUNDOFF
            assert_rounded_once(output, exact, 2 * error * 5)
            assert_rounded_once(logsumexp, exact_logsumexp, error)
        stock = FORWARD(query, key, value, attn_mask=mask)
        assert [output.stride(), logsumexp.stride()] == [x.stride() for x in stock]
    assert len(served) == 2 * len(sizes)


def test_the_log_sum_exp_of_equal_scores_is_the_logarithm_of_their_number(isa):
    """Their sum is exact, so this sees the logarithm's own error. The last query sees a NaN."""
    count = 3000
    query, key = torch.zeros(2, 1, 1, count + 1, 8, dtype=torch.float16)
    query[..., -1, 0] = torch.nan
    with hw.enable():
        logsumexp = FORWARD(query, key, key, 0.0, True)[1].flatten()
    exact = torch.arange(1, count + 1, dtype=torch.float64).log()
    assert_rounded_once(logsumexp[:-1], exact, UNIT_ROUNDOFF * exact)
    assert logsumexp[-1].isnan()


@pytest.mark.parametrize("form", ["plain", "causal", "masked"])
def test_every_remainder_of_blocks_and_tiles(isa, form, monkeypatch):
    dtype, causal = torch.float16 if form == "causal" else torch.bfloat16, form == "causal"
    for queries, keys, width in [(9, 1, 1), (13, 40, 5), (75, 193, 16), (200, 30, 33), (400, 390, 8)]:
        query, upstream = torch.randn(2, 1, 2, queries, width).to(dtype)
        key, value = torch.randn(2, 1, 1, keys, width).to(dtype)
        mask = torch.randn(queries, keys).to(dtype) if form == "masked" else None
        options = {"is_causal": causal, "attn_mask": None if mask is None else mask.double()}
        exact = both_passes(*(x.double() for x in (query, key, value, upstream)), **options)
        for side in ("start", "end"):
            guard_scratch(monkeypatch, side)
            *tensors, grad, given = (
                x if x is None else guarded(x, side) for x in (query, key, value, upstream, mask)
            )
            with hw.enable():
                output, logsumexp = FORWARD(*tensors, 0.0, causal, attn_mask=given)
                gradients = BACKWARD(
                    grad, *tensors, guarded(output, side), logsumexp, 0.0, causal, attn_mask=given
                )
            assert_rounded_once(output, exact[0], 2 * ((width + 4) * 16 + keys) * UNIT_ROUNDOFF * 5)
            # Backward starts from the rounded output, and then rounds once. With one key, two are zero,
            # which float64 gives only to within its own rounding.
            for gradient, expected in zip(gradients, exact[1:], strict=True):
                assert (gradient - expected).norm() < torch.finfo(dtype).eps * expected.norm() + 2.0**-40


@pytest.mark.parametrize("key_heads", [1, 3])
def test_threads_do_not_change_a_bit(set_threads, key_heads):
    query, upstream = torch.randn(2, 1, 6, 300, WIDTH).bfloat16()
    key, value = torch.randn(2, 1, key_heads, 300, WIDTH).bfloat16()
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        with hw.enable():
            results.append(both_passes(query, key, value, upstream, is_causal=True))
    assert all(all(map(torch.equal, result, results[0])) for result in results)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("queries", [2, QUERIES])
def test_dropout_drops_what_pytorch_drops_and_keeps_a_byte_for_each_score(dtype, options, queries):
    query, key, value, upstream = inputs(dtype, key_heads=3, transposed=True)
    tensors, options = (query[:, :, :queries], key, value, upstream[:, :, :queries]), OPTIONS[options](dtype)
    if "attn_mask" in options:
        options["attn_mask"] = options["attn_mask"][..., :queries, :]
    saved = []

    def seeded(*tensors):
        mask = options.get("attn_mask")
        if mask is not None and mask.dtype is dtype:
            mask = mask.to(tensors[0].dtype)
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            return both_passes(*tensors, dropout_p=0.3, **options | {"attn_mask": mask}), torch.rand(1)

    (exact, next_number), (stock, _) = seeded(*(x.float() for x in tensors)), seeded(*tensors)
    saved.clear()
    ours, our_next_number = hw.enable()(seeded)(*tensors)
    assert our_next_number == next_number
    assert [x.dtype for x in saved if x.is_contiguous() and x.shape == (3, 6, queries, KEYS)] == [torch.uint8]
    assert ours[0].stride() == stock[0].stride()
    for result, expected in zip(ours, exact, strict=True):
        assert (result - expected).norm() < torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("queries", [3, QUERIES])
def test_dropout_gradients_of_a_row_that_a_huge_mask_hides(queries):
    """As Hugging Face masks a padding token. Its weights are even, and must still add up to 1."""
    query, key, value, upstream = inputs(torch.bfloat16)
    tensors = query[:, :, :queries], key, value, upstream[:, :, :queries]
    mask = torch.zeros(queries, KEYS)
    mask[1] = torch.finfo(torch.bfloat16).min

    def seeded(*tensors):
        torch.manual_seed(1)
        return both_passes(*tensors, attn_mask=mask, dropout_p=0.3)

    exact = seeded(*(x.double() for x in tensors))
    for result, expected in zip(hw.enable()(seeded)(*tensors), exact, strict=True):
        assert (result - expected).norm() < torch.finfo(torch.bfloat16).eps * expected.norm()


def test_dropout_has_second_derivatives_and_a_result_that_may_be_changed():
    def derivatives(x):
        torch.manual_seed(1)
        output = F.scaled_dot_product_attention(x.requires_grad_(), x, x, dropout_p=0.3, is_causal=True).mul_(
            2
        )
        [plain] = torch.autograd.grad(output.sum(), x, retain_graph=True)
        [slope] = torch.autograd.grad(output.sum(), x, create_graph=True)
        return plain, slope, *torch.autograd.grad(slope.sum(), x)

    x = inputs(torch.float16)[0] / 2
    for result, expected in zip(hw.enable()(derivatives)(x), derivatives(x.double()), strict=True):
        assert (result - expected).norm() < 2 * torch.finfo(torch.float16).eps * expected.norm()


def test_export_still_sees_one_operator():
    class Attend(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    with hw.enable():
        program = torch.export.export(Attend(), (inputs(torch.bfloat16)[0],)).run_decompositions({})
    called = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert called == [torch.ops.aten.scaled_dot_product_attention.default]


def test_a_few_queries_that_are_blind_or_see_nan(dtype):
    query, key, value, upstream = inputs(dtype)
    mask = torch.ones(3, KEYS, dtype=torch.bool)
    mask[1], key[0, 0, 5, 0], query[1, 2, 2, 3] = False, torch.nan, torch.inf
    exact = F.scaled_dot_product_attention(query[:, :, :3].double(), key.double(), value.double(), mask)
    with hw.enable():
        output, *gradients = both_passes(query[:, :, :3], key, value, upstream[:, :, :3], attn_mask=mask)
    assert torch.equal(output.isnan(), exact.isnan())
    assert not output[2, :, 1].any()
    assert all(gradient[2].isfinite().all() for gradient in gradients)


def test_a_row_that_is_masked_out_is_as_in_stock(dtype):
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool)
    mask[4] = False
    with hw.enable():
        output, *gradients = both_passes(*inputs(dtype), attn_mask=mask)
    assert not output[:, :, 4].any()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_float32_is_untouched():
    tensors = inputs(torch.float32)
    stock = both_passes(*tensors)
    with hw.enable():
        assert all(map(torch.equal, both_passes(*tensors), stock))


def test_float16_keeps_its_precision_in_a_reduced_mode():
    tensors = inputs(torch.float16)
    exact = both_passes(*(x.double() for x in tensors))[0]
    with hw.enable(), hw.precision.mode("bf32"):
        assert (both_passes(*tensors)[0] - exact).norm() < torch.finfo(torch.float16).eps * exact.norm()


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: FORWARD(q, k, v, 0.5),
        lambda q, k, v: FORWARD(q, k, v[..., :8]),
        lambda q, k, v: FORWARD(q[0], k[0], v[0]),
        lambda q, k, v: FORWARD(q, k, v, attn_mask=torch.ones(3, QUERIES, KEYS)),
        lambda q, k, v: FORWARD(q, k, v, attn_mask=torch.ones(QUERIES, KEYS).double()),
    ],
)
def test_errors_are_pytorchs(call):
    assert_pytorchs_error(lambda: call(*inputs(torch.bfloat16)[:3]), RuntimeError)


def test_dropout_on_a_cache_that_is_written_step_by_step():
    def gradient(x):
        torch.manual_seed(1)
        cache, total = torch.zeros_like(x.requires_grad_()), 0
        for step in range(1, 5):
            cache[:, :, step - 1] = x[:, :, step - 1]
            seen = cache[:, :, :step]
            seen = seen.clone() if x.dtype is torch.float64 else seen  # of which stock makes no copy
            total += F.scaled_dot_product_attention(x[:, :, step : step + 1], seen, seen, dropout_p=0.3).sum()
        return torch.autograd.grad(total, x)[0]

    x = inputs(torch.float16)[0]
    exact = gradient(x.double())
    assert (hw.enable()(gradient)(x) - exact).norm() < 2 * torch.finfo(torch.float16).eps * exact.norm()
