"""What follows from an override's declaration."""

from pathlib import Path

import pytest
import torch

from halfwise._accelerate import table
from halfwise._accelerate.override import Override, forms
from halfwise._internals import operators
from tests.accelerate.differential import assert_pytorchs_error
from tests.fresh import run_python

# Not every supported PyTorch has these.
IN_SOME_VERSIONS = {"_upsample_lanczos2d_aa", "_upsample_lanczos2d_aa_backward", "cholesky", "linalg_polar"}
IN_SOME_VERSIONS |= {"linalg_matrix_sqrth", "_upsample_inter_area2d"}


def listed_operators():
    rows = []
    for who, overrides in table.OVERRIDES.items():
        names = dict.fromkeys(override.name.partition(".")[0] for override in overrides)
        rows.append(f"| {', '.join(f'`{name}`' for name in names)} | {who} |")
    return "\n".join(["| ATen operator | served by |", "|---|---|", *rows, ""])


def listed_functions():
    names = {}
    for owner, listed, _ in table.FUNCTIONS:
        names.setdefault(owner.__name__, []).extend(f"`{name}`" for name in listed.split())
    return "".join(f"- `{owner}`: {', '.join(each)}\n" for owner, each in names.items())


@pytest.mark.parametrize("listing", [listed_operators, listed_functions])
def test_the_manual_lists_every_override(listing):
    manual = (Path(__file__).parents[2] / "docs" / "coverage.md").read_text()
    assert listing() in manual, f"put this in docs/coverage.md:\n{listing()}"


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


def test_every_declared_operator_exists():
    declared = {override.name for overrides in table.OVERRIDES.values() for override in overrides}
    assert {name for name in declared if not operators.exists(name)} <= IN_SOME_VERSIONS


def test_one_that_pytorch_has_removed_is_left_out():
    run_python("""
        import halfwise as hw
        from halfwise._accelerate import declare, table

        table.OVERRIDES["added"] = declare.as_a_whole("removed cos.removed")
        hw.enable()
        assert not any("removed" in override.name for override, _ in table.served().values())
    """)


def test_one_function_serves_every_form():
    functional, into, in_place = (form.function for form in forms(Override("cos", table.HALF, torch.neg)))
    x = torch.arange(6.0).view(2, 3).t()
    empty, sized, changed = torch.empty(0), torch.empty(3, 2), x.clone()
    results = functional(x), into(x, out=empty), into(x, out=sized), in_place(changed)
    assert all(torch.equal(result, -x) for result in results)
    assert list(map(id, results[1:])) == [id(empty), id(sized), id(changed)]
    assert empty.stride() == x.stride()
    assert into(x, out=torch.empty(5)) is into(x, out=sized.double()) is into(x, out=x.t().view(3, 2)) is None


def test_an_operator_that_takes_numbers_for_tensors_is_refused():
    with pytest.raises(ValueError, match=r"cannot override aten\.mul\.Tensor"):
        list(forms(Override("mul.Tensor", table.HALF, print)))


def test_a_list_is_filtered_by_its_first_tensor():
    run_python("""
        import torch, halfwise as hw
        from halfwise._accelerate import table

        table.OVERRIDES["added"] = [table.Override("cat", table.HALF, lambda tensors, dim=0: -tensors[0])]
        hw.enable()
        x = torch.ones(1)
        assert torch.cat([x, x]).tolist() == [1, 1] and torch.cat([x.half()] * 2).tolist() == [-1]
    """)


def test_an_empty_out_may_not_grow_over_an_input():
    x, index = torch.ones(4, 3).bfloat16(), torch.tensor([0, 2])
    assert_pytorchs_error(
        lambda: torch.index_add(x, 0, index, x[:2].clone(), out=x.view(-1)[1:1]), RuntimeError
    )
