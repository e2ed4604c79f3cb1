"""The lookup kernels, on every instruction set."""

import pytest
import torch

import halfwise as hw
from halfwise._backends.cpu import lookup
from halfwise._backends.reference import lookup as reference
from halfwise.special._functions import DEFINITIONS
from tests.guarded import guarded
from tests.special.lookups import check, check_ties, random_slopes
from tests.tensors import every_value, random_bits


@pytest.mark.parametrize("side", ["start", "end"])
def test_every_remainder_stays_in_bounds(isa, dtype, side, monkeypatch):
    table, slopes = guarded(random_bits(1 << 16, dtype), side), guarded(random_slopes(), side)
    allocate = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda x: guarded(allocate(x), side))
    for count in (*range(1, 35), lookup.TASK_ELEMENTS + 1):
        x = random_bits(count, dtype)
        x.view(torch.int16)[::5] = -1 if side == "end" else 0  # the entry beside the guard
        check(lookup, guarded(x, side), guarded(random_bits(count, dtype), side), table, slopes)


def test_every_pattern_on_several_threads(isa, dtype, set_threads):
    set_threads(3)
    x = every_value(dtype).repeat(3)[:-7]
    check(lookup, x, random_bits(len(x), dtype), random_bits(1 << 16, dtype), random_slopes())


@pytest.mark.parametrize("backend", [lookup, reference], ids=["cpu", "reference"])
def test_products_beside_a_tie_are_rounded_once(backend, isa, dtype):
    check_ties(backend, dtype)


def test_the_reference_back_end_agrees(dtype):
    x, grad = every_value(dtype).view(256, 256).mT, random_bits(1 << 16, dtype).view(256, 256)
    table, slopes = random_bits(1 << 16, dtype), random_slopes()
    check(reference, x, grad, table, slopes)


def test_tables_follow_the_device(dtype):
    for order, kind in enumerate((dtype, torch.float64)):
        for device in map(torch.device, ("cpu", "meta")):
            table = DEFINITIONS["i0"].table(order, dtype, device)
            assert (table.shape, table.dtype, table.device) == ((65536,), kind, device)


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float32])
def test_a_freed_storage_is_an_error(kind):
    whole, freed = torch.ones(100, dtype=kind), torch.ones(100, dtype=kind)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or resized"):
        hw.special.i0(freed)
    with pytest.raises(RuntimeError, match="freed or resized"):
        torch.ops.halfwise.tabulate_backward(freed, whole, "i0", 1)


def test_the_operators_check_their_arguments():
    x = torch.ones(4, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"gradient has shape \[2\] on cpu, but the input has shape \[4\]"):
        torch.ops.halfwise.tabulate_backward(x[:2], x, "i0", 1)
    with pytest.raises(ValueError, match=r"strides \[0\] are not those of a dense tensor of shape \[4\]"):
        torch.ops.halfwise.tabulate_backward(x, x, "i0", 1, [0])
    with pytest.raises(ValueError, match="at least 1, but it is 0"):
        torch.ops.halfwise.tabulate_backward(x, x, "i0", 0)
    with pytest.raises(NotImplementedError, match=r"it is torch\.int16"):
        torch.ops.halfwise.tabulate(x.short(), "i0")
    with pytest.raises(LookupError, match="no tabulated function 'i9'"):
        torch.ops.halfwise.tabulate(x, "i9")
