import pytest
import torch

from tests.compiler.harness import assert_exact, guard_buffers, guarded
from tests.compiler.random_graphs import draw_program
from tests.scale.full import IS_FULL_SCALE


@pytest.mark.parametrize("seed", range(400 if IS_FULL_SCALE else 24))
def test_a_random_graph_is_exact(seed, monkeypatch, graphs):
    source, function, examples = draw_program(
        seed, (torch.bfloat16, torch.float16, torch.float32)[seed % 5 % 3]
    )
    print(source)
    side, is_symbolic = (None, "start", "end")[seed % 3], seed % 4 == 0
    if side:  # otherwise the temporaries share the workspace, as they do for users
        guard_buffers(monkeypatch, side)
    for inputs in examples if is_symbolic else examples[:1]:
        assert_exact(function, *(guarded(x, side or "end") for x in inputs), dynamic=is_symbolic)
    assert any(graphs.runs)
