"""The DLRM example under torchrun, each run with another way to combine it with `halfwise run`."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

import halfwise as hw
from examples import dlrm
from tests.fresh import run

STEPS, SIZE = 40, 256
TORCHRUN = ["-m", "torch.distributed.run"]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TWO_ON_LOOPBACK = ["--nproc-per-node=2", *LOOPBACK]
SCRIPTS = Path(sys.executable).parent

RANK_AND_MLP_CALLS = r"report, rank (\d).*?served by halfwise.*?halfwise::mlp +bfloat16 +(\d+)"

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")


def launch(*command):
    path = f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"
    return run(*command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1, PATH=path)


def logits_under_autocast(model, dense, ids):
    with torch.autocast("cpu", torch.bfloat16):
        return model(dense, ids)


def logits_from_cast_parameters(model, dense, ids):
    parameters = {name: value.bfloat16() for name, value in model.named_parameters()}
    return torch.func.functional_call(model, parameters, (dense.bfloat16(), ids))


def losses_in_one_process(logits, pieces):
    model, losses = dlrm.small_model(), []
    optimizer = dlrm.optimizer_for(model)
    for step in range(STEPS):
        dense, ids, clicks = dlrm.batch(step, SIZE, **dlrm.SMALL_DATA)
        optimizer.zero_grad()
        total = 0
        for part in zip(dense.chunk(pieces), ids.chunk(pieces, dim=1), clicks.chunk(pieces), strict=True):
            loss = dlrm.loss_of(logits(model, *part[:2]), part[2]) / pieces
            loss.backward()
            total += loss.detach()
        optimizer.step()
        losses.append(total.item())
    return losses


@on_linux
@pytest.mark.parametrize(
    ("engine", "logits", "command"),
    [
        ("ddp", logits_under_autocast, [*TORCHRUN, *TWO_ON_LOOPBACK, "-m", "halfwise", "run", "--report"]),
        (
            "fsdp",
            logits_from_cast_parameters,
            ["-m", "halfwise", "run", "--report", "torchrun", *TWO_ON_LOOPBACK],
        ),
    ],
    ids=["ddp, torchrun -m halfwise run", "fsdp, halfwise run torchrun"],
)
def test_two_processes_train_as_one_does(engine, logits, command, set_threads):
    set_threads(1)
    with hw.enable():
        in_halves, whole = losses_in_one_process(logits, 2), losses_in_one_process(logits, 1)
    finished = launch(*command, dlrm.__file__, f"--engine={engine}", f"--steps={STEPS}", f"--batch={SIZE}")
    # Some versions of Gloo print lines of their own.
    losses = [float(loss) for loss in re.findall(r"step +\d+  loss (\S+)", finished.stdout)]

    # One process that adds up the same two half batches does the same arithmetic, since a sum of two has no
    # order and halving is exact. Only the printing, to 8 decimals, is left.
    assert losses == pytest.approx(in_halves, rel=0, abs=1e-8)
    # On the whole batch, each gradient is rounded to bfloat16 once and not once for each half. That must not
    # move a loss by more than rounding the loss itself to bfloat16 could.
    assert losses == pytest.approx(whole, rel=2**-8)
    assert losses[0] > 0.68  # ln 2, a coin's loss
    assert max(losses[-5:]) < 0.6
    reports = re.findall(RANK_AND_MLP_CALLS, finished.stderr, re.DOTALL)
    assert sorted(reports) == [(rank, str(2 * STEPS)) for rank in "01"]


@on_linux
def test_torchrun_starts_the_installed_command(tmp_path):
    (tmp_path / "train.py").write_text("import halfwise, sys; print(halfwise.is_enabled(), sys.argv[1:])")
    finished = launch(*TORCHRUN, *LOOPBACK, "--no-python", "halfwise", "run", tmp_path / "train.py", "-x")
    assert finished.stdout == "True ['-x']\n"
    assert "halfwise report" not in finished.stderr


LIST_THREADS_AFTER_MAIN = """
import pathlib, runpy, sys
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
print("threads:", *(path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


@on_linux
def test_no_thread_of_gloo_is_left_to_abort_the_exit(tmp_path):
    (tmp_path / "threads.py").write_text(LIST_THREADS_AFTER_MAIN)
    finished = launch(
        *TORCHRUN, *LOOPBACK, tmp_path / "threads.py", dlrm.__file__, "--engine=ddp", "--steps=1"
    )
    assert "gloo" not in finished.stdout.split("threads:")[1]


def test_alone():
    with hw.enable():
        assert list(dlrm.train(steps=STEPS, size=SIZE)) == losses_in_one_process(logits_under_autocast, 1)


def test_the_default_sizes_are_those_of_dlrm():
    model = dlrm.DLRM(rows=10)
    assert model.bottom.mlp_sizes == [13, 512, 256, 128]
    assert model.top.mlp_sizes == [479, 1024, 1024, 512, 256, 1]
    dense, ids, clicks = dlrm.batch(size=4, rows=10)
    assert model(dense, ids).shape == clicks.shape == (4,)
