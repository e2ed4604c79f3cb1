"""What a call costs beyond its kernel, and what enable() costs programs that it does not speed up."""

import functools
import os
import subprocess
import sys
import tempfile
import threading

import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._backends.cpu.gemm import Form, product
from halfwise._internals import dispatch

from .. import workloads as w
from ..case import DTYPES, OURS, STOCK, Case, Table
from ..processes import InChild, enabled

READ = "plain read"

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
    half = torch.randn(8, 8).half()
    leaf, bias = half.clone().requires_grad_(), half[0].clone().requires_grad_()

    def under_autocast():
        with torch.autocast("cpu", torch.float16):
            hw.linear(half, leaf, bias)

    for name, run in {
        "the kernel and its output alone": lambda: product(Form.MM, half, half),
        "fp16 addmm, enabled": enabled(lambda: torch.addmm(half, half, half)),
        "hw.matmul": lambda: hw.matmul(half, half),
        "hw.matmul, recording a gradient": lambda: hw.matmul(half, leaf),
        "hw.linear, recording a gradient": lambda: hw.linear(half, leaf, bias),
        "the same, entering autocast too": under_autocast,
    }.items():
        yield Case(name, {OURS: run})


def _only_redispatch():
    """The least that any Python kernel on an operator can cost."""
    op = torch.ops.aten.addmm.default
    redispatch, onward = dispatch.redispatcher(op), dispatch.AFTER_BACKEND_SELECT

    def kernel(keys, *arguments, **keywords):
        return redispatch(keys & onward, *arguments, **keywords)

    dispatch.register_kernel(dispatch.lasting_library("aten"), op, kernel, "BackendSelect", with_keyset=True)


def float32_call():
    run = functools.partial(torch.addmm, *torch.randn(3, 8, 8))
    contenders = {OURS: enabled(run), "a kernel that only redispatches": InChild(run, _only_redispatch)}
    yield Case("addmm of 8×8 matrices", contenders | {"never enabled": run}, seconds=2)


def threads():
    a = torch.randn(256, 256)

    def work():
        torch.set_num_threads(1)
        for _ in range(100):
            a @ a

    def run():
        workers = [threading.Thread(target=work) for _ in range(2)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()

    contenders = {OURS: enabled(run), "never enabled": run}
    yield Case("2 threads, 100 fp32 products of 256³ each", contenders, seconds=2)


def products_of_a_token():
    for name, dtype in DTYPES.items():
        model, _ = w.causal_model(dtype)
        weights = [layer.weight.detach() for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
        pairs = [(torch.randn(1, 1, weight.shape[1]).to(dtype), weight) for weight in weights]
        same_bytes = torch.ones(sum(weight.nbytes for weight in weights) // 4)

        def run(pairs=pairs):
            for x, weight in pairs:
                F.linear(x, weight)

        contenders = {OURS: enabled(run), READ: same_bytes.sum, STOCK: run}
        yield Case(f"{len(pairs)} products, {name}", contenders, seconds=3)


def generation():
    for name, dtype in DTYPES.items():
        run = w.generation(dtype, w.SMOL, length=1).run
        yield Case(f"32 tokens, {name}", {OURS: enabled(run), STOCK: run}, seconds=15)


def first_calls():
    def process(cache):
        environment = {**os.environ, "HALFWISE_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment))

    with tempfile.TemporaryDirectory() as cache:
        for name in ("empty cache", "warm cache"):
            yield Case(name, {}, measured={OURS: process(cache)})


def tables():
    yield Table("A whole call on 8×8 matrices", tiny_calls())
    yield Table("A float32 call under enable()", float32_call())
    yield Table(
        "The products of one SmolLM2-135M token, called from Python", products_of_a_token(), {READ: 0.75}
    )
    yield Table("SmolLM2-135M, generating from a one-token prompt", generation(), {STOCK: 1.05})
    yield Table("Threaded float32 under enable()", threads())
    yield Table("Importing halfwise, enable() and a first product, after importing torch", first_calls())
