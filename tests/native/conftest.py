import pytest

from halfwise._backends.cpu import mlp_inference, native
from halfwise._backends.cpu.attention import route as attention
from halfwise._backends.cpu.convolution import launch
from halfwise._backends.cpu.gemm import plan_product
from halfwise._internals import convolution
from tests.native.cpus import CPUS


def _forget_routes():
    for cached in (native._tuned_work, plan_product, mlp_inference._plan):
        cached.cache_clear()
    launch._plans.clear()
    attention._plans.clear()


@pytest.fixture
def pose_as(monkeypatch):
    """Route as the named CPU would. What is then left to PyTorch runs on whichever kernel it has here."""
    choice = convolution.choice
    for variable in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"):
        monkeypatch.delenv(variable, raising=False)

    def pose(name):
        cpu = CPUS[name]
        monkeypatch.setattr(native, "is_arm", lambda: cpu.is_arm)
        monkeypatch.setattr(native, "cpu_features", lambda: frozenset(cpu.features))
        monkeypatch.setattr(native, "supports", cpu.accepted.__contains__)
        monkeypatch.setattr(
            convolution,
            "choice",
            lambda x, *rest: choice(x, *rest)._replace(on_onednn=x.dtype in cpu.accepted),
        )
        _forget_routes()

    yield pose
    _forget_routes()
