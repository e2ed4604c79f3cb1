"""What follows from an override's declaration."""

from pathlib import Path

import pytest
import torch

from halfwise._accelerate import table
from halfwise._accelerate.override import Override, forms


def test_the_manual_lists_every_override():
    rows = []
    for who, overrides in table.OVERRIDES.items():
        names = dict.fromkeys(override.name.partition(".")[0] for override in overrides)
        rows.append(f"| {', '.join(f'`{name}`' for name in names)} | {who} |")
    wanted = "\n".join(["| ATen operator | served by |", "|---|---|", *rows, ""])
    manual = (Path(__file__).parents[2] / "docs" / "acceleration.md").read_text()
    assert wanted in manual, f"put this table in docs/acceleration.md:\n{wanted}"


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("addmm", ["addmm.out", "addmm_"]),
        ("pow.Tensor_Scalar", ["pow.Tensor_Scalar_out", "pow_.Scalar"]),
        ("nll_loss_forward", ["nll_loss_forward.output"]),
        ("embedding_dense_backward", []),  # its `out` form calls it
    ],
)
def test_the_other_forms_are_found(name, others):
    found = [form.op.name() for form in forms(Override(name, table.HALF, print))]
    assert found == [f"aten::{each}" for each in (name, *others)]


def test_one_function_serves_every_form():
    functional, into, in_place = (form.function for form in forms(Override("cos", table.HALF, torch.neg)))
    x = torch.arange(6.0).view(2, 3).t()
    empty, sized, changed = torch.empty(0), torch.empty(3, 2), x.clone()
    results = functional(x), into(x, out=empty), into(x, out=sized), in_place(changed)
    assert all(torch.equal(result, -x) for result in results)
    assert list(map(id, results[1:])) == [id(empty), id(sized), id(changed)]
    assert empty.stride() == x.stride()
    assert into(x, out=torch.empty(5)) is into(x, out=sized.double()) is into(x, out=x.t().view(3, 2)) is None
