import re
import socket
from pathlib import Path

from tests.fresh import run


def test_without_the_hub_the_demo_says_so_and_runs_a_built_in_model(tmp_path):
    with socket.socket() as refusing:  # bound and not listening
        refusing.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        shown = run(
            Path(__file__).parents[1] / "examples" / "demo.py", HF_ENDPOINT=hub, HF_HOME=tmp_path
        ).stdout
    assert "built-in model" in shown
    for quantity in ("logit", "gradient"):
        (row,) = re.findall(rf"{quantity} error.*", shown)
        fp32, stock, eager, compiled = map(float, re.findall(r"([\d.]+)%", row))
        assert fp32 == 0 < min(eager, compiled) <= max(eager, compiled) <= 1.1 * stock
