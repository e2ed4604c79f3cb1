"""What becomes one step, what is not copied, and what is compiled only once."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.audit import peak_allocated
from halfwise._backends.cpu.fused.loops import fused
from halfwise._backends.cpu.jit import Kernel, Launch, compiler
from halfwise._compiler import memory
from tests.compiler.harness import assert_exact, compiled, doubled, error, integers

# Each takes a matrix, a square weight and a vector, and has this many steps.
PATTERNS = {
    "rms norm": (lambda x, w, v: F.rms_norm(x + x, [64], v), 1),
    "layer norm": (lambda x, w, v: F.layer_norm(x + v, [64], v, v), 1),
    "softmax": (lambda x, w, v: (x / 8 + v).masked_fill(v > 1, -1e4).softmax(-1), 1),
    "softmax by columns": (lambda x, w, v: x.log_softmax(0), 1),
    "gate": (lambda x, w, v: F.gelu(x[:, :32], approximate="tanh") * x[:, 32:], 1),
    "rotation": (lambda x, w, v: x * v + torch.cat([-x[:, 32:], x[:, :32]], -1) * v, 2),
    "views between": (lambda x, w, v: ((x * v).view(5, 4, 16).transpose(0, 1)[1:] + 1).exp(), 1),
    "residual": (lambda x, w, v: x[None] + F.linear(x[None], w), 1),
    "activation": (lambda x, w, v: F.gelu(F.linear(x[None], w, v)), 1),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_fuses_and_rounds_once(name, dtype, graphs):
    function, steps = PATTERNS[name]
    inputs = [torch.randn(shape).to(dtype) for shape in ((5, 64), (64, 64), (64,))]
    assert error(compiled(function)(*inputs), function(*doubled(inputs))) < torch.finfo(dtype).eps / 2
    assert (graphs.steps, graphs.runs, graphs.left) == ([steps], [1], {})


def layers(x, weight):
    for _ in range(12):
        x = F.rms_norm(F.linear(x, weight) + x, [64])
    return x


def test_a_run_is_one_native_call_on_a_few_reused_buffers(monkeypatch):
    function, calls, sizes = compiled(layers), [], []
    inputs = integers(4096, 64), integers(64, 64)
    first, run, borrow = function(*inputs), Launch.run, memory.borrow
    monkeypatch.setattr(Launch, "run", lambda *arguments: calls.append(run(*arguments)))
    monkeypatch.setattr(memory, "borrow", lambda size: sizes.append((size, kept := borrow(size))) or kept)
    second, third = function(*inputs), function(-inputs[0], inputs[1])
    assert len(calls) == 2
    assert sizes[0][1] is sizes[1][1]
    assert sizes[0][0] < 2 * first.nbytes + (torch.get_num_threads() << 19)
    assert torch.equal(first, second), "a later call wrote over an output"
    assert torch.equal(first, -third)


def test_backward_frees_saved_tensors_as_it_goes():
    def function(x, weights):
        for weight in weights:
            x = (x @ weight).relu()
        return x

    weights = [(torch.randn(2048, 2048) / 64).bfloat16().requires_grad_() for _ in range(8)]
    x = torch.randn(2048, 2048).bfloat16()
    _, peak = peak_allocated(lambda: compiled(function)(x, weights).sum().backward())
    # Held together, the saved activations and the gradients would take 16 of these, and temporaries 3 more.
    assert peak < 16 * x.nbytes


def test_equal_kernels_are_compiled_once_and_found_on_disk(monkeypatch, tmp_path):
    def function(x):
        for scale in range(2, 9):
            x = (x * scale - x.amin(1, keepdim=True)).cumsum(1).sin()
        return x

    monkeypatch.setenv("HALFWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fused, "_compiled", {})
    wanted = compiled(function)(x := torch.randn(6, 7))
    assert len(list(tmp_path.glob("fused*"))) == 3  # the first, the last and those between
    torch.compiler.reset()
    monkeypatch.setattr(fused, "_compiled", {})
    monkeypatch.setattr(compiler, "compile_module", None)
    assert torch.equal(compiled(function)(x), wanted)


def test_new_sizes_compile_nothing(monkeypatch, graphs):
    def step(x, weight, cache):
        query = F.linear(F.rms_norm(x, [64]), weight).view(len(x), -1, 2, 32).transpose(1, 2)
        cache = torch.cat([cache, query], 2)
        return F.scaled_dot_product_attention(query, cache, cache), (query @ cache.mT).softmax(-1) @ cache

    def check(batch, length, past):
        inputs = [
            torch.randn(shape).half() / 4 for shape in ((batch, length, 64), (64, 64), (batch, 2, past, 32))
        ]
        for x, dims in ((inputs[0], (0, 1)), (inputs[2], (0, 2))):
            torch._dynamo.mark_dynamic(x, dims)
        assert error(function(*inputs), step(*doubled(inputs))) < 2 * torch.finfo(torch.float16).eps

    function = compiled(step)
    check(3, 5, 7)
    monkeypatch.setattr(Kernel, "_load", None)
    for sizes in [(2, 2, 2), (2, 3, 300), (7, 9, 33), (4, 40, 3), (2, 8, 64), (3, 7, 1000)]:
        check(*sizes)
    assert graphs.runs == [1]


def by_index(cache, new, position):
    return cache.index_copy_(2, position, new * 2)[0].sum(0)


def by_assignment(cache, new, position):
    cache[:, :, position] = new
    return cache + 1


def by_slices(cache, new, position):
    cache[1, :, 5:6] = new[0] + cache[0, :, :1]
    cache[0, :, position] = new[1]
    return cache.amax(0)


@pytest.mark.parametrize("update", [by_index, by_assignment, by_slices])
def test_a_cache_is_updated_where_it_lies(update, monkeypatch):
    sizes, borrow = [], memory.borrow
    monkeypatch.setattr(memory, "borrow", lambda size: sizes.append(size) or borrow(size))
    cache = integers(2, 3, 4096, 8)
    assert_exact(update, cache, integers(2, 3, 1, 8), torch.tensor([77]))
    assert max(sizes) < cache.nbytes / 20


def test_repeated_heads_are_not_copied(graphs):
    def attend(query, cache):
        repeated = cache[:, :, None].expand(1, 2, 3, 50, 16).reshape(1, 6, 50, 16)
        return F.scaled_dot_product_attention(query, repeated, repeated)

    inputs = torch.randn(1, 6, 1, 16).half(), torch.randn(1, 2, 50, 16).half()
    assert error(compiled(attend)(*inputs), attend(*doubled(inputs))) < torch.finfo(torch.float16).eps
    assert graphs.steps == [1]
