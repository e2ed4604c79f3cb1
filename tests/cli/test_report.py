import runpy
import signal
from pathlib import Path

import pytest
import torch

import halfwise as hw
from halfwise._accelerate.ledger import Entry
from halfwise._accelerate.reasons import Reason
from halfwise._cli import next_steps
from halfwise._cli.report import render
from tests.fresh import run

COUNTED = """
import signal, threading, time, torch, halfwise as hw
from halfwise._accelerate import hooks, ledger, table
from halfwise._accelerate.override import Override
from torch.utils.flop_counter import FlopCounterMode
skipped = []  # seconds that the ledger's clock has jumped
ledger.perf_counter = lambda: time.perf_counter() + sum(skipped)

torch.backends.mkldnn.enabled = False
a = torch.randn(8, 8).bfloat16().requires_grad_()
x, narrow = a.detach(), torch.randn(8, 8).half()

(a @ a).softmax(0).backward(x)
x.addmm(x, x, alpha=0)
x.float().mm(x.float()).erf()
with hw.disable():
    x[None].bmm(x[None])
with torch.inference_mode():
    torch.nn.functional.linear(narrow, narrow), narrow + 1
hw.linear(x, x), torch.special.i1(a), torch.special.zeta(x, x)
wide = torch.ones(8, 8)
with torch.autocast("cpu", torch.float16):
    wide[None].bmm(wide[None]), hw.matmul(wide, wide)
torch.vmap(torch.atan)(narrow)
with FlopCounterMode(display=False):
    narrow.atan(), hw.matmul(narrow, narrow)
threads = [threading.Thread(target=lambda: [x.cumsum(0) for _ in range(500)]) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]

# What an override calls is part of it.
aten = torch.ops.aten
table.OVERRIDES["added"] = [
    Override("tan", table.HALF, lambda x: x.sin() / x.cos().mm(x)),
    Override("sinh", table.HALF, above_autograd=lambda x: x.exp()),
    Override("trunc", table.HALF, lambda x: skipped.append(3600) or x.sum()),
    Override("tril", table.HALF, lambda x: None),
]
table.served.cache_clear()
table.install(wrap=ledger._timed)
x.tan(), x.sinh(), x.tril()
# This stands for a kernel of PyTorch's that makes a served call.
hooks.set_handler(aten.triu.default, hooks.BELOW_AUTOGRAD, [x.dtype], hooks.Handler(torch.trunc))
x.triu()

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.raise_signal(signal.SIGINT)
"""


def rows(report):
    """{(heading, operator, dtype): (calls, milliseconds)}, in the order printed."""
    found, heading = {}, None
    for line in report[report.index("\nleft to PyTorch") + 1 :].partition("\n\n")[0].splitlines():
        if line.startswith(" "):
            operator, dtype, calls, time, _ = line.replace(",", "").strip().rsplit(maxsplit=4)
            found[heading, operator, dtype] = int(calls), float(time)
        else:
            heading = line.split()[0]
    return found


def test_every_call_is_booked_once_and_ctrl_c_loses_none(tmp_path):
    (tmp_path / "program.py").write_text(COUNTED)
    finished = run("-m", "halfwise", "run", "--report", tmp_path / "program.py", expect=-signal.SIGINT)
    found = rows(finished.stderr)
    left = {"_to_copy": 3, "_softmax": 1, "addmm": 1, "bmm": 1, "cumsum": 2000}
    left |= {"add_": 1, "tril": 1, "triu": 1}
    served = {
        "mm": 3,
        "_softmax_backward_data": 1,
        "halfwise::linear": 1,
        "special_i1": 1,
        "special_zeta": 1,
        "tan": 1,
        "sinh": 1,
        "trunc": 1,
    }
    assert {key: calls for key, (calls, _) in found.items()} == {
        **{("left", name, "bfloat16"): calls for name, calls in left.items()},
        **{("served", name, "bfloat16"): calls for name, calls in served.items()},
        ("left", "_to_copy", "float16"): 5,
        ("left", "atan", "float16"): 2,
        ("served", "bmm", "float16"): 1,
        ("served", "halfwise::matmul", "float16"): 2,
        ("left", "add", "float16"): 1,
        ("served", "mm", "float16"): 1,
    }
    assert found["left", "triu", "bfloat16"][1] < 3_600_000 <= found["served", "trunc", "bfloat16"][1]
    for heading in ("left", "served"):
        times = [time for key, (_, time) in found.items() if key[0] == heading]
        assert times == sorted(times, reverse=True)


