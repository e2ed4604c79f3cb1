import pytest


@pytest.fixture(autouse=True)
def _triton_afresh(monkeypatch, tmp_path_factory):
    """Compile afresh, leave the user's cache alone, and ignore the user's switch."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.delenv("HALFWISE_TRITON", raising=False)
