"""What programs do with a compiled model: train it, change it, share it, and give it bad input."""

import copy
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise._backends.cpu import native
from halfwise._compiler import backend
from tests.compiler.harness import assert_exact, compiled, doubled, error, integers


def network(dtype=torch.bfloat16):
    layers = torch.nn.Linear(24, 40), torch.nn.BatchNorm1d(40), torch.nn.GELU(), torch.nn.Linear(40, 10)
    return torch.nn.Sequential(*layers).to(dtype)


@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_training_follows_float64(autocast, is_enabled, dtype, graphs):
    model = network(torch.float32 if autocast else dtype)
    wide, x = copy.deepcopy(model).double(), torch.randn(64, 24).to(dtype)
    with hw.enable() if is_enabled else hw.disable():
        for each, inputs in ((compiled(model), x), (wide, x.double())):
            optimizer = torch.optim.SGD(each.parameters(), lr=0.5)
            for _ in range(4):
                optimizer.zero_grad()
                with torch.autocast("cpu", dtype, enabled=autocast):
                    out = each(inputs)
                assert out.dtype is inputs.dtype
                F.cross_entropy(out.float(), torch.arange(64) % 10).backward()
                optimizer.step()
    assert (graphs.runs, graphs.left) == ([1, 1], {})
    for name, exact in wide.state_dict().items():  # each step rounds a weight once
        assert error(model.state_dict()[name], exact) < 2 * torch.finfo(dtype).eps, name


def test_weights_are_read_at_each_call(graphs):
    model, other, x = network().eval(), network().eval(), integers(5, 24)
    function = compiled(model)
    with torch.no_grad():
        first, saved = function(x), copy.deepcopy(model.state_dict())
        model.load_state_dict(other.state_dict())
        assert error(function(x), other.double()(x.double())) < torch.finfo(torch.bfloat16).eps
        for name, parameter in model.named_parameters():
            parameter.data = saved[name]
        assert torch.equal(function(x), first)
    assert graphs.runs == [1]


def test_several_threads_call_one_model():
    function = compiled(lambda x, weight: F.linear(x * 2, weight).clamp(-9, 9).cumsum(1) + x, dynamic=True)
    weight, batches = integers(16, 16), [integers(rows, 16) for rows in range(100, 1700, 25)]
    wanted = [function(x, weight) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda x: function(x, weight), batches * 3), wanted * 3))


def test_a_call_that_is_left_may_call_another_graph(graphs):
    inner = compiled(lambda x: (x @ x).clamp(-2, 2) @ x)

    @torch.library.custom_op("halfwise_tests::inner", mutates_args=())
    def call_inner(x: torch.Tensor) -> torch.Tensor:
        return inner(x) if x.dtype is torch.bfloat16 else (x @ x).clamp(-2, 2) @ x

    call_inner.register_fake(torch.empty_like)
    inner(x := integers(8, 8))
    assert_exact(lambda x: (x @ x.t()).clamp(-1, 1) @ x + call_inner(x), x)
    assert graphs.left == {"halfwise_tests.inner": "the back end has no rule for it"}


def test_other_dtypes_and_sizes_that_depend_on_data_are_left(graphs):
    def function(x):
        picked = (x * 2)[x > 0] + 1
        return (
            picked,
            torch.view_as_real(torch.complex(x.float(), x.float())).sum(-1),
            (x.double() * 3).float() - 1,
        )

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        x = integers(4, 9)
        torch.testing.assert_close(compiled(function)(x), function(x), rtol=0, atol=0)
    assert graphs.left["add.Tensor"] == "a size depends on the data"
    assert graphs.left["mul.Tensor"] == "it has a float64 tensor"


def test_another_device_is_left(graphs):
    out = compiled(lambda x: F.layer_norm(x @ x, [4]))(torch.empty(4, 4, device="meta", dtype=torch.float16))
    assert out.is_meta
    assert graphs.left == dict.fromkeys(("mm", "native_layer_norm"), "it has a tensor on meta")


def test_large_products_go_to_onednn_where_it_is_faster(monkeypatch, graphs):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    monkeypatch.setattr(native, "_tuned_work", lambda dtype: {native.Work.PRODUCT})
    weight = integers(128, 128).clamp(0, 1)
    assert_exact(lambda x, weight: F.linear(x, weight) * 2, integers(1, 128), weight)
    assert not graphs.left
    assert_exact(lambda x, weight: F.linear(x, weight) * 2, integers(64, 128), weight)
    assert "oneDNN" in graphs.left["mm"]


