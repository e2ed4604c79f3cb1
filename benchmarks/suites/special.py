"""Special functions and `tabulate`, on four million elements, and on 134 million on a GPU."""

import functools

import torch
import torch.nn.functional as F

import halfwise as hw
from halfwise._backends.tabulated import Definition
from halfwise.special._functions import DEFINITIONS

from ..case import COPY, DTYPES, GPU_BANDWIDTH_TARGET, OURS, STOCK, Case, Table, backward_of
from ..processes import enabled

ELEMENTS = 1 << 22
# 256 MiB each way: more than a GPU's caches hold, and long enough to hide the host's part of a call.
GPU_ELEMENTS = 1 << 27


def inputs(dtype, count=ELEMENTS, device="cpu"):
    """Ordinary values touch a few thousand entries of a table. Random bits touch all of them."""
    yield "normal", (torch.randn(count, device=device) * 3).to(dtype)
    patterns = torch.randint(-(2**15), 2**15, (count,), dtype=torch.int16, device=device)
    yield "all bit patterns", patterns.view(dtype)


def against_stock(dtype):
    for spread, x in inputs(dtype):
        for name in ("i0", "i0e"):
            ours, stock = (
                functools.partial(getattr(module, name), x) for module in (hw.special, torch.special)
            )
            yield Case(f"{name}, {spread}", {OURS: ours, STOCK: stock, COPY: x.clone})
            yield Case(
                f"{name} under enable(), {spread}", {OURS: enabled(stock), STOCK: stock, COPY: x.clone}
            )


def against_copy(dtype):
    for spread, x in inputs(dtype):
        for name in DEFINITIONS:
            ours = functools.partial(getattr(hw.special, name), x)
            yield Case(f"{name}, {spread}", {OURS: ours, COPY: x.clone}, seconds=0.1)


def backward(dtype, *placement):
    for spread, x in inputs(dtype, *placement):
        ours, stock = (backward_of(function, x.clone()) for function in (hw.special.i0, torch.i0))
        yield Case(f"i0, {spread}", {OURS: ours, STOCK: stock, COPY: x.clone})


def mish(x):
    return x * torch.tanh(F.softplus(x))


def chain(dtype):
    tabulated = hw.tabulate(mish)
    for spread, x in inputs(dtype):
        ours, stock = (functools.partial(function, x) for function in (tabulated, mish))
        yield Case(f"x * tanh(softplus(x)), {spread}", {OURS: ours, STOCK: stock, COPY: x.clone})


def building(dtype):
    def build(formulas, order):
        return Definition("benchmark", *formulas).table(order, dtype, torch.device("cpu"))

    for name, definition in DEFINITIONS.items():
        for order, kind in enumerate(("values", "derivative")):
            yield Case(
                f"{name}, {kind}", {OURS: functools.partial(build, definition.formulas, order)}, seconds=0.05
            )


def tables():
    for name, dtype in DTYPES.items():
        yield Table(f"i0 and i0e, {name}", against_stock(dtype), {STOCK: 50, COPY: 1 / 6})
        yield Table(f"Every function, {name}", against_copy(dtype), {COPY: 1 / 6})
        yield Table(f"Backward, {name}", backward(dtype), {STOCK: 15})
        yield Table(f"A tabulated chain, {name}", chain(dtype), {COPY: 1 / 6})
        yield Table(f"Building one table (the target is 0.2 s), {name}", building(dtype))


def forward_on_gpu(dtype, device):
    for spread, x in inputs(dtype, GPU_ELEMENTS, device):
        ours, stock = (functools.partial(function, x) for function in (hw.special.i0, torch.i0))
        yield Case(f"i0, {spread}", {OURS: ours, STOCK: stock, COPY: x.clone})


def gpu_tables(device):
    for name, dtype in DTYPES.items():
        yield Table(f"i0, {name}", forward_on_gpu(dtype, device), {STOCK: 1.0, COPY: GPU_BANDWIDTH_TARGET})
        # Backward moves three tensors to the copy's two.
        targets = {COPY: GPU_BANDWIDTH_TARGET * 2 / 3}
        yield Table(f"Backward, {name}", backward(dtype, GPU_ELEMENTS, device), targets)
