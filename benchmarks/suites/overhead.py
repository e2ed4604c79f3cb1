"""What a call costs beyond its kernel, and what enable() costs programs that it does not speed up."""

import os
import subprocess
import sys
import tempfile
import threading

import torch

import halfwise as hw
from halfwise._backends.cpu.gemm import Form, product

from ..case import OURS, Case, Table, enabled

_FIRST_CALL = """
import time, torch
a = torch.ones(64, 64, dtype=torch.float16)
start = time.perf_counter()
import halfwise as hw
torch.backends.mkldnn.enabled = False
with hw.enable():
    a @ a
print(time.perf_counter() - start)
"""


def tiny_calls():
    wide = torch.randn(8, 8)
    half = wide.half()
    leaf, bias = half.clone().requires_grad_(), half[0].clone().requires_grad_()

    def under_autocast():
        with torch.autocast("cpu", torch.float16):
            hw.linear(half, leaf, bias)

    yield Case("fp32 addmm, never enabled", {OURS: lambda: torch.addmm(wide, wide, wide)})
    for name, run in {
        "the kernel and its output alone": lambda: product(Form.MM, half, half),
        "fp16 addmm, enabled": enabled(lambda: torch.addmm(half, half, half)),
        "fp32 addmm, enabled": enabled(lambda: torch.addmm(wide, wide, wide)),
        "hw.matmul": lambda: hw.matmul(half, half),
        "hw.matmul, recording a gradient": lambda: hw.matmul(half, leaf),
        "hw.linear, recording a gradient": lambda: hw.linear(half, leaf, bias),
        "the same, entering autocast too": under_autocast,
    }.items():
        yield Case(name, {OURS: run})


def threaded_fp32(set_up):
    """Two Python threads of single-threaded products. Timed in a child, since overrides are for life."""
    program = f"from benchmarks.suites.overhead import *\n{set_up}\nserve_fp32()"
    child = subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run():
        child.stdin.write(b"\n")
        child.stdin.flush()
        child.stdout.readline()

    return run


def serve_fp32():
    a = torch.randn(256, 256)

    def work():
        torch.set_num_threads(1)
        for _ in range(100):
            a @ a

    for _ in sys.stdin:
        workers = [threading.Thread(target=work) for _ in range(2)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        print(flush=True)


def threads():
    contenders = {OURS: threaded_fp32("hw.enable()"), "never enabled": threaded_fp32("")}
    yield Case("2 threads, 100 fp32 products of 256³ each", contenders, seconds=2)


def first_calls():
    def process(cache):
        environment = {**os.environ, "HALFWISE_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment))

    with tempfile.TemporaryDirectory() as cache:
        for name in ("empty cache", "warm cache"):
            yield Case(name, {}, measured={OURS: process(cache)})


def tables():
    yield Table("A whole call on 8×8 matrices", tiny_calls())
    yield Table("Threaded float32 under enable()", threads())
    yield Table("Importing halfwise, enable() and a first product, after importing torch", first_calls())