def test_control_flow_and_checkpoints():
    def function(x, weight):
        hidden = checkpoint(lambda x: (x @ weight).relu(), x * 2, use_reentrant=False)
        return torch.cond(x.sum() > 0, torch.neg, torch.clone, [hidden]) + 1

    inputs = [integers(6, 6).clamp(-1, 1).requires_grad_() for _ in range(2)]
    found, wide = compiled(function)(*inputs), doubled(inputs)
    exact = function(*wide)
    gradients = [torch.autograd.grad(out.sum(), leaves) for out, leaves in ((found, inputs), (exact, wide))]
    torch.testing.assert_close(doubled((found, gradients[0])), (exact, gradients[1]), rtol=0, atol=0)


def test_dropout_draws_what_eager_draws():
    x, results = integers(40, 50), []
    for function in (F.dropout, compiled(lambda x: F.dropout(x))):
        torch.manual_seed(1)
        results.append(function(x))
    assert torch.equal(*results)


@pytest.mark.parametrize("how", ["causal", "masked", "one query"])
def test_attention_with_dropout_is_native_and_matches_enable(how, dtype, graphs):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, 0.25, how == "causal", enable_gqa=True)

    shapes = [(2, 4, 1 if how == "one query" else 21, 16), *[(2, 2, 21, 16)] * 2]
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    mask, results = torch.rand(2, 1, 1, 21) < 0.8 if how == "masked" else None, []
    for function in (compiled(attend), hw.enable()(attend)):
        torch.manual_seed(1)
        out = function(*inputs, mask)
        results.append((out, *torch.autograd.grad(out, inputs, out)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert list(graphs.left) == ["bernoulli.p"]


def swap(x, y):
    saved = x * 1
    x.copy_(y.t())
    y.copy_(saved)
    return saved + y


def shift(x, y):
    before = x[0] * 2
    x[1:] = x[:-1] + y[1:]
    return before + x[1], x.t()


def normalise(x, y):
    x -= x.amax(0)
    y.add_(y.t().clone())
    return x.view(torch.int16).view(x.dtype) + 1 if x.itemsize == 2 else x + 1


@pytest.mark.parametrize("function", [swap, shift, normalise])
def test_writing_to_inputs(function):
    assert_exact(function, integers(37, 37), integers(37, 37))


def test_a_returned_view_of_a_changed_input_has_that_input_s_strides():
    def function(x, index):
        return x.index_copy_(1, index, x[:, :1] + 1)[None, :, 1:]

    x = integers(6, 9).t()
    assert assert_exact(function, x, torch.tensor([3]), dynamic=True).data_ptr() == x[:, 1:].data_ptr()


def test_inputs_that_overlap_only_at_a_later_call(graphs):
    function, whole = compiled(lambda x, y: x.copy_(y * 2)), torch.arange(300.0)
    function(torch.zeros(99), torch.zeros(99))
    function(whole[1:100], whole[:99])
    assert torch.equal(whole[1:100], torch.arange(99.0) * 2)
    assert graphs.left.pop("a whole graph") == "its inputs overlap"
    function(whole[100:199], whole[199:298])
    assert torch.equal(whole[100:199], torch.arange(199.0, 298) * 2)
    assert not graphs.left


DERIVED_SIZES = {
    "a difference": lambda a, b, w: w @ (a[: len(a) - len(b) + 1].t().contiguous() * 2),
    "as the depth": lambda a, b, w: a[len(b) :].t().clamp(0, 1) @ a[len(b) :].clamp(-1, 0) * 0.25,
    "a small quotient": lambda a, b, w: F.linear(a[: len(a) // 600], w) + 1,
    "past a long prefix": lambda a, b, w: F.linear(a[None, 1024:], w),
    "from the end": lambda a, b, w: a.slice_scatter(w[: len(b)], 0, -len(b)).select_scatter(w[0], 0, -len(b)),
    "a divisor": lambda a, b, w: (a[: 2 * (len(b) - 1)].reshape(-1, len(b) - 1) * 2).sum(0),
}


@pytest.mark.parametrize("name", DERIVED_SIZES)
def test_sizes_that_follow_from_symbols(name, graphs):
    for rows, others in ((1300, 5), (1900, 9)):
        a = integers(rows, 24) * (torch.rand(rows, 1) < 0.2)
        assert_exact(DERIVED_SIZES[name], a, integers(others), integers(19, 24), dynamic=True)
    assert not graphs.left


def test_repeated_heads_with_gaps_keep_their_copy():
    def attend(query, key):
        key = key.mT[:, :, None].expand(1, 2, 2, 7, 8).reshape(1, 4, 7, 8)
        return F.scaled_dot_product_attention(query, key, key)

    inputs = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 8, 7)
    torch.testing.assert_close(compiled(attend)(*inputs), attend(*inputs))


def test_a_jagged_tensor():
    x = torch.nested.nested_tensor([integers(2, 4), integers(3, 4)], layout=torch.jagged)
    found = compiled(lambda x, w: F.linear(x, w).relu() * 2)(x, weight := integers(4, 4))
    assert torch.equal(found.values(), F.linear(x.values(), weight).relu() * 2)


def test_a_copy_on_write_input_leaves_its_twin_alone():
    twin = integers(50)
    before, x = twin.clone(), twin._lazy_clone()
    compiled(lambda x: x.add_(1))(x)
    assert torch.equal(twin, before)
    assert torch.equal(x, before + 1)


def test_outputs_are_new_and_laid_out_as_in_eager():
    def function(x):
        y = x.t() + 1
        return x.clone(), y, y[1:], torch.cat([x]), x[:0] * 2

    x = integers(5, 7)
    found = assert_exact(function, x)
    assert [each.stride() for each in found[:4]] == [each.stride() for each in function(x)[:4]]
    assert len({each.untyped_storage().data_ptr() for each in (x, *found[:4])}) == 4


def test_a_size_that_becomes_zero(graphs):
    function = compiled(lambda x: (x[3:] * 2).sum(0) + x[3:].t() @ x[3:], dynamic=True)
    for rows in (9, 3, 2, 5):
        x = integers(rows, 4).clamp(-1, 1)
        assert torch.equal(function(x), (x[3:] * 2).sum(0) + x[3:].t() @ x[3:])


@pytest.mark.parametrize("index", [5, -6, 2**40])
@pytest.mark.parametrize(
    "use", [lambda x, i: x[i], lambda x, i: x[0][i] * 2, lambda x, i: x.index_put_([i], x.new_ones(()))]
)
def test_a_bad_index_raises(use, index):
    function, x, indices = compiled(use), integers(5, 5), torch.zeros(20, dtype=torch.long)
    indices[11] = index
    before = x.clone()
    with pytest.raises(IndexError, match=f"index {index} is out of bounds for a dimension of size 5"):
        function(x, indices)
    assert torch.equal(x, before)
    assert torch.equal(function(x.clone(), indices % 5), use(x.clone(), indices % 5))


def test_a_freed_storage_raises():
    function, x = compiled(lambda x: x * 2), integers(500, 500)
    function(x)
    for size in (100, 0):
        x.untyped_storage().resize_(size)
        with pytest.raises(RuntimeError, match=f"its storage holds {size}"):
            function(x)


def unguarded(function, *inputs):
    """The compiled graph alone, without Dynamo's guards."""
    graphs = []
    torch.compile(function, backend=lambda *captured: graphs.append(backend(*captured)) or graphs[0])(*inputs)
    return graphs[0]


def test_an_input_that_is_not_as_traced_is_never_misread():
    x = integers(6, 6)
    graph, writing = unguarded(lambda x: x * 2, x), unguarded(lambda x: x.mul_(2), x.clone())
    for other in (x.t(), x[:1].expand(6, 6), x.float(), x._neg_view(), integers(7, 6)[1:]):
        assert torch.equal(graph(other)[0], (other * 2).bfloat16())
    for other in (x[:3], x.to("meta")):
        with pytest.raises(RuntimeError, match=r"compiled for shape \[6, 6\] on the CPU"):
            graph(other)
    with pytest.raises(RuntimeError, match=r"with strides \[6, 1\] got .* with strides \[1, 6\]"):
        writing(x.t())


def test_a_mode_is_refused():
    with pytest.raises(Exception, match="has no modes or options"):
        compiled(lambda x: x + 1, mode="max-autotune")(integers(3))


def test_the_report_says_what_was_left_and_the_program_need_not_import_halfwise(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(
        "import torch\n"
        "function = torch.compile(lambda x: (x @ x).cumsum(0) + 1, backend='halfwise')\n"
        "print(function(torch.ones(4, 4).bfloat16()).sum().item())\n"
    )
    command = [sys.executable, "-m", "halfwise", "run", "--report", script]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "176.0\n"
    assert re.search(r"\n  compiled graph +bfloat16 +2 ", done.stderr)
    assert "<eval_with_key>" not in done.stderr
    assert re.search(r"\n  cumsum +1  the back end has no rule for it\n", done.stderr)