def test_an_optimizers_step_is_served(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, halfwise as hw\n"
        "weight = torch.ones(9, dtype=torch.bfloat16)\n"
        "weight.grad = weight.clone()\n"
        "torch.optim.SGD([weight]).step(), hw.optim.SGD([weight]).step()\n"
    )
    found = rows(run("-m", "halfwise", "run", "--report", tmp_path / "train.py").stderr)
    assert found["served", "optimizer step", "bfloat16"][0] == 2


def test_the_program_runs_as_it_does_without_a_report(capsys):
    program = str(Path(__file__).with_name("watched_program.py"))
    with hw.enable(), pytest.raises(IndexError):
        runpy.run_path(program)
    watched = run(
        "-m", "halfwise", "run", "--report", program, expect=1, OMP_NUM_THREADS=torch.get_num_threads()
    )
    assert watched.stdout == capsys.readouterr().out
    assert watched.stdout.count("compiled") == 1
    assert watched.stderr.index("IndexError") < watched.stderr.index("halfwise report")
    assert ("served", "_native_multi_head_attention", "bfloat16") in rows(watched.stderr)
    assert rows(watched.stderr)["left", "threshold_backward", "bfloat16"][0] == 2


SLOW = """
import torch, halfwise as hw
torch.backends.mkldnn.enabled = False
image, big = torch.randn(1, 4, 8, 8).half(), torch.randn(300, 300).half()
torch.conv2d(image, image[:, :, :3, :3])
image.to(torch.float8_e4m3fn).float()
with hw.disable():
    big @ big.T.contiguous()
"""


def test_the_slowest_rows_are_explained(tmp_path):
    (program := tmp_path / "program.py").write_text(SLOW)
    report = run("-m", "halfwise", "run", "--report", program).stderr
    assert [key for key in rows(report) if "conv" in key[1]] == [("served", "_convolution", "float16")]
    assert ("left", "_to_copy", "float8_e4m3fn") in rows(report)
    details = report.partition("\n  mm, float16")[2].splitlines()[1:5]
    assert [line.strip() for line in details] == [
        f"at {program}:8",
        "big @ big.T.contiguous()",
        "shapes: (300, 300) (300, 300) in 100% of the calls",
        "left to PyTorch, since halfwise was switched off",
    ]


def test_suggestions_follow_from_the_figures():
    def suggested(*entries):
        return next_steps.render(entries).partition("what to try")[2]

    tiny = Entry(False, "add", torch.float16, 10**5, 0.5, 10**5, 0.5)
    large = Entry(True, "mm", torch.float16, 10, 1.0)
    casts = Entry(False, "_to_copy", torch.float16, 10**4, 1.0)
    off = Entry(False, "mm", torch.float16, 10, 1.0, lines={"a.py:3": 1.0}, reasons={Reason.OFF: 1.0})
    rare = Entry(False, "sort", torch.float16, 10, 1.0, reasons={Reason.NO_KERNEL: 1.0})
    assert 'backend="halfwise"' in suggested(tiny, large)
    assert "Nothing stands out" in suggested(large)
    assert "Casts take 50%" in suggested(large, casts)
    assert "a.py:3" in suggested(large, off)
    assert "sort takes 50%" in suggested(large, rare)
    assert [line[:4] for line in suggested(tiny, casts, off, rare).splitlines() if line[2:3].isdigit()] == [
        "  1.", "  2.", "  3.",
    ]  # fmt: skip


def test_the_table():
    entries = [Entry(False, "add", torch.float16, 1200, 3.0), Entry(True, "mm", torch.bfloat16, 2, 1.0)]
    assert render("title", entries).splitlines() == [
        "title: half-precision calls on the CPU",
        "                      dtype          calls     time (ms)   share",
        "left to PyTorch                      1,200      3,000.00   75.0%",
        "  add                 float16        1,200      3,000.00   75.0%",
        "served by halfwise                       2      1,000.00   25.0%",
        "  mm                  bfloat16           2      1,000.00   25.0%",
    ]
    assert render("title", []) == "title: this process made no half-precision calls on the CPU\n"
